import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import modegraft as mg

T = np.arange(50.0)
X = np.linspace(0, 1, 6)
VALUES = np.outer(np.cos(0.4 * T), 1 + X)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


BAD_DATA = [
    ({"t": T[:-1]}, "49 entries but values has 50"),
    ({"values": np.stack([VALUES] * 3)}, r"list\(values\)"),
    ({"values": VALUES.T}, r"values\.T"),
    ({"values": nn.Linear(6, 6)}, r"order is fit\(values, t, host\)"),
    ({"values": "run.csv", "t": None}, "modegraft fit run.csv"),
    ({"values": pd.DataFrame(VALUES).assign(who="me")}, "column 'who'"),
    ({"values": [VALUES, VALUES[:, :3]]}, r"values\[1\] has frames of shape \(3,\)"),
    ({"values": [VALUES, VALUES], "t": [T]}, "1 arrays but values has 2"),
    ({"values": changed(VALUES, (3, 2), np.inf)}, r"infinite at index \(3, 2\)"),
    ({"t": changed(T, 49, np.inf)}, "t is infinite"),
    ({"t": changed(T, 7, 6)}, r"t\[7\]"),
    ({"t": changed(T, 7, np.nan)}, r"t\[7\]"),
    ({"t": T[::-1]}, "rising"),
    ({"values": [], "t": []}, "no frames"),
    ({"values": VALUES[:0], "t": T[:0]}, "no frames"),
    ({"values": VALUES[:, :0]}, "no frames"),
    ({"values": VALUES * np.nan}, "0 observed frames"),
    ({"values": VALUES[:3], "t": T[:3]}, "3 frames"),
    ({"values": VALUES * 0 + 2}, "same in every frame"),
    ({"values": VALUES * 1j}, "complex"),
    ({"values": VALUES.astype(str)}, "Pass numbers"),
    ({"values": VALUES.tolist()}, "list is read as several"),
    ({"modes": 51}, "only 50 frames"),
    ({"modes": 0}, "modes"),
    ({"modes": "many"}, "modes"),
    ({"coords": X[:5]}, "5 points"),
    ({"coords": changed(X, 0, np.nan)}, "NaN"),
    ({"weights": -X}, "negative"),
    ({"coords": X, "weights": X[:5]}, "each point"),
    ({"role": "decoder"}, "role"),
    ({"seed": -1}, "seed"),
    ({"seed": 2**70}, "limit"),
    ({"t": None}, "one per frame"),
    ({"values": ((1, 2), (3, (4, 5)))}, "differ in shape"),
    ({"values": np.broadcast_to(VALUES[:, :1, None], (50, 10**6, 10**5))}, "limit"),
]


@pytest.mark.parametrize(("options", "cause"), BAD_DATA)
def test_fit_and_wrap(options, cause):
    options = {"values": VALUES, "t": T} | options
    with pytest.raises(mg.InputError, match=cause):
        mg.fit(**options)
    with pytest.raises(mg.InputError, match=cause):
        mg.wrap(nn.GRU(6, 4), **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"inputs": T[:-1]}, "row for each time"),
        ({"inputs": changed(T, 0, np.nan)}, "NaN"),
        ({"inputs": T * 0 + 1}, "never changes"),
        ({"inputs": np.sin(T)}, "single sinusoid"),
        ({"host": nn.GRU(5, 4)}, r"frames of shape \(6,\)"),
        ({"host": nn.Linear(6, 5)}, "No adapter"),
        ({"steps": -1}, "steps"),
        ({"time": "axis"}, "host"),
        ({"role": "encoder"}, "host"),
        ({"form": "reference", "modes": 2}, "coords="),
        ({"form": "reference", "coords": X}, "modes="),
    ],
)
def test_fit(options, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.fit(VALUES, T, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": VALUES[0]}, "leading axis"),
        ({"start": VALUES[:2, :5]}, r"shape \(6,\)"),
        ({"start": VALUES, "t": T[:3]}, "at most 3"),
        ({"start": VALUES[:2] * np.nan}, "NaN throughout"),
        ({"start": VALUES[:2] * np.inf}, "infinite"),
        ({"start": []}, "no frames"),
        ({"t": T - 9}, "before the fitted"),
        ({"t": []}, "one time per frame"),
        ({"inputs": T}, "0 channels"),
        ({"coords": 1000 * X}, "same units"),
        ({"coords": np.ones((4, 2))}, "2 columns"),
        ({"t": np.arange(1e6), "start": [VALUES[:2]] * 10**4}, "limit"),
        ({"t": np.arange(1e5), "coords": np.linspace(0, 1, 10**5)}, "limit"),
    ],
)
def test_forecast(options, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.fit(VALUES, T, coords=X).forecast(**{"t": T} | options)


def test_what_a_model_cannot_know():
    with pytest.raises(mg.InputError, match="start="):
        mg.fit([VALUES, -VALUES], T).forecast(T)
    with pytest.raises(mg.InputError, match="coords="):
        mg.fit(VALUES, T).shapes(X)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("a", X), "no array of numbers"),
        ((None, X), r"shape \(\)"),
        ((X, X[1:]), "same points"),
        ((X, changed(X, 0, np.inf)), "infinite"),
        ((X, X * np.nan), "No point"),
        ((X, X, -X), "negative"),
        ((X, X, T), r"shape \(50,\)"),
        ((VALUES, VALUES, VALUES**2), "broadcast"),
        ((np.ones((10**5, 2)),) * 2, "modes first"),
    ],
)
def test_mac(arguments, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.mac(*arguments)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"coords": []}, "points, dim"),
        ({"coords": np.random.default_rng(0).random((30, 5))}, "limit is 3"),
        *(({"period": period}, "length above 0") for period in ("a", -1, np.inf, np.nan, [2, 2])),
        ({"period": 0.5}, "points span 1"),
        ({"period": 2, "cells": [[0, 1]]}, "one of them"),
        *(({"cells": [[0, corner]]}, "indices from 0 to 5") for corner in (6, -1, 1.5, np.nan)),
        ({"cells": [[0, 0]]}, "flat"),
    ],
)
def test_quadrature_weights(options, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.quadrature_weights(**{"coords": X} | options)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: mg.ModalBottleneck(0, 2), "features"),
        (lambda: mg.ModalBottleneck(3, 10**6), "limit"),
        (lambda: mg.ModalBottleneck(10**9, 1000), "limit"),
        (lambda: mg.ModalBottleneck(3, 2, step="a"), "step"),
        (lambda: mg.ModalBottleneck(3, 2, encoder=3), "encoder"),
        (lambda: mg.ModalBottleneck(6, 2)(torch.full((1, 2, 6), np.inf), T), "infinite"),
        (lambda: mg.ModalBottleneck.from_parameters("a", "b"), "poles"),
        (lambda: mg.ModalBottleneck.from_parameters([-np.inf], [[1]]), "poles"),
        (lambda: mg.ModalBottleneck.from_parameters([-1], [[np.nan]]), "mixing"),
        (lambda: mg.ModalBottleneck.from_parameters([-1], [[1]], gains=[[1, 2]]), "gains"),
    ],
)
def test_the_bottleneck(call, cause):
    with pytest.raises(mg.InputError, match=cause):
        call()

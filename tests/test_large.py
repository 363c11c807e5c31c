"""Data that is too large to copy, or too long to search often, gives the same fit."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import modegraft as mg
from modegraft.data import arrays, rows

T = np.arange(400.0)


@pytest.fixture
def values():
    x, rng = np.linspace(0, 1, 600), np.random.default_rng(0)
    loud = np.exp(-0.004 * T[:, None]) * np.cos(0.3 * T[:, None] - 7 * x)
    faint = 0.01 * np.cos(0.9 * T[:, None]) * np.sin(20 * x)
    return (300 + loud + faint + 0.05 * rng.normal(size=loud.shape)).astype("f")


class Lazy:
    """An array that is read a few frames at a time, as HDF5's and xarray's are."""

    def __init__(self, array):
        self.array, self.shape, self.most = array, array.shape, 0

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        self.most = max(self.most, len(self.array[index]))
        return self.array[index]


@pytest.mark.parametrize("holder", ["array", "mapped", "transposed", "lazy"])
def test_the_large_path_finds_the_same_modes(values, holder, tmp_path, monkeypatch):
    expected = mg.fit(values, T)
    for module, name in (rows, "SMALL"), (arrays, "IN_MEMORY"), (arrays, "BLOCK"):
        monkeypatch.setattr(module, name, 10_000)
    np.save(tmp_path / "values.npy", values)
    given = {
        "array": values,
        "mapped": np.load(tmp_path / "values.npy", mmap_mode="r"),
        "transposed": np.asfortranarray(values),
        "lazy": (lazy := Lazy(values)),
    }
    model = mg.fit(given[holder], T)
    assert model.modes().frequency.to_numpy() * 2 * np.pi == pytest.approx([0.3, 0.9], rel=1e-3)
    torch.testing.assert_close(
        model.forecast(T + 400), expected.forecast(T + 400), atol=0.02, rtol=0
    )
    assert lazy.most < 20


def test_a_sketch_grows_to_the_rank_of_the_data(monkeypatch):
    monkeypatch.setattr(rows, "SMALL", 10_000)
    x, frequencies = np.linspace(0, 6, 300), np.linspace(0.1, 2.8, 18)
    waves = sum(np.cos(w * T[:, None] - (1 + k) * x) for k, w in enumerate(frequencies))
    assert mg.fit(waves, T).modes().frequency.to_numpy() * 2 * np.pi == pytest.approx(frequencies)


def test_moments_match_numpy_in_tiny_units(values):
    parts = [torch.tensor(part * np.float32(1e-30)) for part in (values[:150], values[150:])]
    mean, spread, _ = rows.Rows(parts).moments
    whole = torch.cat(parts).double()
    torch.testing.assert_close(mean, whole.mean(0), atol=0, rtol=1e-6)
    torch.testing.assert_close(spread, whole.std(0), atol=0, rtol=1e-4)


def test_a_long_record_shows_a_faint_mode_that_its_opening_does_not():
    rng, t = np.random.default_rng(0), np.arange(16_000.0)
    waves = np.c_[np.exp(-t / 900) * np.sin(0.2 * t), 0.005 * np.sin(1.3 * t)]
    noise = lfilter([0.05], [1, -0.6], rng.normal(size=(len(t), 2)), axis=0)
    values = waves @ [[1, 0.5], [1, -1]] + noise
    opening, whole = (2 * np.pi * mg.fit(values[:n], t[:n]).modes().frequency for n in (4000, None))
    assert opening.tolist() == pytest.approx([0.2], abs=1e-4)
    assert whole.tolist() == pytest.approx([0.2, 1.3], abs=1e-4)


def test_a_long_record_is_searched_whole_if_its_opening_does_not_explain_the_rest():
    rng, t = np.random.default_rng(0), np.arange(16_000.0)
    values = np.sin(0.2 * t) + np.sin(2e-4 * t) + lfilter([0.3], [1, -0.3], rng.normal(size=len(t)))
    found = 2 * np.pi * mg.fit(values, t).modes().frequency
    assert found.tolist() == pytest.approx([2e-4, 0.2], rel=0.1)

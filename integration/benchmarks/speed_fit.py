"""The time of ``fit`` beside PyDMD's BOPDMD, and of its trunk beside a coordinate MLP."""

import os
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import torch
from timing import side_by_side
from torch import nn

import modegraft as mg

# Points, frames and modes. The last two were first tried after all tuning.
SIZES = (64, 500, 5), (4096, 1000, 8), (20_000, 2000, 12), (300, 3000, 3), (9000, 400, 6)
DELAYS = 8


def standing_waves(points, frames, modes, static, seed=0):
    """Times, values with 5% noise, and the next window without noise."""
    rng, t = np.random.default_rng(0), np.arange(2 * frames) / frames
    order = np.arange(1, modes + 1)
    poles = (
        -rng.uniform(0.2, 1, modes)
        + 0.5j * frames * (order + rng.uniform(-0.3, 0.3, modes)) / modes
    )
    rng = np.random.default_rng([1, seed])
    courses = np.exp(np.outer(t, poles) + 1j * rng.uniform(0, 6, modes)).real
    clean = courses.astype("f") @ np.sin(
        np.pi * np.outer(order, np.linspace(0.01, 1, points))
    ).astype("f")
    noise = 0.05 * clean[:frames].std() * rng.standard_normal((frames, points), dtype="f")
    clean += static * np.linspace(0.5, 1, points, dtype="f")
    return t, clean[:frames] + noise, clean[frames:]


def bopdmd(values, t, order):
    """On a randomised basis with delays, at the true order. Returns a function of time."""
    from pydmd import BOPDMD
    from sklearn.utils.extmath import randomized_svd

    left, size, basis = randomized_svd(values, order, n_iter=1, random_state=0)
    windows = np.lib.stride_tricks.sliding_window_view((left * size).astype(float), DELAYS, axis=0)
    dmd = BOPDMD(svd_rank=order, eig_constraints={"stable", "conjugate_pairs"})
    with warnings.catch_warnings(action="ignore"):
        dmd.fit(windows.transpose(2, 1, 0).reshape(-1, len(windows)), t[: len(windows)])
    return lambda later: dmd.forecast(later)[: len(basis)].real.T @ basis


def linear_rows():
    for (points, frames, modes), static in product(SIZES, (True, False)):
        t, values, truth = standing_waves(points, frames, modes, static)
        for given, target in [(modes, "10x faster"), ("auto", "2x faster")][: 2 - static]:
            seconds, (model, peer) = side_by_side(
                lambda: mg.fit(values, t[:frames], modes=given),  # noqa: B023
                lambda: bopdmd(values, t[:frames], 2 * modes + static),  # noqa: B023
            )
            forecasts = model.forecast(t[frames:]).numpy(), peer(t[frames:])
            errors = [np.linalg.norm(one - truth) / np.linalg.norm(truth) for one in forecasts]
            size = f"{points:,} x {frames:,}{', offset' * static}"
            size += f"; errors {errors[0]:.4f} and {errors[1]:.4f}"
            yield dict(
                work=f"fit, modes={given!r}", size=size, peer="BOPDMD", target=target, **seconds
            )


def trunk_rows():
    """Both are given 90% of the wake's nodes, and reproduce 100 frames at the others."""
    data = np.load(Path(os.environ["MODEGRAFT_DATA"], "cylinder_wake", "cylinder_wake.npz"))
    frames = torch.tensor(np.tensordot(data["a"][2200:2400:2], data["modes"], 1)).float()
    xy, t, rest = torch.tensor(data["xy"]), data["t"][2200:2400:2], torch.rand(95_016) < 0.1
    values, truth = frames[:, ~rest], frames[:, rest]

    def error(guess):
        return float((guess - truth).norm() / truth.norm())

    began = time.process_time()
    model = mg.fit(values, t, coords=xy[~rest], weights=data["weights"][~rest], modes=4)
    wanted = error(model.forecast(t, coords=xy[rest]))
    ours, began = time.process_time() - began, time.process_time()

    # The MLP is spared the dynamics: it only learns the shapes that an SVD gives it.
    left, size, shapes = torch.svd_lowrank(values.flatten(1), 9)
    shapes, places = (shapes * size).reshape(-1, 18), ((xy - xy.mean(0)) / xy.std(0)).float()
    unit, known = shapes.std(), places[~rest]
    layers = [one for width in (2, 128, 128) for one in (nn.Linear(width, 128), nn.GELU())]
    mlp, limit, reached = nn.Sequential(*layers, nn.Linear(128, 18)), 25 * ours, 1.0
    optimizer = torch.optim.Adam(mlp.parameters(), fused=True)
    while reached > wanted and (theirs := time.process_time() - began) < limit:
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - theirs / limit)
        for batch in torch.randint(len(known), (200, 512)):
            optimizer.zero_grad()
            (mlp(known[batch]) - shapes[batch] / unit).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            reached = error((unit * mlp(places[rest]).reshape(-1, 2, 9) @ left.T).permute(2, 0, 1))
    size = f"95,016 nodes; errors {wanted:.4f} and {reached:.4f}"
    theirs = time.process_time() - began
    yield {
        "work": "fit with the trunk",
        "size": size,
        "peer": "MLP",
        "ours": ours,
        "theirs": theirs,
        "target": "10x faster",
    }


def rows():
    yield from linear_rows()
    if "MODEGRAFT_DATA" in os.environ:
        yield from trunk_rows()

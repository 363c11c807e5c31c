"""A host is trained on mirror images only where the dynamics have that symmetry."""

import numpy as np
import pytest
import torch
from closed_loops import T, X, burgers, error
from torch import nn

import modegraft as mg
from modegraft.training import choose


@pytest.mark.parametrize("speed", [0, 0.5])
def test_burgers_has_a_mirror_image_unless_it_drifts(speed, monkeypatch):
    def run(seed):
        frames = [burgers(seed, t[None], X - speed * t) for t in T[:12]]
        return np.array(frames, "f")

    found, find = [], choose.find_symmetry
    monkeypatch.setattr(choose, "find_symmetry", lambda *a: found.append(find(*a)) or found[0])
    torch.manual_seed(0)
    host, rng = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular"), np.random.default_rng(0)
    values = [run(seed) + rng.normal(0, 2e-4, (12, 1, 32)).astype("f") for seed in range(16)]
    model = mg.fit(
        values,
        T[:12],
        host,
        coords=X,
        form="host",
        steps=800,
        trainer={"enable_progress_bar": False},
    )
    assert error(model.forecast(T[:12], run(99)[:1]), run(99)) < 0.01
    if speed:
        assert found == [None]
    else:
        frames = torch.tensor(run(99))
        assert torch.equal(found[0](frames), -frames.flip(2))

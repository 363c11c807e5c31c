"""Data that is too large to copy gives the same fit, whatever holds it."""

import numpy as np
import pytest
import torch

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

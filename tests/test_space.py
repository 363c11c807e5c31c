"""Quadrature weights, and shapes at points that were not fitted."""

import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay

import modegraft as mg

RNG = np.random.default_rng(0)
T = 0.02 * np.arange(120)


def grid(*lines):
    return np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(lines))


def plate_with_hole(count):
    points = np.concatenate([RNG.uniform(-1, 1, (count, 2)), grid([-1, 1], np.linspace(-1, 1, 30))])
    points = np.concatenate([points, grid(np.linspace(-1, 1, 30), [-1, 1])])
    angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
    rim = 0.4 * np.column_stack([np.cos(angles), np.sin(angles)])
    return np.concatenate([points[np.linalg.norm(points, axis=1) > 0.4], rim])


def sphere(count):
    points = RNG.normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def latitude_longitude():
    polar, azimuth = grid(np.linspace(0, np.pi, 31), np.linspace(0, 2 * np.pi, 41)).T
    return np.column_stack(
        [np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)]
    )


def integral(function, coords, **options):
    return float(
        mg.quadrature_weights(coords, **options).numpy() @ function(*np.atleast_2d(coords.T))
    )


def test_closed_grids_are_exact_for_bilinear_functions_in_any_order():
    coords = RNG.permutation(grid(np.linspace(0, 1, 7) ** 2, np.linspace(0, 3, 5), [2.0]))
    assert integral(lambda x, y, z: x * y + 1, coords) == pytest.approx(2.25 + 3)


def test_periodic_grids_are_exact_for_waves():
    coords = grid(np.arange(16) / 8, np.linspace(0, 1, 5))
    assert integral(lambda x, y: np.cos(np.pi * x) ** 2, coords, period=[2, None]) == pytest.approx(
        1
    )


def test_duplicates_share_a_weight():
    assert mg.quadrature_weights([0, 1, 1, 2]).tolist() == [0.5, 0.5, 0.5, 0.5]


def test_cells():
    flat, solid = grid([0, 1, 3], [0, 2]), grid([0, 1], [0, 2], [0, 3])
    assert integral(lambda x, y: x, flat, cells=Delaunay(flat).simplices) == pytest.approx(9)
    assert integral(lambda x, y: y, flat, cells=[[0, 1, 3, 2], [2, 3, 5, 4]]) == pytest.approx(6)
    assert integral(lambda x, y, z: z, solid, cells=Delaunay(solid).simplices) == pytest.approx(9)


def test_scattered_points_leave_a_hole_out():
    area = integral(lambda x, y: x**0, plate_with_hole(6000))
    assert area == pytest.approx(4 - np.pi * 0.4**2, rel=0.02)


def test_scattered_points_in_three_dimensions():
    coords = np.concatenate([RNG.random((3000, 3)), grid(*[np.linspace(0, 1, 6)] * 3)])
    assert integral(lambda x, y, z: x * y, coords) == pytest.approx(0.25, rel=0.02)


@pytest.mark.parametrize("coords", [sphere(2000), latitude_longitude()])
def test_the_sphere(coords):
    value = integral(lambda x, y, z: (z - 5) ** 2, 2 * coords + 5)
    assert value == pytest.approx(16 * np.pi * 4 / 3, rel=0.005)


def wave(coords, t):
    """Two channels, with a standing and a travelling wave on a static field."""
    s = np.atleast_2d(coords.T).T @ [1.0, 0.7, -0.5][: np.atleast_2d(coords.T).shape[0]]
    standing = np.outer(np.exp(-0.2 * t) * np.cos(9 * t), np.cos(3 * s))
    travelling = np.exp(-0.4 * t)[:, None] * np.sin(4 * s - 21 * t[:, None])
    return np.stack([standing + s**2, 1e3 * (travelling + 0.3 * standing)], axis=2)


@pytest.mark.parametrize(
    ("fitted", "others"),
    [
        (np.linspace(0, 1, 20), RNG.random(50)),
        (np.repeat(np.linspace(0, 1, 20), 2), RNG.random(50)),
        (grid(np.linspace(0, 1, 60), np.linspace(0, 1, 12)), RNG.random((50, 2))),
        (plate_with_hole(700), plate_with_hole(50)),
        (RNG.random((700, 3)), RNG.uniform(0.1, 0.9, (50, 3))),
        (sphere(600), sphere(50)),
    ],
    ids=["line", "duplicates", "grid", "hole", "cloud", "sphere"],
)
def test_forecasts_at_other_points(fitted, others):
    model, truth = mg.fit(wave(fitted, T), T, coords=fitted), wave(others, T + 3)
    for forecast in model.forecast(T + 3, coords=others), model.forecast(T, truth[:4], others):
        assert (
            np.abs(forecast.numpy() - truth).max((0, 1)) < 0.01 * np.abs(truth).max((0, 1))
        ).all()
    torch.testing.assert_close(model.shapes(fitted), model.shapes())


def test_a_grid_keeps_its_axes_and_channels_may_come_first():
    coords = grid(np.linspace(0, 1, 9), np.linspace(0, 1, 8))
    values = wave(coords, T).transpose(0, 2, 1).reshape(-1, 2, 9, 8)
    model = mg.fit(values, T, coords=coords)
    assert model.shapes().shape == (2, 2, 9, 8)
    torch.testing.assert_close(model.shapes(coords[:5]), model.shapes().flatten(2)[..., :5])


def test_shapes_have_unit_norm_under_the_given_weights():
    x = np.linspace(0, 1, 20)
    weights = RNG.random(20) * (x > 0.2)
    model = mg.fit(wave(x, T), T, coords=x, weights=weights)
    norms = (model.shapes().abs().square().sum(2) * torch.tensor(weights)).sum(1)
    assert norms.tolist() == pytest.approx([1, 1])
    assert np.allclose(model.forecast(T), wave(x, T), atol=1e-4)


def test_mac():
    x = np.linspace(0, 1, 50) ** 2
    shapes = np.sin(np.pi * np.outer([1, 2], x))
    value = mg.mac(shapes * [[2j], [-1]], shapes, mg.quadrature_weights(x))
    assert np.allclose(value, np.eye(2), atol=1e-5)


def test_mac_leaves_out_dead_sensors_and_takes_any_unit():
    first, second = np.array([3, 4, np.nan]), np.array([1, 0, 7])
    assert mg.mac(1e200 * first, 1e-200 * second).item() == pytest.approx(9 / 25)

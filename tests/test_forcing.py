"""Known inputs, against scipy's simulation of the same system."""

import numpy as np
import pytest
import torch
from closed_loops import duffing
from scipy import linalg, signal

import modegraft as mg

T = 0.02 * np.arange(900)
RNG = np.random.default_rng(0)
A = linalg.block_diag([[-0.3, 6], [-6, -0.3]], [[-0.8, 17], [-17, -0.8]], [[-1.5]])
B, C, D = RNG.normal(size=(5, 2)), RNG.normal(size=(3, 5)), 0.1 * RNG.normal(size=(3, 2))


def simulated(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal([0.5, -2], size=(len(T), 2))
    return inputs, signal.lsim((A, B, C, D), inputs, T, rng.normal(size=5), interp=False)[1]


def error(forecast, truth):
    return np.linalg.norm(np.asarray(forecast) - truth) / np.linalg.norm(truth - truth.mean(0))


def true_bottleneck():
    poles, vectors = np.linalg.eig(A)
    upper = poles.imag >= 0
    mixing, gains = C @ vectors * (1 + (poles.imag > 0)), np.linalg.solve(vectors, B).T
    return mg.ModalBottleneck.from_parameters(
        poles[upper], mixing[:, upper], gains=gains[:, upper], feedthrough=D, step=0.02
    )


def test_true_parameters_reproduce_lsim():
    inputs, truth = (torch.tensor(x)[None] for x in simulated(1))
    with torch.no_grad():
        assert (true_bottleneck()(truth[:, :10], T, inputs) - truth).abs().max() < 1e-6


def test_the_step_is_exact_on_uneven_times():
    kept = np.flatnonzero(np.random.default_rng(0).random(len(T)) < 0.5)
    held = simulated(1)[0][kept[np.searchsorted(kept, np.arange(len(T)), "right") - 1]]
    truth = torch.tensor(signal.lsim((A, B, C, D), held, T, np.ones(5), interp=False)[1][kept])
    with torch.no_grad():
        forecast = true_bottleneck()(truth[None, :10], T[kept], torch.tensor(held[kept])[None])
    assert (forecast - truth).abs().max() < 1e-6


@pytest.mark.parametrize(
    ("level", "missing", "limit"), [(0, 0, 1e-6), (0.05, 0, 0.02), (0.05, 0.2, 0.02)]
)
def test_the_system_is_recovered(level, missing, limit):
    rng, (inputs, values) = np.random.default_rng(0), simulated(1)
    values = values + level * values.std(0) * rng.normal(size=values.shape)
    values[rng.random(len(T)) < missing] = np.nan
    model = mg.fit(values, T, inputs=inputs)
    assert model.modes().decay_rate.to_numpy() == pytest.approx([1.5, 0.3, 0.8], rel=3 * limit)
    inputs, truth = simulated(2)
    assert error(model.forecast(T, truth[:20], inputs=inputs), truth) < limit


def test_without_a_start_the_recorded_inputs_lead_up_to_the_given_ones():
    inputs, truth = simulated(1)
    model = mg.fit(truth[:600], T[:600], inputs=inputs[:600])
    assert error(model.forecast(T[100:600:7]), truth[100:600:7]) < 1e-6
    for first in 0, 300, 600:
        assert error(model.forecast(T[first:], inputs=inputs[first:]), truth[first:]) < 1e-6
    with pytest.raises(mg.InputError, match="recorded inputs end"):
        model.forecast(T[700:], inputs=inputs[700:])
    with pytest.raises(mg.InputError, match="2 channels of inputs"):
        model.forecast(T, truth[:5])


def test_a_long_even_response_is_the_step_by_step_one_with_its_gradient():
    bottleneck, t = mg.ModalBottleneck(3, 4, inputs=2), torch.arange(301.0).double() * 0.7
    start, inputs = torch.randn(2, 2, 3).double(), torch.randn(2, 301, 2).double()
    bottleneck.feedthrough.data.normal_()
    stepped = bottleneck.decode(bottleneck.amplitudes(start, t[None], inputs), inputs)
    results = [
        [x, *torch.autograd.grad(x.square().sum(), list(bottleneck.parameters()))]
        for x in (bottleneck(start, t, inputs), stepped)
    ]
    torch.testing.assert_close(*results)


def test_a_stable_nonlinear_response_is_not_taken_for_growth():
    (values, force), t = duffing(3), 0.2 * np.arange(1200)
    forecast = mg.fit(values, t, inputs=force, form="free").forecast(t, inputs=force)
    assert np.std(forecast.numpy() - values) < 0.5 * values.std()


def test_modes_made_of_noise_do_not_discredit_a_resonance():
    values, force = duffing(1)
    table = mg.fit(values, 0.2 * np.arange(1200), inputs=force, form="free").modes()
    assert table.trusted[table.energy.idxmax()]


@pytest.mark.parametrize("seed", [2, 22, 29])
def test_distortion_is_not_taken_for_sharp_modes(seed):
    (values, force), (truth, new_force) = duffing(seed), duffing(seed + 100)
    t = 0.2 * np.arange(1200)
    model = mg.fit(values, t, inputs=force, form="free")
    assert (model.modes().query("trusted").damping_ratio > 0.05).all()
    assert error(model.forecast(t, truth[:1], inputs=new_force), truth) < 0.65


@pytest.mark.parametrize("level", [0.01, 0.1])
@pytest.mark.parametrize("kind", ["noise", "sweep", "late noise", "blow", "late blow", "step"])
def test_close_modes_are_found_under_any_excitation(kind, level):
    rng, frame = np.random.default_rng(3), np.arange(1200)
    t, speeds = 0.2 * frame, [1.42, 1.5, 1.59]
    force = {
        "noise": rng.normal(size=1200),
        "sweep": signal.chirp(t, 0.5, t[-1], 0.05),
        "late noise": rng.normal(size=1200) * (frame > 600),
        "blow": 1.0 * (frame == 5),
        "late blow": 1.0 * (frame == 590),
        "step": 1.0 * (frame >= 5),
    }[kind]
    values = sum(signal.lsim(([1], [1, 0.03, w * w]), force, t, interp=False)[1] for w in speeds)
    values += level * values.std() * rng.normal(size=1200)
    table = mg.fit(values, t, inputs=force, form="free").modes()
    assert 2 * np.pi * table.frequency.to_numpy() == pytest.approx(speeds, abs=0.01)

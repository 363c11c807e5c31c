"""Couplings against the equations that made the data, and the bound for any weights."""

import copy
import math

import numpy as np
import pytest
import torch
from closed_loops import (
    KINDS,
    Autoencoder,
    T,
    X,
    burgers,
    clock,
    duffing,
    error,
    fitted,
    solved,
    swings,
    van_der_pol,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from torch import nn

import modegraft as mg
from modegraft.coupling.polynomial import PolynomialMap, monomials, terms
from modegraft.modal.basis import Basis

QUIET = {"enable_progress_bar": False}


def test_a_polynomial_grows_onto_the_true_limit_cycle():
    model, t = fitted("polynomial")[0], 0.05 * np.arange(1200)
    truth = solved(van_der_pol, [0.1, 0], t)
    assert model.form == "coupling"
    assert "Chose the coupling" in model.choice
    assert error(model.forecast(t, truth[:1]), truth) < 1e-3
    between = t[:50] * 0.73
    assert error(model.forecast(between, truth[:1]), solved(van_der_pol, [0.1, 0], between)) < 1e-3


def test_a_chaotic_attractor_keeps_its_spread():
    def lorenz(t, x):
        return [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]

    t = 0.02 * np.arange(5000)
    values = solved(lorenz, [1, 5, 20], t[:2100])
    model = mg.fit(values[:2000], t[:2000], form="coupling")
    assert error(model.forecast(t[2000:2100]), values[2000:]) < 0.02
    assert model.forecast(t, values[:1]).std(0).numpy() == pytest.approx(values.std(0), rel=0.15)


def test_every_term_of_a_large_polynomial_learns_from_the_held_out_part():
    def run(start):
        frames = [start]
        for _ in range(5):
            frames.append(0.9 * frames[-1] - 0.2 * frames[-1] ** 3)
        return torch.stack(frames, dim=1)

    starts = 2 * torch.rand(410, 3, 3).double() - 1
    # Only the held-out trajectories, and the test's, have a last value large enough to bend.
    starts[:400, -1, -1] *= torch.where(torch.arange(400) % 8 == 7, 1, 0.1)
    values, truth = run(starts[:400]), run(starts[400:])
    model = mg.fit(list(values + 1e-3 * torch.randn_like(values)), T[:6], form="coupling")
    assert error(model.forecast(T[:6], list(truth[:, :1])), truth.numpy()) < 0.02


def test_a_law_is_the_equation_and_holds_at_other_points():
    model, fine = fitted("law")[0], np.linspace(0, 0.99, 77)
    assert len(model.loop.coupling.law.terms) <= 4
    truth = burgers(99, T[:120])
    assert error(model.forecast(T[:120], truth[:1]), truth) < 1e-3
    truth = burgers(99, T[:20], fine)
    assert error(model.forecast(T[:20], burgers(99, T[:1]), coords=fine), truth) < 1e-3
    assert error(model.forecast(T[:20], truth[:1], coords=fine), truth) < 2e-3


@pytest.mark.parametrize("x", [np.linspace(0, 1, 33), X + 1 / 64, X, X[1:]])
def test_a_law_holds_between_walls(x):
    model = mg.fit([burgers(i, T[:12], x, True) for i in range(8)], T[:12], form="coupling")
    truth = burgers(99, T[:120], x, True)
    assert error(model.forecast(T[:120], truth[:1]), truth) < 1e-3


def test_a_law_couples_channels_and_takes_inputs():
    def run(seed):
        rng = np.random.default_rng(seed)
        force, wave = rng.normal(size=(30, 1)), np.fft.rfftfreq(32, 1 / 32) * math.tau
        state = np.fft.irfft((rng.normal(size=(2, 17, 2)) @ [6, 6j]) * (wave < 20))

        def field(t, y, held):
            u, v = y.reshape(2, 32)
            du, dv = np.fft.irfft(-(wave**2) * np.fft.rfft([u, v]))
            return np.r_[2e-3 * du + u - u**3 - v + held * np.sin(math.tau * X), 5e-3 * dv + u - v]

        frames = [state.ravel()]
        for held in force[:-1]:
            frames.append(solve_ivp(field, (0, 0.05), frames[-1], args=(held,), rtol=1e-8).y[:, -1])
        return np.reshape(frames, (30, 2, 32)), force

    *known, (truth, force) = map(run, range(7))
    model = mg.fit([v for v, _ in known], T[:30], inputs=[f for _, f in known], form="coupling")
    assert error(model.forecast(T[:30], truth[:1], inputs=force), truth) < 1e-3


def test_a_hidden_state_simulates_a_new_input_far_better_than_a_linear_model():
    (truth, force), t = (x[300:] for x in duffing(1)), 0.2 * np.arange(900)
    errors = [
        error(fitted(k)[0].forecast(t, truth[:20], inputs=force), truth)
        for k in ("hidden", "forced")
    ]
    assert errors[0] < 0.02 < errors[1] / 10


def test_a_hidden_state_goes_on_from_its_record_and_from_gaps():
    (values, force), t = duffing(0), 0.2 * np.arange(1200)
    model = fitted("hidden")[0]
    assert error(model.forecast(t[50:900:7]), values[50:900:7]) < 1e-3
    assert error(model.forecast(t[700:], inputs=force[700:]), values[700:]) < 0.02
    start = values[100:130].copy()
    start[[3, 17, 28]] = np.nan
    assert (
        error(model.forecast(t[100:400], start, inputs=force[100:400])[30:], values[130:400]) < 0.02
    )


def test_unevenly_spaced_frames_give_the_same_law():
    rng = np.random.default_rng(0)
    times = [T[:80] + rng.uniform(0, 0.04, 80) for _ in range(16)]
    model = mg.fit([solved(van_der_pol, rng.uniform(-2.5, 2.5, 2), t) for t in times], times)
    truth = solved(van_der_pol, [1, 0], T)
    assert error(model.forecast(T, truth[:1]), truth) < 0.01


def test_linear_data_gets_the_direct_fit_and_leaves_a_host_alone(monkeypatch):
    monkeypatch.setattr("pytorch_lightning.Trainer", None)
    noise = np.random.default_rng(0).normal(size=(8, 400, 2))
    values = [(1 + i / 4) * np.cos(3 * T[:, None] + [i, i + 1]) + 0.01 * noise[i] for i in range(8)]
    host = Autoencoder()
    before = copy.deepcopy(host.state_dict())
    models = [mg.fit(values, T)]
    monkeypatch.undo()
    for model in *models, mg.fit(values, T, host, trainer=QUIET):
        assert model.form == "free"
        assert "Chose free decay" in model.choice
        errors = model.held_out()
        assert errors.index[0] == pytest.approx(0.05)
        assert errors.model.iloc[9] < 0.05 < errors.persistence.iloc[9]
    torch.testing.assert_close(host.state_dict(), before, atol=0, rtol=0)


def test_a_host_is_chosen_where_no_polynomial_fits():
    def kinked(x):
        return 0.9 * x + 0.5 * torch.stack([x[:, 1].abs(), -(x[:, 0] - 0.3).abs()], dim=1) - 0.2

    frames = [torch.randn(200, 2)]
    for _ in range(5):
        frames.append(kinked(frames[-1]))
    values, host = (
        list(torch.stack(frames, 1)),
        nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)),
    )
    model = mg.fit(values, range(6), host, steps=1500, trainer=QUIET)
    rival, x = mg.fit(values, range(6), form="coupling"), 0.7 * torch.randn(500, 2)
    assert model.form == "host"
    assert error(model(x).detach(), kinked(x).numpy()) < error(
        rival.trajectory(x, [0, 1])[1], kinked(x).numpy()
    )


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 1000), gain=st.floats(-2, 12), size=st.floats(-2, 3))
def test_the_bound_holds_for_any_weights(kind, seed, gain, size):
    model, start, inputs = fitted(kind)
    model, start, t = copy.deepcopy(model), 10**size * start, 0.7 * clock(model)[:90]
    torch.manual_seed(seed)
    learned = [
        x for name, x in model.named_buffers() if name.endswith(("coupling.weights", "pulls"))
    ]
    for weight in [*model.parameters(), *learned]:
        weight.data += 10**gain * torch.randn_like(weight)
    inputs = None if inputs is None else inputs[:90]
    forecast = model.forecast(t, start, inputs=inputs).double().flatten(1)
    norms = (forecast.square() @ model.basis.grid.entry_weights(model.basis.frame)).sqrt()
    assert norms.max() <= model.bound(start, t, inputs) < math.inf


@pytest.mark.parametrize("kind", ["free", "polynomial", "law"])
def test_the_bound_is_within_reach_of_a_large_start(kind):
    model, start, _ = fitted(kind)
    norm = 200 * np.sqrt((start**2 * model.basis.grid.weights.numpy()).sum())
    bounds = model.bound([200 * start, start])
    assert bounds[1] < bounds[0] < (3 if model.loop else 100) * norm


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_is_the_forecast(kind):
    model, start, inputs = fitted(kind)
    t = np.r_[clock(model)[:20], clock(model)[20] + 0.61 * clock(model)[:380]]
    frames = model.stream(t, [start, start / 2], inputs=inputs)
    first = next(frames)
    assert torch.is_grad_enabled()
    forecast = model.forecast(t, [start, start / 2], inputs=inputs)
    torch.testing.assert_close(torch.stack([first, *frames], dim=1), forecast)


def test_a_stream_holds_only_a_few_frames(monkeypatch):
    sizes, frames = [], Basis.frames
    monkeypatch.setattr(
        Basis, "frames", lambda self, x: sizes.append(x.shape[1]) or frames(self, x)
    )
    for model, start, _ in map(fitted, ("free", "polynomial")):
        assert sum(1 for _ in model.stream(0.05 * np.arange(3000), start)) == 3000
    assert max(sizes) < 100


def test_the_steps_jacobian_matches_finite_differences():
    factors = monomials(3, 1, 2, 3)
    step = PolynomialMap(factors, torch.randn(len(factors), 3).double())
    state, held = torch.randn(1, 3).double(), torch.randn(1, 1).double()
    moved = terms(factors, state + 1e-7 * torch.eye(3), held.expand(3, 1)) - terms(
        factors, state, held
    )
    expected = (moved @ step.weights).T / 1e-7
    torch.testing.assert_close(
        step.slopes(terms(factors, state, held))[0], expected, atol=1e-4, rtol=1e-4
    )


def test_gradients_pass_through_the_limit():
    model = copy.deepcopy(fitted("host")[0])
    model.host.double()
    x = torch.tensor([[0.5, 1.0], [40.0, -9.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: model.trajectory(x, torch.tensor([0, 0.07, 0.2])), x)


def test_a_wrapped_host_takes_inputs():
    rng, a, b = np.random.default_rng(0), np.array([[0.9, 0.3], [-0.3, 0.9]]), np.array([1.0, -2])
    force, values = rng.normal(3, 1, (200, 1)), [np.zeros(2)]
    for held in force[:-1]:
        values.append(values[-1] @ a + held * b)
    model = mg.wrap(Autoencoder(), np.array(values), range(200), inputs=force)
    x, held = torch.tensor(np.array(values[:5])), torch.tensor(force[5:10])
    assert error(model(x, inputs=held).detach(), x.numpy() @ a + held.numpy() * b) < 1e-5
    with pytest.raises(mg.InputError, match="1 channels of inputs, and got 0"):
        model(x)


def test_modes_in_an_autoencoders_latent_learn_the_dynamics():
    t = T[:30] * 4
    hidden = np.random.default_rng(0).uniform(0.3, 1, (40, 1)) * np.exp(
        (2j - 0.1) * t + 1j * np.arange(40)[:, None]
    )
    values = np.stack([hidden.real, hidden.imag + hidden.real**2], axis=2)
    host = nn.Sequential(
        *(nn.Sequential(nn.Linear(a, 32), nn.Tanh(), nn.Linear(32, b)) for a, b in ((2, 3), (3, 2)))
    )
    model = mg.fit(list(values[:32]), t, host, site="0", steps=1600, trainer=QUIET)
    assert error(model.forecast(t, list(values[32:, :1])), values[32:]) < 0.2
    assert model.modes().frequency.max() == pytest.approx(1 / math.pi, rel=0.15)
    assert model.shapes().shape == (len(model.modes()), 2)


def test_ctrl_c_keeps_the_best_model_so_far():
    host, calls = Autoencoder(), iter(range(10**6))

    def interrupt(module, *_):
        if module.training and torch.is_grad_enabled() and next(calls) == 60:
            raise KeyboardInterrupt

    untrained = mg.wrap(copy.deepcopy(host), swings(), T[:80])
    host.register_forward_hook(interrupt)
    with pytest.warns(mg.ModegraftWarning, match="best so far"):
        model = mg.fit(swings(), T[:80], host, role="forcing", steps=200, trainer=QUIET)
    assert next(calls) == 61
    after, before = (
        error(m.forecast(T[:20], swings()[7][:1]), swings()[7][:20]) for m in (model, untrained)
    )
    assert after < before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"form": "fast"}, "form is 'fast'"),
        ({"form": "host"}, "need a host"),
        ({"site": "1"}, "need a host"),
        ({"host": Autoencoder(), "site": "9"}, "not a submodule"),
        ({"host": Autoencoder(), "site": "1", "role": "encoder"}, "Leave role= out"),
        ({"host": Autoencoder(), "role": "forcing", "form": "free"}, "does not use the host"),
        ({"trainer": {"gpus": 1}}, "gpus"),
        ({"mode": 3}, "no option 'mode'"),
    ],
)
def test_options_that_conflict(options, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.fit(swings(), T[:80], **options)


@pytest.mark.parametrize("always", [False, True])
def test_a_front_at_the_ends_is_not_taken_for_a_wall(always):
    def run(seed, t):
        rng, k = np.random.default_rng(seed), 2j * math.pi * np.arange(17)
        start = -rng.uniform(0.3, 0.5) * np.sin(
            math.tau * (X + (0 if always or seed == 0 else seed / 9))
        )

        def field(t, u):
            slope, bend = np.fft.irfft(np.fft.rfft(u) * [k, k**2])
            return 0.008 * bend - u * slope

        return solved(
            field, start * (1 + 0.5 * (seed == 0)) + 0.02 * np.cos(math.tau * X + seed), t
        )

    model, truth = (
        mg.fit([run(i, T[:20]) for i in range(8)], T[:20], form="coupling"),
        run(8, T[:60]),
    )
    assert error(model.forecast(T[:60], truth[:1]), truth) < 1e-3


@pytest.mark.parametrize("place", [0, 7, 20])
def test_a_gap_in_one_frame_is_filled_as_the_data_would(place):
    model, truth = fitted("law")[0], burgers(99, T[:30])
    start = truth[:1].copy()
    start[0, place] = np.nan
    assert error(model.forecast(T[:30], start), truth) < 5e-3
    blank = np.r_[truth[:1], truth[:1] * np.nan]
    assert torch.equal(model.forecast(T[:30], blank), model.forecast(T[:30], truth[:1]))


def test_free_decay_cannot_win_by_having_seen_the_held_out_part():
    def run(seed):
        rng, k = np.random.default_rng(seed), 2j * math.pi * np.arange(17)
        start = sum(
            0.3 * rng.normal() / j * np.sin(math.tau * (j * X + rng.random())) for j in (1, 2, 3)
        )

        def field(t, u):
            slope, bend = np.fft.irfft(np.fft.rfft(u) * [k, k**2])
            return 0.01 * bend - u * slope

        # Out of order, the points have no local law.
        return solved(field, start, T[:20])[:, np.arange(32) * 13 % 32]

    values, truth = [run(i) for i in range(16)], np.stack([run(i) for i in range(16, 24)])
    chosen, free = (mg.fit(values, T[:20], form=form) for form in ("default", "free"))
    errors = [error(m.forecast(T[:20], list(truth[:, :1])), truth) for m in (chosen, free)]
    assert chosen.form == "coupling"
    assert errors[0] < errors[1]


@pytest.mark.filterwarnings("error::modegraft.ModegraftWarning")
def test_an_instability_that_grows_from_rest_is_no_lead_in():
    t = 0.3 * torch.arange(1000).double()
    radius = (1 + (-0.4 * (t - 60)).exp()).rsqrt()
    values = radius[:, None] * torch.stack([t.cos(), t.sin(), radius], dim=1)
    forecast = mg.fit(values, t).forecast(t[130:], start=values[130:131])
    torch.testing.assert_close(forecast, values[130:], atol=1e-3, rtol=0)

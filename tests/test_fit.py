"""``fit`` without a host, on motions whose modes are known in closed form."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import odeint

import modegraft as mg

X = np.linspace(0, 1, 24)
T = 0.01 * np.arange(300)
FREQUENCIES, DECAYS = np.array([2.1, 5.3, 11.7]), np.array([0.3, 0.5, 0.9])
STANDING = np.sin(np.pi * np.arange(1, 4)[:, None] * X + 0.3)
TRAVELLING = np.exp(2j * np.pi * np.arange(1, 4)[:, None] * X)


def motion(t=T, shapes=STANDING, start=(1, 0.7j, 0.5 - 0.2j), f=FREQUENCIES, decay=DECAYS):
    return np.real(np.exp(np.outer(t, -decay + 2j * np.pi * f)) * start @ shapes)


def noisy(values, level, seed=0):
    return values + level * values.std() * np.random.default_rng(seed).normal(size=values.shape)


def error(forecast, truth):
    return np.linalg.norm(forecast.numpy() - truth) / np.linalg.norm(truth - truth.mean(0))


def assert_modes(model, rel=1e-6, f=FREQUENCIES, decay=DECAYS):
    table = model.modes()
    assert table.frequency.to_numpy() == pytest.approx(f, rel=rel)
    assert table.decay_rate.to_numpy() == pytest.approx(decay, rel=50 * rel, abs=1e-8)


@pytest.mark.parametrize("shapes", [STANDING, TRAVELLING])
@pytest.mark.parametrize(("dtype", "rel"), [(np.float64, 1e-8), (np.float32, 1e-5)])
def test_waves_on_a_static_field(shapes, dtype, rel):
    model = mg.fit((motion(shapes=shapes) + 3 + X).astype(dtype), T)
    assert_modes(model, rel)
    assert model.modes().trusted.all()
    assert mg.mac(model.shapes(), shapes).diagonal().min() > 1 - 1e-6
    assert error(model.forecast(T + 3), motion(T + 3, shapes) + 3 + X) < 100 * rel


def test_the_table_has_the_promised_meaning():
    table = mg.fit(motion(), T).modes()
    ratio = DECAYS / np.hypot(DECAYS, 2 * np.pi * FREQUENCIES)
    parts = np.array([np.sum(motion(start=s) ** 2) for s in np.diag([1, 0.7j, 0.5 - 0.2j])])
    assert table.damping_ratio.to_numpy() == pytest.approx(ratio)
    assert table.energy.to_numpy() == pytest.approx(parts / parts.sum())


def test_a_real_pole_and_an_undamped_one_stay_right_for_a_million_steps():
    poles = {"f": np.array([0, 5.3, 11.7]), "decay": np.array([2.0, 0, 0.9])}
    model = mg.fit(motion(**poles), T)
    assert_modes(model, **poles)
    assert model.modes().trusted.all()
    assert (model.modes().decay_rate > 0).all()
    assert error(model.forecast(T + 1e4), motion(T + 1e4, **poles)) < 1e-4


def test_a_repeated_frequency_is_two_modes_when_trajectories_tell_them_apart():
    poles = {"f": np.array([2.1, 2.1, 11.7]), "decay": np.array([0.3, 0.3, 0.9])}
    starts = np.random.default_rng(0).normal(size=(7, 3, 2)) @ [1, 1j]
    *seen, unseen = (motion(start=start, **poles) for start in starts)
    model = mg.fit(seen, T)
    assert_modes(model, **poles)
    assert error(model.forecast(T, unseen[:5]), unseen) < 1e-4


def test_close_modes_are_not_merged():
    f = np.array([5.3, 5.36, 11.7])
    assert_modes(mg.fit(noisy(motion(f=f), 0.01), T), 2e-3, f=f)


def test_a_mode_whose_frequency_wanders_is_one_row():
    t = 0.01 * np.arange(2000)
    phase = 2 * np.pi * 10 * t + 0.6 * np.exp(-0.4 * t)
    values = noisy((np.exp(-0.3 * t) * np.cos(phase))[:, None] * STANDING[0], 1e-3)
    table = mg.fit(values, t).modes()
    assert ((table.frequency - 10).abs() < 0.2).sum() == 1


def test_a_mode_a_thousand_times_weaker_is_found():
    assert_modes(mg.fit(noisy(motion(start=(1, 1e-3, 1)), 1e-3), T), 5e-3)


def test_one_sensor():
    model = mg.fit(motion()[:, 5], T)
    assert_modes(model)
    assert model.shapes().shape == (3,)
    assert (
        error(model.forecast(T, motion(start=(1j, 1, 2))[:40, 5]), motion(start=(1j, 1, 2))[:, 5])
        < 1e-3
    )


def test_six_frames():
    values = motion(5 * T[:20], start=(0, 1, 0))
    assert error(mg.fit(values[:6], 5 * T[:6]).forecast(5 * T[:20]), values) < 1e-4


def test_many_short_trajectories_of_unequal_length():
    rng = np.random.default_rng(0)
    times = [T[: rng.integers(8, 30)] for _ in range(60)]
    values = [motion(t, start=rng.normal(size=(3, 2)) @ [1, 1j]) for t in times]
    model = mg.fit([one + 0.005 * rng.normal(size=one.shape) for one in values], times)
    assert_modes(model, 3e-3)
    starts = [motion()[:10], motion()[:20]]
    assert all(error(one, motion()) < 0.03 for one in model.forecast(T, starts))


@pytest.mark.parametrize(
    "t",
    [
        np.sort(np.random.default_rng(0).uniform(0, 3, 400)),
        T + np.random.default_rng(0).uniform(-0.003, 0.003, len(T)),
        np.delete(T, np.s_[100:190]),
    ],
    ids=["random", "jittered", "gap"],
)
def test_uneven_times(t):
    assert_modes(mg.fit(motion(t), t))


@pytest.mark.parametrize(
    "stamp",
    [lambda t: t.round(2), lambda t: 1.8e9 + t, np.float32],
    ids=["rounded", "unix", "single"],
)
def test_inexact_time_stamps(stamp):
    t = np.arange(300) / 30 / 1.01
    assert_modes(mg.fit(noisy(motion(t), 1e-4), stamp(t)), 1e-4)


@pytest.mark.parametrize("level", [0, 0.02])
def test_missing_values(level):
    values = noisy(motion(), level)
    values[np.random.default_rng(1).random(values.shape) < 0.4] = np.nan
    values[50:70], values[:150, 3] = np.nan, np.nan
    model = mg.fit(values, T)
    assert_modes(model, 1e-6 + level / 20)
    assert error(model.forecast(T), motion()) < 1e-5 + level / 2


def test_a_dead_sensor_is_nan_or_follows_its_neighbours():
    values = np.ma.masked_array(motion(), np.tile(np.arange(24) == 9, (300, 1)))
    assert mg.fit(values, T).forecast(T).isnan().all(0).tolist() == values.mask[0].tolist()
    assert error(mg.fit(values, T, coords=X).forecast(T), motion()) < 1e-3


def test_a_start_from_a_few_sensors():
    truth = motion(start=(0.3j, -1, 0.8))
    start = truth[:30].copy()
    start[:, 2:] = np.nan
    assert error(mg.fit(motion(), T).forecast(T, start), truth) < 1e-3


@pytest.mark.parametrize("coords", [None, X])
def test_channels_in_different_units(coords):
    truth = np.stack([1e-9 * motion(start=(1, 0, 0)), 1e5 * motion(start=(0, 1, 1)) + 3e6], axis=2)
    values = np.stack([noisy(truth[..., c], 0.01, c) for c in range(2)], axis=2)
    model = mg.fit(values, T, coords=coords)
    assert_modes(model, 1e-3)
    assert all(error(model.forecast(T)[..., c], truth[..., c]) < 0.01 for c in range(2))


@given(
    scale=st.floats(-12, 12),
    clock=st.floats(-6, 6),
    origin=st.floats(-1e4, 1e4),
    order=st.permutations(range(24)),
)
def test_units_time_origin_and_point_order_change_nothing(scale, clock, origin, order):
    values = noisy(motion(), 0.02)
    plain = mg.fit(values, T, coords=X).modes()
    table = mg.fit(10**scale * values[:, order], 10**clock * (T + origin), coords=X[order]).modes()
    for name in "frequency", "decay_rate", "frequency_error":
        assert (table[name] * 10**clock).to_numpy() == pytest.approx(plain[name], rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gap", [10, 20])
def test_bursts_with_long_gaps(seed, gap):
    t, decay = np.concatenate([T[:100] + at for at in (0, gap, 2.35 * gap)]), DECAYS / 30
    model = mg.fit(noisy(motion(t, decay=decay), 0.02, seed), t)
    assert_modes(model, 1e-3, decay=decay)
    assert error(model.forecast(T + 5), motion(T + 5, decay=decay)) < 0.01


def test_bursts_that_do_not_join_up_are_several_trajectories():
    t = np.concatenate([T, T + 20])
    model = mg.fit(noisy(np.concatenate([motion(), motion(start=(1j, -1, 1))]), 0.01), t)
    assert_modes(model, 1e-3)
    with pytest.raises(mg.InputError, match="bursts"):
        model.forecast(T)


@pytest.mark.parametrize("level", [0, 0.02])
def test_a_quiet_lead_in_is_left_out(level):
    values = noisy(np.concatenate([0 * motion()[:20], motion()[:-20]]), level)
    with pytest.warns(mg.ModegraftWarning, match="at rest"):
        assert_modes(mg.fit(values, T), 1e-3)


@pytest.mark.parametrize("frame", [100, 299])
def test_a_glitch_is_left_out(frame):
    values = noisy(motion(), 0.01)
    values[frame, 4] = -999
    with pytest.warns(mg.ModegraftWarning, match="lone value"):
        assert error(mg.fit(values, T).forecast(T), motion()) < 0.005


def test_mild_nonlinearity_in_short_trajectories_adds_no_modes():
    def duffing(state, t):
        return state[1], -9 * state[0] - 2 * state[0] ** 3 - 0.3 * state[1]

    t, starts = 0.1 * np.arange(51), np.random.default_rng(0).uniform(-1, 1, (48, 2))
    truth = np.stack([odeint(duffing, start, t) for start in starts])
    model = mg.fit(list(truth[:, :11]), t[:11])
    assert len(model.modes()) == 1
    assert error(model.forecast(t, list(truth[:, :1])), truth) < 0.25


def test_modes_is_a_limit():
    values = noisy(motion(), 0.05)
    assert mg.fit(values, T, modes=1).modes().frequency.item() == pytest.approx(2.1, rel=0.01)
    assert error(mg.fit(values, T, modes=250).forecast(T + 3), motion(T + 3)) < 0.02


def test_intervals_cover_the_truth():
    hits, ratio = [], DECAYS / np.hypot(DECAYS, 2 * np.pi * FREQUENCIES)
    for seed in range(200):
        table = mg.fit(noisy(motion(T[:150])[:, 4:7], 0.1, seed), T[:150], modes=3).modes()
        misses = (table.frequency - FREQUENCIES) / table.frequency_error
        hits.append([misses, (table.damping_ratio - ratio) / table.damping_ratio_error])
    coverage = (np.abs(hits) < 1.96).mean(0)
    assert coverage.min() >= 0.9
    assert coverage.max() <= 0.99


@pytest.mark.filterwarnings("ignore:No mode stands out")
@pytest.mark.parametrize("shape", [(30,), (400,), (200, 6), (40, 300)])
def test_noise_has_no_trusted_mode(shape):
    draws = np.random.default_rng(0).normal(size=(20, *shape))
    models = [mg.fit(values, np.arange(shape[0])) for values in draws]
    assert not any(model.modes().trusted.any() for model in models)
    assert np.mean([model.forecast(shape[0] + np.arange(50)).std() for model in models]) < 0.2


def test_a_random_walk_has_no_trusted_mode_and_goes_on_from_where_it_is():
    walk = np.random.default_rng(0).normal(size=(400, 6)).cumsum(0)
    with pytest.warns(mg.ModegraftWarning, match="No mode"):
        model = mg.fit(walk, np.arange(400))
    assert not model.modes().trusted.any()
    assert np.abs(model.forecast([400]).numpy() - walk[-1]).max() < 1.5


def test_a_trend_is_held_and_not_trusted():
    model = mg.fit(noisy(2 * T + np.cos(20 * T), 0.02), T)
    assert model.modes().trusted.tolist() == [False, True]
    assert model.forecast(T + 30).mean() == pytest.approx(6, abs=0.3)


def test_faint_interference_is_not_trusted():
    table = mg.fit(noisy(motion(start=(1, 1, 0.01), decay=np.array([1, 1, 0])), 0.01), T).modes()
    assert table.trusted.tolist() == [True, True, False]
    assert "interference" in table.note[2]


@pytest.mark.parametrize(
    "values", [np.exp(T), np.exp(0.3 * T) * np.cos(20 * T), T * np.cos(20 * T), T**3]
)
@pytest.mark.parametrize("level", [0, 0.02])
def test_growth_is_refused(values, level):
    with pytest.raises(mg.InputError, match=r"grows.*remove the trend"):
        mg.fit(noisy(values, level), T)


def test_slight_growth_is_not_trusted():
    assert "grows" in mg.fit(np.exp(0.03 * T) * np.cos(20 * T), T).modes().note.item()


def test_fit_leaves_its_input_and_the_random_stream_alone():
    values = torch.tensor(motion())
    values[3, 4] = torch.nan
    kept, stream = values.clone(), torch.get_rng_state()
    mg.fit(values, T)
    torch.testing.assert_close(values, kept, equal_nan=True, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)


def test_the_reference_form_learns_orthonormal_standing_waves():
    rng, poles = np.random.default_rng(0), {"f": np.array([4.2, 12, 0])}
    shapes = np.sin(np.pi * np.arange(1, 4)[:, None] * X)
    starts = rng.normal(size=(9, 3, 2)) @ [1, 1j] * [1, 1, 0]
    *seen, unseen = (motion(T[:80], shapes, start, **poles) for start in starts)
    model = mg.fit(seen, T[:80], coords=X, modes=2, form="reference", steps=1500)
    assert model.modes().frequency.to_numpy() == pytest.approx([4.2, 12], rel=0.01)
    assert model.basis.orthonormality().sqrt() < 1e-2
    assert (
        mg.mac(model.shapes(X[1:] - 0.02), np.sin(np.pi * np.outer([1, 2], X[1:] - 0.02))).trace()
        > 1.99
    )
    assert error(model.forecast(T[:80], unseen[:8]), unseen) < 0.1

"""The regularizer's parts against closed forms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import softplus

from modegraft.observability.dictionaries import lift
from modegraft.observability.expansion import expansion
from modegraft.observability.geometry import critical, root_determinant, zero_level
from modegraft.observability.koopman import Modes
from modegraft.observability.monitor import variance_metrics
from modegraft.observability.penalties import collapse, separation
from modegraft.observability.ranks import Ranks
from modegraft.observability.readout import read_out
from modegraft.observability.replay import Pairs, ReplayBuffer, at_one_lag
from modegraft.observability.sampling import Run, Sampler
from modegraft.spectrum import edmd


def pairs_of(states, times=None):
    return Sampler(Ranks(), 0).pairs([Run(states, len(states), times)])


@given(st.integers(1, 400), st.integers(2, 9), st.integers(1, 12))
def test_the_buffer_is_bounded_and_never_pairs_across_trajectories(batch, length, steps):
    buffer = ReplayBuffer(500)
    states = 100 * torch.arange(batch)[:, None, None] + torch.arange(length)[:, None]
    for _ in range(steps):
        buffer.add(pairs_of(states))
    stored = torch.cat(buffer.tables())
    assert 0 < len(stored) <= 500
    assert (stored[:, 2] - stored[:, 1] == 1).all()


def test_pairs_with_nan_stay_out_of_the_buffer():
    states, buffer = torch.randn(4, 5, 2), ReplayBuffer()
    states[0, 2, 0], states[1, 4, 1] = math.nan, math.inf
    buffer.add(pairs_of(states))
    assert len(buffer) == 16 - 3
    assert buffer.tables()[0].isfinite().all()


def test_a_drifting_encoder_is_not_taken_for_a_slow_mode():
    buffer = ReplayBuffer(fresh=16)
    for step in range(16):
        buffer.add(pairs_of(torch.randn(256, 2, 1) + 0.5 * step))
    pooled = at_one_lag(torch.cat(buffer.tables()))
    assert edmd(*pooled[:2]).eigenvalues.abs() > 0.8
    assert edmd(*buffer.pairs()[:2]).eigenvalues.abs() < 0.2


def test_a_steady_encoder_keeps_all_its_pairs():
    buffer = ReplayBuffer(fresh=16)
    for _ in range(16):
        buffer.add(pairs_of(torch.randn(512, 2, 3)))
    assert len(buffer.pairs().now) == 4096


def test_lags_that_all_differ_still_give_the_pole():
    times = (0.05 + 0.1 * torch.rand(60)).cumsum(0).double()
    states = torch.view_as_real(torch.randn(4, 1).cdouble() * torch.exp((-0.2 + 3j) * times))
    pairs = at_one_lag(pairs_of(states, times))
    assert len(pairs.now) > 200
    assert (edmd(*pairs[:2]).poles / pairs.lag).item() == pytest.approx(-0.2 + 3j, abs=0.02)


def test_sampled_rows_cover_every_time():
    times = torch.arange(4.0).expand(1000, 4)[..., None]
    assert Sampler(Ranks(), 0).rows([Run(times, 1000)], 100).unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("dictionary", "tolerance"),
    [
        ("polynomial", 1e-8),
        ("fourier", 0.02),
        ("rbf", 0.02),
        (lambda z: torch.cat([z, z[:, :1] ** 2], dim=1), 1e-8),
    ],
)
def test_a_dictionary_finds_the_mode_that_linear_features_miss(dictionary, tolerance):
    now = 2 * torch.rand(2000, 2).double() - 1
    later = torch.stack([0.9 * now[:, 0], 0.5 * now[:, 1] + now[:, 0] ** 2], dim=1)

    def miss(dictionary):
        found = Modes.fit(dictionary, Pairs(now, later, 1.0)).spectrum.eigenvalues
        return (found - 0.9**2).abs().min()

    assert miss(dictionary) < tolerance < miss("linear")


@pytest.mark.parametrize(("dim", "features"), [(2, 9), (16, 152), (128, 256)])
def test_the_polynomial_dictionary_stays_small(dim, features):
    states = torch.randn(5, dim).double()
    lifted = lift("polynomial", states, states)
    assert lifted.shape == (5, features)
    assert torch.equal(lifted[:, :dim], states)


@given(st.integers(1, 5), st.integers(0, 3), st.floats(-2, 3))
def test_the_readout_gives_eigenvalues_and_the_residuals_of_a_ridge_fit(width, targets, exponent):
    table = torch.randn(200, width + targets).double() @ torch.randn(2 * [width + targets]).double()
    table = 10**exponent * table + 5
    joint = table.T.cov(correction=0).reshape(width + targets, -1)
    own, shared = joint[:width, :width], joint[:width, width:]
    eigenvalues, axes = torch.linalg.eigh(own)
    turned = torch.cat([table[:, :width] @ axes, table[:, width:]], dim=1)
    variances, missed = read_out(torch.cat([turned, turned[:9] * math.nan]), width, 0.1, Ranks())
    fitted = (shared * torch.linalg.solve(own + 0.1 * torch.eye(width).double(), shared)).sum(0)
    torch.testing.assert_close(variances, eigenvalues, atol=2e-6, rtol=1e-6)
    torch.testing.assert_close(missed, joint.diagonal()[width:] - fitted, atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("dictionary", ["linear", "polynomial", "rbf"])
@pytest.mark.parametrize("uneven", [False, True])
def test_a_refresh_from_kept_moments_equals_a_fit_to_all_pairs(dictionary, uneven):
    buffer, step = ReplayBuffer(), torch.randn(3, 3) / 2
    for added in range(12):
        now = torch.randn(400 + added, 3) + added / 50
        times = torch.tensor([0, 1 + uneven * (added % 3 == 0)])
        buffer.add(pairs_of(torch.stack([now, (now @ step).tanh()], 1), times))
        modes, pairs = Modes.refresh(dictionary, buffer), buffer.pairs()
    expected = edmd(*(lift(dictionary, x, modes.anchors) for x in pairs[:2]))
    assert bool(buffer.moments(dictionary)) == (dictionary != "rbf" and not uneven)
    torch.testing.assert_close(modes.spectrum.eigenvalues[:3], expected.eigenvalues[:3])
    torch.testing.assert_close(modes.residuals(pairs, 3), expected.residuals[:3])


def test_separation_is_the_formula():
    turn = torch.linalg.qr(torch.randn(3, 3).double()).Q
    values = turn * torch.tensor([2.0, 1.0, 0.5])
    expected = -math.log(0.25 + 1e-4) + 0.1 * (3**2 + 0.75**2)
    assert separation(values).item() == pytest.approx(expected)


def test_the_floor_lets_go_of_a_healthy_latent():
    assert collapse(torch.tensor([0.011, 50.0])) == 0
    assert collapse(torch.tensor([0.005, 50.0])).item() == pytest.approx(math.log(2) + 0.25, 1e-3)


def test_projection_finds_the_zero_level_and_its_gradient():
    starts = torch.tensor([[1.5, 0.5], [-0.3, 0.6]]).double()
    found = zero_level(lambda z: 0.01 * (z.square().sum(1) - 1), starts, 1.0)
    nearness = (-((starts.norm(dim=1) - 1) ** 2) / 2).exp()
    assert found.measure.tolist() == pytest.approx([0.02, 0.02])
    torch.testing.assert_close(found.penalty(), softplus(torch.tensor(0.08)) ** 2 * nearness.mean())
    assert zero_level(lambda z: z.square().sum(1) + 1, starts, 1.0).penalty() == 0


def test_newton_finds_a_critical_point_and_its_curvature():
    starts = 0.3 * torch.randn(5, 2).double()
    saddle = critical(lambda z: z[:, 0].cos() + 2 * z[:, 1] ** 2, starts, 1.0)
    flat = critical(lambda z: z[:, 0] ** 3 + z[:, 1] ** 2, starts, 1.0)
    assert saddle.measure.tolist() == pytest.approx([2.0] * 5)
    assert flat.penalty() > 10 * saddle.penalty() > 0
    assert critical(lambda z: z.sum(1), starts, 1.0).penalty() == 0


def test_the_determinant_does_not_underflow():
    hessian = (0.1 * torch.eye(64)).requires_grad_()
    root_determinant(hessian).backward()
    assert hessian.det() == 0
    assert root_determinant(hessian).item() == pytest.approx(0.1)
    torch.testing.assert_close(hessian.grad, torch.eye(64) / 64)


def test_expansion_along_a_curve_is_not_hidden_by_contraction_onto_it():
    def doubling(z):
        radius, angle = 1 + 0.5 * (z.norm(dim=1) - 1), 2 * torch.atan2(z[:, 1], z[:, 0])
        return torch.view_as_real(torch.polar(radius, angle))

    cloud = torch.view_as_real(torch.exp(1j * math.tau * torch.rand(500)))
    assert expansion(doubling, cloud[:32], cloud) == pytest.approx((0.5, 2.0), rel=0.01)


def test_a_wide_latent_is_measured_in_its_principal_axes():
    cloud = torch.randn(40, 3) @ torch.randn(3, 500)
    assert expansion(lambda z: 1.5 * z, cloud, cloud) == pytest.approx((1.5, 1.5))
    assert expansion(torch.Tensor.detach, cloud, cloud) == (0, 0)


@given(st.floats(-4, 4))
def test_rescaling_moves_only_the_raw_figures(exponent):
    states = torch.tensor([[3.0, 0], [-3, 0], [0, 1], [0, -1]]).double()
    found = variance_metrics(10**exponent * states)
    assert found["sigma_min"] == pytest.approx(10**exponent * 0.5**0.5)
    assert found["sigma_min_scale_free"] == pytest.approx(0.2**0.5)
    assert found["effective_rank"] == pytest.approx(0.9**-0.9 * 0.1**-0.1)

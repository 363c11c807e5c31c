"""``ModalBottleneck`` as a plain module."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import modegraft as mg

T = torch.arange(40.0)


@given(st.lists(st.floats(-1e30, 1e30), min_size=6, max_size=6))
def test_poles_are_strictly_stable_for_any_parameters(values):
    bottleneck = mg.ModalBottleneck(4, 3).float()
    bottleneck.poles.departure.data[:] = torch.tensor(values).reshape(2, 3)
    assert (bottleneck.poles().real.exp() < 1).all()
    assert bottleneck(torch.ones(1, 2, 4), [0, 1, 1e6]).isfinite().all()


@pytest.mark.parametrize("learned", [False, True])
def test_gradients_match_finite_differences(learned):
    encoder = mg.LearnedEncoder(3, 2, frames=3, forcing=1, width=2) if learned else None
    bottleneck = mg.ModalBottleneck(3, 2, inputs=1, encoder=encoder)
    names, values = zip(*bottleneck.named_parameters(), strict=True)
    start, inputs = torch.randn(2, 3, 3).double().requires_grad_(), torch.randn(2, 6, 1).double()

    def run(start, *values):
        weights = dict(zip(names, values, strict=True))
        return torch.func.functional_call(
            bottleneck, weights, (start, [0, 1, 2, 4, 5.5, 9], inputs)
        )

    assert torch.autograd.gradcheck(run, (start, *values), fast_mode=True)


def test_it_stays_float64_inside_a_model_that_is_cast():
    model = nn.Sequential(mg.ModalBottleneck(3, 2)).bfloat16()
    assert {p.dtype for p in model.parameters()} == {torch.float64}
    assert model[0](torch.ones(1, 2, 3).bfloat16(), T).dtype == torch.bfloat16


def test_integers_and_arrays_give_the_same_as_floats():
    bottleneck, start = mg.ModalBottleneck(3, 2), torch.arange(6).reshape(1, 2, 3)
    assert torch.equal(bottleneck(start, T), bottleneck(start.double(), T))
    assert torch.equal(bottleneck(start.numpy(), T), bottleneck(start.double(), T))


def test_from_data_continues_latent_sequences_with_gaps():
    truth = mg.ModalBottleneck(6, 2)(torch.randn(5, 2, 6).double(), T).detach() + 3
    bottleneck = mg.ModalBottleneck.from_data(list(truth[1:]), T)
    start = truth[:1, :6].clone()
    start[:, ::2, 1:] = torch.nan
    torch.testing.assert_close(bottleneck(start, T), truth[:1], atol=1e-5, rtol=0)


def test_an_encoder_learns_slowly_varying_forcing():
    """A ramp is beyond one free mode, but not beyond one that is forced."""
    slopes, errors = torch.randn(64, 1, 1), []
    truth = slopes * T[:, None] / 40
    for forcing in 0, 1:
        encoder = mg.LearnedEncoder(1, 1, frames=8, forcing=forcing, horizon=40)
        bottleneck = mg.ModalBottleneck(1, 1, encoder=encoder)
        bottleneck.poles.requires_grad_(False)
        optimizer = torch.optim.Adam(bottleneck.parameters(), 3e-2)
        for _ in range(250):
            loss = (bottleneck(truth[:, :8], T) - truth).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        errors.append(loss.item())
    assert errors[1] < errors[0] / 20

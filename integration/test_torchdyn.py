import math

import pytest
import torch
from torch import nn
from torchdyn.core import NeuralODE

import modegraft as mg
from modegraft.testing import check_adapter

T_SPAN = torch.linspace(0, 1, 11)
SPIRAL = torch.tensor([[-0.2, 3.0], [-3.0, -0.2]])


def mlp():
    return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))


def spiral_node(**options):
    field = nn.Linear(2, 2, bias=False)
    field.weight.data = SPIRAL.clone()
    return NeuralODE(field, **options)


def spirals(count, t):
    return torch.randn(count, 1, 1, 2).matmul(torch.matrix_exp(t[:, None, None] * SPIRAL.T))[
        :, :, 0
    ]


class Pipeline(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(5, 2), nn.Linear(2, 5)
        self.node = NeuralODE(mlp(), **options)

    def forward(self, x):
        return self.decoder(self.node(self.encoder(x), T_SPAN)[1])


@pytest.mark.parametrize("sensitivity", ["autograd", "adjoint", "interpolated_adjoint"])
@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
@pytest.mark.parametrize("way", ["call", "trajectory", "backwards"])
def test_contract(sensitivity, solver, way):
    tight = {"atol": 1e-6, "rtol": 1e-6} if solver == "dopri5" else {}
    node = NeuralODE(mlp(), solver=solver, sensitivity=sensitivity, return_t_eval=False, **tight)
    x, t_span = torch.randn(16, 2), T_SPAN.flip(0) if way == "backwards" else T_SPAN
    check_adapter(node, lambda: (node.trajectory if way == "trajectory" else node)(x, t_span))


@pytest.mark.parametrize("form", ["default", "reference"])
@pytest.mark.parametrize("sensitivity", ["autograd", "adjoint"])
def test_contract_inside_a_users_module(sensitivity, form):
    model, x = Pipeline(solver="rk4", sensitivity=sensitivity).double(), torch.randn(16, 5)
    check_adapter(model, lambda: model(x.double()), form=form)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("encode_first", [True, False])
def test_the_encoder_in_front_of_a_node_is_found(batch_first, encode_first):
    model, frames = Pipeline(solver="rk4"), spirals(16, T_SPAN) @ torch.randn(2, 5)
    window = frames if batch_first else frames.transpose(0, 1)

    def forward():
        if encode_first:
            return model.node(model.encoder(window).select(int(batch_first), 0), T_SPAN)[1]
        return model(frames[:, 0]) + model.encoder(window).mean()

    check_adapter(model, forward)
    graft = mg.attach(model)
    for _ in range(2):
        (forward().mean() + graft.penalty()).backward()
    assert graft.metrics()["data_modes"] == 2
    assert graft.metrics()["pairs"] == 2 * 16 * 10
    assert graft.regularizer.data.moduli[0] == pytest.approx(math.exp(-0.02), rel=1e-4)


@pytest.mark.parametrize("sensitivity", ["autograd", "adjoint", "interpolated_adjoint"])
def test_expansion_is_the_flows_whatever_the_sensitivity(sensitivity):
    node = spiral_node(solver="dopri5", sensitivity=sensitivity)
    graft = mg.attach(node)
    node(torch.randn(32, 2), T_SPAN)
    graft.penalty()
    assert graft.metrics()["expansion"] == pytest.approx(math.exp(-0.02), rel=1e-4)


@pytest.mark.parametrize(
    "t_span", [T_SPAN, T_SPAN.flip(0), torch.tensor([0, 0.1, 0.2, 0.25, 0.35])]
)
def test_modes_are_in_the_units_of_t_span(t_span):
    node = spiral_node(solver="rk4")
    graft = mg.attach(node, "observability")
    node(torch.randn(32, 2), t_span)
    graft.penalty()
    mode = graft.modes().iloc[0]
    assert (mode.frequency, mode.decay_rate) == pytest.approx((3 / math.tau, 0.2), rel=2e-3)


@pytest.mark.parametrize("solver", ["rk4", "tsit5"])
def test_the_transition_is_the_flow(solver):
    node, z = spiral_node(solver=solver), torch.randn(4, 2)
    stepped = mg.attach(node, "observability").adapter.flow.advance(z, 0.0, 0.1)
    torch.testing.assert_close(stepped, z @ torch.matrix_exp(0.1 * SPIRAL.T), atol=1e-4, rtol=0)


def test_a_wrapped_node_keeps_torchdyns_signature_and_is_exact_between_steps():
    values = spirals(8, T_SPAN)
    wrapped = mg.wrap(NeuralODE(mlp(), solver="euler"), list(values), T_SPAN)
    t_span = torch.tensor([0, 0.033, 0.5, 4.27])
    truth = spirals(3, t_span).transpose(0, 1)
    t_eval, states = wrapped(truth[0], t_span)
    assert torch.equal(t_eval, t_span)
    torch.testing.assert_close(states, truth, atol=1e-3, rtol=0)
    torch.testing.assert_close(wrapped.trajectory(truth[0], t_span), states)
    torch.testing.assert_close(wrapped(truth[0], t_span, save_at=t_span[2:])[1], states[2:])
    assert wrapped(truth[0])[1].shape == (2, 3, 2)


def test_wrap_refuses_to_drop_the_layers_around_a_node():
    with pytest.raises(mg.InputError, match="layers around"):
        mg.wrap(Pipeline(), list(spirals(8, T_SPAN)), T_SPAN)


def test_both_methods_train_one_node():
    def pendulum(t, x):
        return torch.stack([x[:, 1], -4 * x[:, 0].sin() - 0.2 * x[:, 1]], dim=1)

    from torchdyn.numerics import odeint

    values = odeint(pendulum, torch.rand(64, 2) * 4 - 2, T_SPAN, "rk4")[1]
    node = NeuralODE(mlp(), solver="rk4")
    wrapped = mg.wrap(node, list(values.transpose(0, 1)), T_SPAN)
    graft = mg.attach(node, "observability", total_steps=200)
    optimizer, errors = torch.optim.Adam(wrapped.parameters(), 2e-2), []
    for _ in range(200):
        error = (wrapped(values[0], T_SPAN)[1] - values).square().mean()
        optimizer.zero_grad()
        (error + wrapped.penalty() + graft.penalty()).backward()
        optimizer.step()
        errors.append(error.item())
    assert errors[-1] < errors[0] / 10
    assert graft.modes().frequency.max() == pytest.approx(0.27, abs=0.04)


def test_a_batch_of_solutions_is_not_taken_for_one_trajectory():
    solution = spirals(8, T_SPAN).transpose(0, 1)
    with pytest.raises(mg.InputError, match=r"list\(values.unbind\(1\)\)"):
        mg.fit(solution, T_SPAN, NeuralODE(mlp()))
    # Rows that the field mixes, or that have places, are one state.
    for field, coords in (nn.Conv1d(8, 8, 1), None), (mlp(), torch.arange(8)):
        wrapped = mg.wrap(NeuralODE(field), solution, T_SPAN, coords=coords)
        assert wrapped.forecast(T_SPAN, solution[:1]).shape == solution.shape

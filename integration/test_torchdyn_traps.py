"""torchdyn's silent faults and special layers, against closed forms and its own autograd mode."""

import copy
import math

import pytest
import torch
from torch import nn
from torchdyn.core import MultipleShootingLayer, NeuralODE, ODEProblem
from torchdyn.models import CNF, hutch_trace
from torchdyn.models.energy import GNF, HNN, LNN
from torchdyn.nn import Augmenter, DataControl, DepthCat, GalLinear
from torchdyn.numerics.solvers.ode import RungeKutta4

import modegraft as mg
from modegraft.testing import check_adapter, check_wrapping

pytestmark = pytest.mark.filterwarnings("ignore:Setting:UserWarning")

T = torch.linspace(0, 1, 11)
SPIRAL = torch.tensor([[-0.2, 3.0], [-3.0, -0.2]])
STIFF = torch.tensor([[-3.0, 1.0], [0.0, -9.0]])


def linear(matrix=SPIRAL):
    layer = nn.Linear(len(matrix), len(matrix), bias=False)
    layer.weight.data = matrix.clone()
    return layer


def mlp(inputs=2, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def exact(x, t, matrix=SPIRAL):
    """``(time, batch, 2)``."""
    return x @ torch.matrix_exp((t - t[0])[:, None, None] * matrix.T)


def spirals():
    return list(exact(torch.randn(8, 2), T).unbind(1))


def recorded(graft):
    return list(graft.passes.waiting())


def first_mode(graft):
    graft.penalty()
    return tuple(graft.modes().iloc[0][["frequency", "decay_rate"]])


def flat_gradient(value, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(value, [*model.parameters()])])


@pytest.mark.parametrize(
    ("sensitivity", "solver", "matrix", "t_span"),
    [
        ("interpolated_adjoint", "dopri5", SPIRAL, torch.linspace(0, 2, 3)),
        ("interpolated_adjoint", "tsit5", SPIRAL, T.flip(0)),
        ("adjoint", "dopri5", SPIRAL, T.flip(0)),
        ("adjoint", "dopri5", STIFF, 5 * T),
    ],
)
def test_the_recorded_gradient_is_right_where_the_hosts_is_wrong(
    sensitivity, solver, matrix, t_span
):
    node = NeuralODE(linear(matrix), solver=solver, sensitivity=sensitivity)
    graft, x = mg.attach(node), torch.randn(8, 2, requires_grad=True)
    (weight,) = node.parameters()
    truth = torch.autograd.grad(exact(x, t_span, weight).square().sum(), [weight, x])
    t_eval, solution = node(x, t_span)
    (latents,) = recorded(graft)
    assert torch.equal(latents.times, t_span)
    ours = torch.autograd.grad(latents.states.square().sum(), [weight, x])
    rows = (t_eval.abs()[:, None] - t_span).abs().argmin(0)
    (hosts,) = torch.autograd.grad(solution[rows].square().sum(), weight)
    for found, true in zip(ours, truth, strict=True):
        assert (found - true).norm() < 0.02 * true.norm()
    assert (hosts - truth[0]).norm() > 0.2 * truth[0].norm()


@pytest.mark.parametrize("sensitivity", ["adjoint", "interpolated_adjoint"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(DataControl(), mlp(4)),
        lambda: nn.Sequential(DepthCat(1), mlp(3)),
        lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), mlp(4)),
        lambda: nn.Sequential(nn.Linear(2, 4), nn.Dropout(), mlp(4)),
    ],
)
def test_gradients_add_up_and_nothing_else_changes(make, sensitivity):
    """With coarse Euler steps, the adjoint is far from the gradient of what was computed."""
    field, x = make(), torch.randn(16, 2)

    def run(sensitivity, task, penalty):
        torch.manual_seed(1)
        node = NeuralODE(copy.deepcopy(field), solver="euler", sensitivity=sensitivity)
        graft = mg.attach(node, weight=1e5) if penalty else None
        loss = node(x, T[::5])[1][-1].square().mean()
        terms = [loss] * task + ([graft.penalty()] if penalty else [])
        return flat_gradient(sum(terms), node), node.vf.nfe, [*node.buffers()]

    own, evaluations, buffers = run(sensitivity, True, False)
    total, *after = run(sensitivity, True, True)
    penalty = run("autograd", False, True)[0]
    assert (total - own - penalty).norm() < 1e-3 * penalty.norm()
    assert after[0] == evaluations
    assert all(map(torch.equal, after[1], buffers, strict=True))


def test_a_second_solve_leaves_the_first_its_own_control():
    field, x = nn.Sequential(DataControl(), mlp(4)), torch.randn(2, 16, 2)
    found = []
    for sensitivity in "autograd", "adjoint":
        node = NeuralODE(copy.deepcopy(field), solver="rk4", sensitivity=sensitivity)
        graft = mg.attach(node)
        node(x[0], T), node(x[1], T)
        first = recorded(graft)[0]
        torch.testing.assert_close(first.transition(first.states[:, 3]), first.states[:, 4])
        found.append(flat_gradient(first.states.square().sum(), node))
        assert torch.equal(node.vf.vf.vf[0]._control, x[1])
    torch.testing.assert_close(*found)


def test_an_adjoints_integral_loss_stays_out_of_the_penalty():
    field, x, found = mlp(), torch.randn(16, 2), []
    for loss in None, lambda t, x: x.square().sum(1):
        node = NeuralODE(field, solver="rk4", sensitivity="adjoint", integral_loss=loss)
        graft = mg.attach(node)
        node(x, T)
        found.append(flat_gradient(graft.penalty(), node))
    assert torch.equal(*found)
    assert found[0].any()


@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
@pytest.mark.parametrize("sensitivity", ["autograd", "adjoint", "interpolated_adjoint"])
@pytest.mark.parametrize("kind", [NeuralODE, ODEProblem])
@pytest.mark.parametrize("t_span", [T.flip(0), torch.tensor([0, 0.1, 0.2, 0.23, 0.33, 0.43])])
def test_modes_are_those_of_the_field(t_span, kind, sensitivity, solver):
    node = kind(linear(), solver=solver, sensitivity=sensitivity, atol=1e-5, rtol=1e-5)
    graft = mg.attach(node)
    node(torch.randn(16, 2), t_span)
    assert first_mode(graft) == pytest.approx((3 / math.tau, 0.2), rel=2e-3)


def test_the_default_span_has_one_long_lag_which_the_transition_subdivides():
    node = NeuralODE(linear(), atol=1e-5, rtol=1e-5)
    graft = mg.attach(node)
    node(torch.randn(16, 2))
    (latents,) = recorded(graft)
    later = latents.transition(latents.states[:, 0])
    torch.testing.assert_close(later, latents.states[:, 1], atol=1e-3, rtol=0)
    assert first_mode(graft) == pytest.approx((3 / math.tau, 0.2), rel=2e-3)


def test_a_time_in_save_at_that_is_off_the_grid_has_no_state():
    node, x = NeuralODE(linear(), solver="rk4"), torch.randn(4, 2)
    graft = mg.attach(node)
    t_eval, solution = node(x, T, save_at=torch.tensor([0, 0.2, 0.25, 0.4]))
    assert (len(t_eval), len(solution)) == (4, 3)
    assert torch.equal(recorded(graft)[0].times, T[[0, 2, 4]])


def test_a_solve_that_misses_its_last_time_keeps_the_others():
    """Adaptive solvers match times by equality, which fails on some grids that cross 0."""
    node, x = NeuralODE(linear(0.1 * SPIRAL)), torch.randn(4, 2)
    graft = mg.attach(node)
    for end in torch.linspace(0.01, 0.05, 40):
        t_span = torch.tensor([-1.4, -0.7, end])
        if len(solution := node.trajectory(x, t_span)) < 3:
            latents = recorded(graft)[-1]
            assert torch.equal(latents.times, t_span[:2])
            assert torch.equal(latents.states, solution.transpose(0, 1))
            return
    pytest.fail("No solve missed its last time.")


def test_multiple_shooting_is_read_at_the_times_that_it_really_solved_for():
    layer = MultipleShootingLayer(linear(), "mszero", maxiter=4)
    graft = mg.attach(layer)
    layer(torch.randn(16, 2), torch.tensor([0, 0.1, 0.3, 0.5, 0.7]))
    (latents,) = recorded(graft)
    torch.testing.assert_close(latents.transition(latents.states[:, 0]), latents.states[:, 1])
    assert first_mode(graft) == pytest.approx((3 / math.tau, 0.2), rel=2e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: NeuralODE(mlp(), solver="ieuler"),
        lambda: MultipleShootingLayer(mlp(), "parallel-implicit-euler"),
    ],
)
def test_a_solver_without_gradients_is_refused_by_name(make):
    node = make()
    with pytest.raises(mg.InputError, match="solver="):
        mg.attach(node)
    assert not mg.Tap.on(node)


NOISE = torch.distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))


@pytest.mark.parametrize(
    ("field", "options", "columns"),
    [
        (lambda: CNF(linear()), {}, 1),
        (lambda: CNF(linear(), hutch_trace, NOISE), {"sensitivity": "adjoint"}, 1),
        (linear, {"integral_loss": lambda t, x: x.square().sum(1)}, 1),
        (lambda: CNF(linear()), {"integral_loss": lambda t, x: x[:, 1:].square().sum(1)}, 2),
    ],
)
def test_accumulators_are_no_part_of_the_state(field, options, columns):
    node = NeuralODE(field(), solver="rk4", **options)
    graft = mg.attach(node)
    node(nn.functional.pad(torch.randn(16, 2), (columns, 0)), T)
    assert first_mode(graft) == pytest.approx((3 / math.tau, 0.2), rel=2e-3)
    assert len(graft.modes()) == 1
    assert graft.metrics()["expansion"] == pytest.approx(math.exp(-0.02), rel=1e-4)


def test_a_hamiltonian_flow_keeps_its_volume_and_its_start_stays_data():
    class Energy(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().sum(1) / 2

    energy = Energy(2, 2, bias=False)
    energy.weight.data = 2 * torch.eye(2)
    node = NeuralODE(HNN(energy), solver="rk4")
    graft = mg.attach(node)
    node(torch.randn(16, 2), T)
    assert recorded(graft)[0].physical
    assert first_mode(graft) == pytest.approx((4 / math.tau, 0), abs=1e-3)
    assert graft.metrics()["expansion"] == pytest.approx(1, abs=1e-3)


class Lagrangian(nn.Linear):
    def forward(self, x):
        return x[1].square() + super().forward(x).tanh().sum() / 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: NeuralODE(GNF(mlp(2, 1)), solver="rk4"),
        lambda: NeuralODE(LNN(Lagrangian(2, 2)), solver="euler"),
        lambda: NeuralODE(mlp(1, 1), solver="alf"),
    ],
)
def test_the_contracts_hold_for_the_rarer_fields_and_solvers(make):
    node, x = make(), torch.randn(4, 2)
    check_adapter(node, lambda: node(x, T[:3])[1])
    check_wrapping(node, lambda model: model(x, T[:3])[1], spirals()[:2], T)


def test_a_state_may_be_an_image_or_complex_or_lack_a_batch_axis():
    class Turn(nn.Linear):
        def forward(self, x):
            return x * torch.complex(self.bias, self.weight[0])

    images = NeuralODE(nn.Conv2d(2, 2, 3, padding=1), solver="euler", sensitivity="adjoint")
    lone, turning = NeuralODE(mlp(), solver="rk4"), NeuralODE(Turn(1, 1), solver="rk4")
    starts = torch.randn(8, 2, 3, 3), torch.randn(2), torch.randn(8, 1, dtype=torch.cfloat)
    for node, x in zip((images, lone, turning), starts, strict=True):
        check_adapter(node, lambda node=node, x=x: node(x, T)[1])


def test_a_transition_leaves_the_solvers_coefficients_alone():
    node = NeuralODE(linear().double(), solver=RungeKutta4(torch.float64))
    graft = mg.attach(node)
    node(torch.randn(4, 2).double(), T.double())
    node.float()
    recorded(graft)[0].transition(torch.randn(4, 2))
    assert node.solver.tableau[2][0].item() == 1 / 6


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.slow = NeuralODE(linear(), solver="rk4")
        self.fast = NeuralODE(linear(torch.block_diag(2 * SPIRAL, -torch.ones(1))), solver="rk4")
        self.wider = nn.Linear(2, 3)

    def forward(self, x):
        return self.fast(self.wider(self.slow(x, T)[1][-1]), T / 2)[1]


def test_each_of_stacked_nodes_has_its_own_modes_and_figures():
    model = Stacked()
    graft = mg.attach(model)
    model(torch.randn(16, 2))
    penalty, table, figures = graft.penalty(), graft.modes(), graft.metrics()
    assert list(table.host) == ["fast", "slow", "fast"]
    assert list(table.frequency * math.tau) == pytest.approx([0, 3, 6], abs=0.01)
    assert figures["slow/penalty"] + figures["fast/penalty"] == pytest.approx(penalty.item())
    assert figures["expansion"] == figures["fast/expansion"] < figures["slow/expansion"]
    with pytest.raises(mg.InputError, match="already attached"):
        mg.attach(model.fast)
    resumed = mg.attach(Stacked())
    resumed.load_state_dict(graft.state_dict())
    assert resumed.modes().equals(table)
    graft.remove()
    assert "host" not in recorded_modes(model.slow)


def recorded_modes(node):
    graft = mg.attach(node)
    node(torch.randn(16, 2), T)
    graft.penalty()
    return graft.modes()


def test_a_node_of_a_stack_that_is_already_attached_leaves_the_rest_free():
    model = Stacked()
    mg.attach(model.fast)
    with pytest.raises(mg.InputError, match="already attached"):
        mg.attach(model)
    assert not mg.Tap.on(model.slow)


def test_nodes_in_a_sequential_pass_on_whole_solutions():
    model = nn.Sequential(*(NeuralODE(linear(), return_t_eval=False) for _ in range(2)))
    graft = mg.attach(model)
    for batch in 16, 5:
        model(torch.randn(batch, 2))
        graft.penalty()
    assert list(graft.modes().frequency) == pytest.approx([3 / math.tau] * 2, rel=0.01)


def test_wrapped_nodes_are_layers_of_a_sequential():
    def wrapped():
        return mg.wrap(NeuralODE(mlp(), return_t_eval=False), spirals(), T)

    pipeline = nn.Sequential(nn.Linear(5, 2), wrapped(), wrapped(), nn.Linear(2, 3))
    x = torch.randn(4, 5)
    output = pipeline(x)
    assert output.shape == (2, 2, 4, 3)
    truth = pipeline[3](exact(pipeline[0](x), 2 * T)[-1])
    torch.testing.assert_close(output[-1, -1], truth, atol=1e-3, rtol=0)
    assert torch.autograd.grad(output.sum(), pipeline[0].weight)[0].all()


def test_a_wrapped_node_refuses_to_run_backwards_and_says_why():
    wrapped = mg.wrap(NeuralODE(mlp()), spirals(), T)
    with pytest.raises(mg.InputError, match="grow without limit"):
        wrapped(torch.randn(4, 2), T.flip(0))


@pytest.mark.parametrize("order", ["first", "last"])
def test_behind_an_augmenter_the_data_keeps_its_columns(order):
    model = nn.Sequential(Augmenter(1, 2, order=order), NeuralODE(mlp(4, 4)))
    x = torch.randn(4, 2)
    _, solution = mg.wrap(model, spirals(), T)(x)
    truth = torch.stack([model[0](frame) for frame in exact(x, T[::10])])
    torch.testing.assert_close(solution, truth, atol=1e-3, rtol=0)


@pytest.mark.parametrize("augmented", [False, True])
def test_a_wrapped_cnf_gives_the_density_of_its_own_flow(augmented):
    node, x = NeuralODE(CNF(mlp())), torch.randn(4, 2)
    wrapped = mg.wrap(nn.Sequential(Augmenter(1, 1), node) if augmented else node, spirals(), T)
    for grad in True, False:
        with torch.set_grad_enabled(grad):
            _, solution = wrapped(x if augmented else nn.functional.pad(x, (1, 0)), T[::5])
        assert solution.requires_grad == grad
        torch.testing.assert_close(solution[..., 1:], exact(x, T[::5]), atol=1e-3, rtol=0)
        torch.testing.assert_close(solution[:, 0, 0], -SPIRAL.trace() * T[::5], atol=1e-3, rtol=0)


def test_a_wrapped_node_integrates_its_loss_as_the_host_does():
    def cost(t, x):
        return (1 + t) * x[:, 0].square()

    x = torch.randn(4, 2, requires_grad=True)
    host = NeuralODE(linear(), integral_loss=cost, atol=1e-6, rtol=1e-6)
    start = nn.functional.pad(x, (1, 0), value=2.0)
    truth = host(start, T[::5])[1]
    wrapped = mg.wrap(NeuralODE(mlp(), integral_loss=cost), spirals(), T)
    torch.testing.assert_close(wrapped(start, T[::5])[1], truth, atol=3e-3, rtol=0)

    # Under an adjoint there is no column: the backward pass adds the integral to any loss.
    (slope,) = torch.autograd.grad(truth[-1].sum(), x)
    wrapped = mg.wrap(NeuralODE(mlp(), integral_loss=cost, sensitivity="adjoint"), spirals(), T)
    (found,) = torch.autograd.grad(wrapped(x, T[::5])[1][-1].sum(), x)
    torch.testing.assert_close(found, slope, atol=3e-3, rtol=0)


def test_values_with_an_accumulator_column_are_refused_with_the_fix():
    values = [nn.functional.pad(one, (1, 0)) for one in spirals()]
    with pytest.raises(mg.InputError, match=r"values\[\.\.\., 1:\]"):
        mg.wrap(NeuralODE(CNF(mlp())), values, T)


def test_the_bottleneck_is_a_layer_of_a_sequential():
    bottleneck = mg.ModalBottleneck.from_data(spirals(), T)
    pipeline = nn.Sequential(nn.Linear(5, 2), bottleneck, NeuralODE(linear(), solver="dopri5"))
    x = torch.randn(4, 5)
    _, solution = pipeline(x)
    torch.testing.assert_close(solution[0], exact(pipeline[0](x), T)[1], atol=1e-3, rtol=0)
    assert torch.autograd.grad(solution.sum(), pipeline[0].weight)[0].all()


@pytest.mark.parametrize("layer", [mlp, lambda: nn.Sequential(DepthCat(1), GalLinear(2, 2))])
def test_a_wrapped_node_can_be_copied_although_its_host_cannot(layer):
    wrapped, x = mg.wrap(NeuralODE(layer()), spirals(), T), torch.randn(4, 2)
    output = wrapped(x, T)[1]
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(wrapped.host)
    twin = copy.deepcopy(wrapped)
    assert torch.equal(twin(x, T)[1], output)
    assert flat_gradient(twin(x, T)[1].sum(), twin.host).any()

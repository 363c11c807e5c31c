import copy
import math

import pytest
import torch
from neuralop import LpLoss, Trainer
from neuralop.models import FNO, TFNO
from torch import nn
from torch.utils.data import DataLoader

import modegraft as mg
from modegraft.experiments.systems import advection_diffusion
from modegraft.testing import check_adapter

T = 0.02 * torch.arange(12)


def operator(kind=FNO, n_modes=(8,), **options):
    return kind(
        n_modes=n_modes, in_channels=1, out_channels=1, hidden_channels=8, n_layers=2, **options
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fno = operator()

    def forward(self, u):
        return u + 0.1 * self.fno(u)


@pytest.fixture
def linear():
    return advection_diffusion(24, 12, 0.02, torch.Generator().manual_seed(0))


@pytest.fixture
def nonlinear():
    """u_t = -10 u³, point by point, in closed form."""
    x = torch.arange(16) / 16
    start = torch.randn(40, 1, 1, 1) * torch.sin(math.tau * (x + torch.rand(40, 1, 1, 1)))
    return start / (1 + 20 * T[:, None, None] * start**2).sqrt()


def error(model, values):
    return (model.forecast(T, list(values[:, :1])) - values).norm() / values.norm()


@pytest.mark.parametrize("kind", [FNO, TFNO])
@pytest.mark.parametrize("space", [(32,), (12, 12)])
@pytest.mark.parametrize("calls", [1, 3])
def test_contract(kind, space, calls):
    host, x = operator(kind, (6,) * len(space)), torch.randn(4, 1, *space)
    rollout = nn.Sequential(*[host] * calls)
    check_adapter(host, lambda: rollout(x))


def test_contract_inside_a_users_module_on_a_batch_of_one():
    model, x = Residual(), torch.randn(1, 1, 32)
    check_adapter(model, lambda: model(x))


@pytest.mark.parametrize(
    ("link", "paired"),
    [
        (lambda x, y: y, True),
        (lambda x, y: y.detach(), True),
        (lambda x, y: x + 0.1 * y, True),
        (lambda x, y: torch.randn_like(x), False),
        (lambda x, y: 2 * x, False),
    ],
)
def test_calls_are_paired_only_if_one_feeds_the_next(link, paired):
    fno, x = operator(), torch.randn(2, 1, 16, requires_grad=True)
    graft = mg.attach(fno, "observability")
    fno(link(x, fno(x)))
    assert [latents.before is not None for latents in graft.passes.waiting()] == [False, paired]


@pytest.mark.parametrize("make", [operator, Residual])
def test_the_transition_gives_the_next_latent_of_a_rollout(make):
    model = make()
    graft = mg.attach(model, "observability")
    model(model(torch.randn(2, 1, 16)))
    first, second = graft.passes.waiting()
    torch.testing.assert_close(first.transition(first.states[:, 0]), second.states[:, 0])
    assert len(graft.passes.waiting()) == 2


def test_one_step_training_gives_modes():
    fno = operator()
    graft = mg.attach(fno, "observability")
    fno(x=torch.randn(4, 1, 32))
    graft.penalty()
    assert len(graft.modes()) > 0
    assert 0 < graft.metrics()["expansion"] < math.inf


def test_the_penalty_does_not_depend_on_resolution():
    fno, phase, penalties = operator(), torch.rand(8, 1, 1), []
    for points in 64, 256:
        graft = mg.attach(fno, "observability")
        fno(5 * torch.sin(math.tau * (torch.arange(points) / points + phase)))
        penalties.append(graft.penalty().item())
        graft.remove()
    assert penalties[0] == pytest.approx(penalties[1], rel=0.01)


def test_the_grid_is_the_operators_own():
    fno = operator(n_modes=(4, 4))
    grid = mg.wrap(fno, (6 * T).cos()[:, None, None, None] * torch.randn(1, 4, 6), T).basis.grid
    embedded = fno.positional_embedding(torch.zeros(1, 1, 4, 6))[0, 1:]
    torch.testing.assert_close(grid.coords.float(), embedded.flatten(1).T)
    assert grid.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("kind", [FNO, TFNO])
def test_calling_a_wrapped_operator_repeatedly_is_its_forecast(kind, linear):
    wrapped = mg.wrap(operator(kind), list(linear.double().numpy()), T)
    stepped = wrapped(x=wrapped(linear[:, 0]), y=None)
    assert stepped.dtype == torch.float32
    forecast = wrapped.forecast(T[:3], list(linear[:, :1]))[:, 2]
    torch.testing.assert_close(stepped, forecast.float(), atol=1e-4, rtol=0)
    assert error(wrapped, linear) < 0.01


def test_wrapping_leaves_the_host_and_the_random_stream_alone(linear):
    fno, x = operator(), linear[:, 0]
    output, stream = fno(x), torch.get_rng_state()
    wrapped = mg.wrap(fno, list(linear), T)
    assert torch.equal(fno(x), output)
    assert torch.equal(torch.get_rng_state(), stream)
    assert fno.training
    wrapped(x)
    twin = copy.deepcopy(wrapped)
    twin.load_state_dict(wrapped.state_dict())
    assert torch.equal(twin(x), wrapped(x))
    assert twin.link.adapter.host is twin.host


@pytest.mark.parametrize(("role", "gain"), [("forcing", 2), ("encoder", 1.05)])
def test_fit_improves_on_the_modes_alone(nonlinear, role, gain, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train, test = list(nonlinear[:30]), nonlinear[30:]
    before = error(mg.wrap(operator(), train, T, role=role), test)
    assert error(mg.fit(train, T, operator(), role=role, steps=400), test) < before / gain
    assert "400/400" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_host_that_already_forecasts_keeps_its_accuracy(nonlinear):
    host = Residual()
    optimizer = torch.optim.Adam(host.parameters(), 1e-2)
    now, later = nonlinear[:, :-1].flatten(0, 1), nonlinear[:, 1:].flatten(0, 1)
    for _ in range(250):
        optimizer.zero_grad()
        (host(now) - later).square().mean().backward()
        optimizer.step()
    own = (host(now) - later).norm()
    assert (mg.wrap(host, list(nonlinear), T)(now) - later).norm() < 1.05 * own


def test_a_wild_host_cannot_make_the_rollout_grow(nonlinear):
    fno = operator()
    wrapped = mg.wrap(fno, list(nonlinear), T)
    fno.projection.fcs[-1].weight.data *= 1e4
    start = 20 * nonlinear[0, -1:]
    forecast = wrapped.forecast(0.013 * torch.arange(500), start)
    assert forecast.flatten(1).norm(dim=1).max() < 1.2 * start.norm()


def test_both_methods_train_one_operator(nonlinear):
    fno = operator()
    wrapped = mg.wrap(fno, list(nonlinear), T)
    graft = mg.attach(fno, "observability", total_steps=120)
    before, optimizer = error(wrapped, nonlinear), torch.optim.Adam(wrapped.parameters(), 1e-2)
    for step in range(120):
        window = nonlinear[:, step % 10 :]
        loss = (wrapped(wrapped(window[:, 0])) - window[:, 2]).square().mean()
        optimizer.zero_grad()
        (100 * loss + wrapped.penalty() + graft.penalty()).backward()
        optimizer.step()
    assert error(wrapped, nonlinear) < before / 1.5
    assert graft.metrics()["pairs"] > 0


@pytest.mark.parametrize(
    ("shape", "cause"), [((12, 64), "add an axis"), ((12, 2, 64), r"frames of shape \(2, 64\)")]
)
def test_frames_that_the_host_cannot_take_are_refused(shape, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.wrap(operator(), torch.randn(shape), T)


def descend(model, values, steps, penalty=lambda: 0):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    now, later = values[:, :-1].flatten(0, 1), values[:, 1:].flatten(0, 1)
    for rows in torch.randint(len(now), (steps, 64)):
        optimizer.zero_grad()
        ((model(now[rows]) - later[rows]).square().mean() + penalty()).backward()
        optimizer.step()


@pytest.mark.parametrize("trained", [False, True])
def test_the_modes_can_sit_in_the_operators_latent(trained, nonlinear, tmp_path):
    fno, train, test = operator(), nonlinear[:30], nonlinear[30:]
    descend(fno, train, 150 * trained)
    options = {"site": "projection", "trainer": {"enable_progress_bar": False}}
    model = mg.fit(list(train), T, fno, steps=150, **options)
    assert error(model, test) < 0.5 * (test[:, :1] - test).norm() / test.norm()
    model.save(tmp_path / "model.safetensors")
    loaded = mg.load(tmp_path / "model.safetensors", host=operator())
    assert torch.equal(loaded(test[:, 0]), model(test[:, 0]))


def test_a_wrapped_operator_answers_at_another_resolution():
    def waves(points, phase):
        x = torch.arange(points) / points
        return (torch.sin(math.tau * (x - 2 * T[:, None] + phase)) * (-T[:, None]).exp())[
            :, :, None
        ]

    wrapped = mg.wrap(operator(), list(waves(16, torch.rand(8, 1, 1))), T)
    for points in 12, 40:
        new = waves(points, torch.rand(3, 1, 1))
        torch.testing.assert_close(wrapped(new[:, 0]), new[:, 1], atol=0.02, rtol=0)


def cooling(x, sizes):
    """The heat equation between walls at 0 and 1, as (trajectory, time, channel, space)."""
    k = math.pi * torch.arange(1, 4)[:, None, None]
    return torch.tensordot(sizes, torch.sin(k * x) * (-0.1 * k**2 * T[:, None]).exp(), 1)[
        :, :, None
    ]


@pytest.mark.parametrize(("low", "high"), [(0, 0), (0.5, 0.5), (0, 1), (1, 1)])
def test_another_resolution_keeps_the_walls_where_they_are(low, high, tmp_path):
    def grid(points):
        return (torch.arange(points) + low) / (points - 1 + low + high)

    mg.wrap(operator(), list(cooling(grid(24), torch.randn(8, 3))), T).save(tmp_path / "model")
    wrapped, new = mg.load(tmp_path / "model", operator()), cooling(grid(50), torch.randn(3, 3))
    # The finer grid's end points are extrapolated. Misplaced walls give errors of 0.1 throughout.
    errors = (wrapped(new[:, 0]) - new[:, 1]).abs()
    assert errors[..., 1:-1].max() < 1e-3
    assert errors.max() < 1e-2
    if high < 1:
        with pytest.raises(mg.InputError, match="beyond a wall"):
            wrapped.forecast(T, new[0, :1], coords=grid(50))


def test_nested_grids_share_their_ends():
    def ramps(points, sizes):
        x = torch.linspace(0, 1, points)
        return (sizes * (-T[:, None]).exp() * (2 * x).exp())[:, :, None]

    wrapped, new = (
        mg.wrap(operator(), list(ramps(17, torch.rand(8, 1, 1))), T),
        ramps(65, torch.ones(1, 1, 1)),
    )
    torch.testing.assert_close(wrapped(new[:, 0]), new[:, 1], atol=2e-3, rtol=0)
    fine = wrapped.forecast(T, new[0, :1])[..., ::4]
    torch.testing.assert_close(fine, wrapped.forecast(T, new[0, :1, :, ::4]))


def test_neuralops_trainer_resumes_a_wrapped_operator(nonlinear, tmp_path):
    loader = DataLoader([{"x": one[0], "y": one[1]} for one in nonlinear], 10)

    def train(epochs, first=0, **options):
        torch.manual_seed(0)
        model = mg.wrap(operator(), list(nonlinear), T)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        trainer = Trainer(model=model, n_epochs=epochs)
        # The Trainer would repeat the epoch that it saved.
        trainer.start_epoch = first
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
        trainer.train(loader, {"test": loader}, optimizer, scheduler, None, LpLoss(1), **options)
        return model(nonlinear[:, 0])

    stopped = train(2, save_every=1, save_dir=tmp_path)
    resumed = train(4, first=2, resume_from_dir=tmp_path)
    assert torch.equal(resumed, train(4))
    assert not torch.equal(resumed, stopped)


@pytest.mark.parametrize(
    ("time", "sizes"),
    [("channels", {"n_modes": (8,), "in_channels": 3}), ("axis", {"n_modes": (4, 8)})],
)
def test_the_operator_learns_whatever_its_time_is(time, sizes, nonlinear):
    host = FNO(**{"in_channels": 1} | sizes, out_channels=1, hidden_channels=8, n_layers=2)
    train, test = list(nonlinear[:30]), nonlinear[30:]
    before = error(mg.wrap(host, train, T, time=time), test)
    assert error(mg.fit(train, T, host, steps=250, role="forcing", time=time), test) < before / 2

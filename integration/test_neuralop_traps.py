"""neuraloperator's other layouts, ways of telling time, and normalisers."""

import math

import pytest
import torch
from modegraft_plugins.neuralop.points import transfer
from neuralop import models
from neuralop.data.transforms.data_processors import DefaultDataProcessor, MGPatchingDataProcessor
from neuralop.data.transforms.normalizers import UnitGaussianNormalizer
from torch import nn

import modegraft as mg
from modegraft.registry import registry
from modegraft.testing import check_adapter, check_wrapping

T = 0.05 * torch.arange(14)
X = torch.arange(8) / 8
CLOUD = torch.rand(14, 2, generator=torch.Generator().manual_seed(0))
MESH = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, 4)] * 2, indexing="ij"), -1)
BOX = CLOUD.amin(0) + (CLOUD.amax(0) - CLOUD.amin(0)) * MESH
GNO = {"gno_use_open3d": False, "gno_use_torch_scatter": False, "gno_coord_dim": 2}
GNO |= {"fno_n_modes": (4, 4), "fno_hidden_channels": 4, "fno_n_layers": 1, "gno_embed_channels": 2}


def fno(modes=(4,), inputs=1, outputs=1, kind=models.FNO, **options):
    sizes = {"in_channels": inputs, "out_channels": outputs, "hidden_channels": 4, "n_layers": 1}
    return kind(n_modes=modes, **sizes, **options)


def gino():
    sizes = {"in_gno_channel_mlp_hidden_layers": [4], "out_gno_channel_mlp_hidden_layers": [4]}
    return models.GINO(
        1, 1, fno_in_channels=1, in_gno_radius=0.4, out_gno_radius=0.4, **GNO, **sizes
    )


def fnogno(batched=True):
    return models.FNOGNO(
        1, 1, gno_radius=0.4, gno_batched=batched, gno_channel_mlp_hidden_layers=[4], **GNO
    )


def codano(**options):
    lists = {
        "n_heads": [1],
        "per_layer_scaling_factors": [[1, 1]],
        "attention_scaling_factors": [1],
    }
    return models.CODANO(1, 4, 2, 4, n_layers=1, n_modes=[[4, 4]], **lists, **options)


def processor():
    statistics = (0.3, 2.0), (-0.2, 0.5)
    return DefaultDataProcessor(*(UnitGaussianNormalizer(*torch.tensor(x)) for x in statistics))


def amplitudes(count=6):
    """Complex ``(trajectory, time)``, of one damped mode."""
    return torch.randn(count, 1, dtype=torch.cfloat) * torch.exp((-0.5 + 6j) * T)


def waves(count=6):
    """``(trajectory, time, 1, 8)``."""
    return (amplitudes(count)[..., None, None] * torch.exp(1j * math.tau * X)).real


def planes(amplitude, points):
    """``(trajectory, time, points, 1)``, linear in space so that it can be interpolated exactly."""
    return (amplitude[..., None] * (0.3 + points[:, 0] + 1j * points[:, 1])).real[..., None]


def close(found, truth, tolerance=2e-3):
    torch.testing.assert_close(found, truth, atol=tolerance, rtol=0)


class Around(nn.Module):
    def __init__(self, host, forward):
        super().__init__()
        self.host, self.step = host, forward

    def forward(self, x):
        return self.step(self.host, x)


def renormalised(model, x):
    data = processor()
    return data.in_normalizer.transform(data.out_normalizer.inverse_transform(model(x)))


def on_cloud(model, x):
    return model(input_geom=CLOUD[None], latent_queries=MESH[None], output_queries=CLOUD[None], x=x)


def on_mesh(model, x):
    return model(MESH, MESH.flatten(0, 1), x).reshape(x.shape)


def once(model, x):
    return model(x)


ROLLOUTS = {
    "padding": (lambda: fno(domain_padding=0.25), torch.randn(2, 1, 8), once, {}),
    "complex": (lambda: fno(complex_data=True), torch.randn(2, 1, 8) + 1j, once, {}),
    "CODANO": (codano, torch.randn(2, 3, 4, 4), once, {}),
    "UQNO": (lambda: models.UQNO(fno(), fno()), torch.randn(2, 1, 8), lambda m, x: m(x)[0], {}),
    "GINO": (gino, torch.randn(2, 14, 1), on_cloud, {}),
    "FNOGNO": (fnogno, torch.randn(2, 4, 4, 1), on_mesh, {}),
    "FNOGNO without a batch": (lambda: fnogno(False), torch.randn(4, 4, 1), on_mesh, {}),
    "GINO in a residual": (
        lambda: Around(gino(), lambda m, x: x + on_cloud(m, x)),
        torch.randn(2, 14, 1),
        once,
        {},
    ),
    "normalisers": (fno, torch.randn(2, 1, 8), renormalised, {"processor": processor()}),
    "channels": (
        lambda: fno(inputs=3),
        torch.randn(2, 3, 8),
        lambda m, x: torch.cat([x[:, 1:], m(x)], 1),
        {"time": "channels"},
    ),
}


@pytest.mark.parametrize("name", ROLLOUTS)
def test_the_transition_gives_the_next_latent_and_calls_are_paired(name):
    make, x, step, options = ROLLOUTS[name]
    model = make()
    graft = mg.attach(model, **options)
    later = step(model, x)
    step(model, later)
    step(model, torch.randn_like(x))
    first, second, other = graft.passes.waiting()
    assert torch.equal(second.before, first.states[:, 0])
    assert other.before is None
    torch.testing.assert_close(first.transition(first.states[:, 0]), second.states[:, 0])


@pytest.mark.parametrize("name", ["normalisers", "channels"])
def test_a_detached_rollout_is_paired_through_what_lies_between_calls(name):
    make, x, step, options = ROLLOUTS[name]
    model = make()
    graft = mg.attach(model, **options)
    step(model, step(model, x).detach())
    assert graft.passes.waiting()[1].before is not None


def test_a_module_that_takes_several_steps_has_the_transition_of_one():
    def three(host, u):
        for _ in range(3):
            u = u + host(u)
        return u

    model = Around(fno(), three)
    graft = mg.attach(model)
    model(model(torch.randn(2, 1, 8)))
    third, fourth = list(graft.passes.waiting())[2:4]
    torch.testing.assert_close(third.transition(third.states[:, 0]), fourth.states[:, 0])


def test_time_as_an_axis_gives_the_frequency_along_it():
    model = fno((4, 4), inputs=2, positional_embedding=None)
    graft = mg.attach(model, time="axis")
    angle = math.tau * (torch.arange(16)[:, None] / 16 + X + torch.rand(8, 1, 1))
    model(0.05 * torch.stack([angle.cos(), angle.sin()], 1))
    graft.penalty()
    assert (graft.modes().frequency - 1 / 16).abs().min() < 1e-3


def test_the_latent_of_a_codano_does_not_depend_on_the_number_of_variables():
    model = codano()
    graft = mg.attach(model)
    for variables in 2, 5:
        model(torch.randn(2, variables, 4, 4))
        assert graft.penalty() != 0


def test_a_gino_may_answer_at_several_sets_of_points():
    model, x = gino(), torch.randn(4, 14, 1)
    asked = {"near": CLOUD[None, :5], "far": CLOUD[None, 5:]}
    check_adapter(model, lambda: model(CLOUD[None], MESH[None], asked, x)["near"])
    graft = mg.attach(model)
    model(CLOUD[None], MESH[None], asked, x)
    on_cloud(model, x)
    split, whole = graft.passes.waiting()
    torch.testing.assert_close(split.states, whole.states)
    assert split.transition is None


def test_autocast_reaches_neither_the_penalty_nor_the_transition():
    model = fno()
    graft = mg.attach(model)
    with torch.autocast("cpu"):
        assert model(torch.randn(4, 1, 8)).dtype == torch.bfloat16
    assert graft.penalty().dtype == torch.float32
    assert graft.metrics()["expansion"] > 0


def test_the_sphere_is_sampled_and_weighted_by_area():
    model = fno((4, 8), kind=models.SFNO)
    graft = mg.attach(model)
    model(torch.randn(1, 1, 33, 16))
    (latents,) = graft.passes.waiting()
    height = torch.linspace(0, math.pi, 33).cos()[:, None].expand(1, 1, 1, 33, 16)
    # Even rows would give 1/2.
    assert latents.vectors(height).square().mean() == pytest.approx(1 / 3, abs=0.02)

    values = amplitudes().real[..., None, None, None] * torch.randn(1, 7, 12)
    grid = mg.wrap(model, list(values), T).basis.grid
    assert grid.weights.sum() == pytest.approx(4 * math.pi)
    assert grid.weights @ grid.coords[:, 0].cos() ** 4 == pytest.approx(4 * math.pi / 5)


@pytest.mark.parametrize(("reads", "gives"), [(3, 1), (1, 4), (2, 2)])
def test_wrapped_channels_continue_the_newest_frame(reads, gives):
    wrapped = mg.wrap(fno(inputs=reads, outputs=gives), list(waves()), T, time="channels")
    new = waves()[:, :, 0]
    close(wrapped(new[:, :reads]), new[:, reads : reads + gives])


def test_stacked_windows_carry_what_one_frame_lacks():
    def windows():
        standing = amplitudes().real[..., None] * torch.sin(math.tau * X)
        return standing.unfold(1, 2, 1).transpose(2, 3)

    wrapped = mg.wrap(fno(inputs=2), list(windows()), T[:-1], time="channels")
    new = windows()
    close(wrapped(new[:, 0]), new[:, 1, 1:])


def test_a_wrapped_time_axis_answers_each_way_of_asking():
    wrapped, new = mg.wrap(fno((4, 4)), list(waves()), T, time="axis"), waves().transpose(1, 2)
    close(wrapped(new[:, :, :1].expand(-1, -1, 6, -1)), new[:, :, :6])
    close(wrapped(new[:, :, :4]), new[:, :, 4:8])
    wrapped = mg.wrap(fno((4, 4), inputs=3), list(waves()), T, time="axis")
    close(wrapped(new[:, 0, :3, None].expand(-1, -1, 5, -1)), new[:, :, 3:8])


def test_a_wrapped_operator_is_called_in_normalised_units_and_forecasts_in_the_datas():
    data, new = processor(), waves()
    wrapped = mg.wrap(fno(), list(waves()), T, processor=data)
    output = wrapped(data.in_normalizer.transform(new[:, 0]))
    close(data.out_normalizer.inverse_transform(output), new[:, 1])
    close(wrapped.forecast(T, list(new[:, :1])), new)


def test_a_host_trained_on_normalised_data_is_recognised_as_a_forecaster():
    host, data = Around(fno(), lambda m, x: 4 * x + 1 + 0.1 * m(x).tanh()), processor()

    def step(u):
        return data.out_normalizer.inverse_transform(host(data.in_normalizer.transform(u)))

    with torch.no_grad():
        host.host.lifting.fcs[0].weight *= 10
        host.host.projection.fcs[-1].weight *= 20
        frames = [torch.randn(12, 1, 8)]
        while len(frames) < len(T):
            frames.append(step(frames[-1]))
    values = torch.stack(frames, 1)
    x = data.in_normalizer.transform(values[:, 2])
    close(mg.wrap(host, list(values), T, processor=data)(x), host(x), 1e-3)


@pytest.mark.parametrize(
    ("make", "frame", "options", "own"),
    [
        (lambda: fno(inputs=3), (1, 8), {"time": "channels"}, lambda m, x: m(x.repeat(1, 3, 1))),
        (lambda: fno(outputs=3), (1, 8), {"time": "channels"}, lambda m, x: m(x)[:, :1]),
        (lambda: fno(inputs=3), (3, 8), {"time": "channels"}, ROLLOUTS["channels"][2]),
        (
            lambda: fno((4, 4)),
            (1, 8),
            {"time": "axis"},
            lambda m, x: m(torch.stack([x] * 4, 2))[:, :, 1],
        ),
        (
            lambda: fno(complex_data=True),
            (1, 8, 2),
            {},
            lambda m, x: torch.view_as_real(m(torch.view_as_complex(x))),
        ),
        (fnogno, (4, 4, 1), {"coords": MESH.flatten(0, 1).double()}, on_mesh),
        (gino, (14, 1), {"coords": CLOUD.double()}, lambda m, x: m(CLOUD, BOX, CLOUD, x)),
    ],
)
def test_the_hosts_own_forecast_is_read_from_the_right_place(make, frame, options, own):
    model, x = make(), torch.randn(2, *frame)
    adapter = registry().adapter(mg.AdapterOptions(model, frame=frame, **options))
    close(adapter.predict(x, 1.0), own(model, x), 1e-5)


def test_complex_frames_keep_their_phase():
    def turning():
        return amplitudes()[..., None, None] * torch.exp(1j * math.tau * X)

    wrapped, new = mg.wrap(fno(complex_data=True), list(turning()), T), turning()
    close(wrapped(new[:, 0]), new[:, 1])
    close(wrapped.forecast(T, list(new[:, :1])), new)


def test_a_wrapped_gino_answers_on_the_points_of_each_call():
    wrapped = mg.wrap(gino(), list(planes(amplitudes(), CLOUD)), T, coords=CLOUD)
    new, others = amplitudes(), MESH.flatten(0, 1)
    asked = {"same": CLOUD[None], "others": others[None]}
    answer = wrapped(others[None], MESH[None], asked, planes(new, others)[:, 0])
    for name, points in asked.items():
        close(answer[name], planes(new, points[0])[:, 1], 0.03)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("on_grid", [True, False])
def test_a_wrapped_fnogno_goes_from_its_grid_to_a_cloud(on_grid, batched):
    grid = MESH.flatten(0, 1)
    coords, new = grid if on_grid else CLOUD, amplitudes()
    values = planes(amplitudes(), coords).unflatten(2, (4, 4) if on_grid else (14,))
    wrapped = mg.wrap(fnogno(batched), list(values), T, coords=coords)
    given, truth = planes(new, grid)[:, 0].unflatten(1, (4, 4)), planes(new, CLOUD)[:, 1]
    rows = slice(None) if batched else 0
    close(wrapped(MESH, CLOUD, given[rows]), truth[rows], 0.01)


def test_a_users_module_supplies_what_the_data_lacks():
    ids, still = {"input_variable_ids": ["u", "v"]}, torch.randn(1, 1, 4, 4)
    host = codano(
        static_channel_dim=1,
        use_positional_encoding=True,
        positional_encoding_modes=[2, 2],
        variable_ids=["u", "v"],
    )
    values = list(amplitudes().real[..., None, None, None] * torch.randn(2, 4, 4))
    with pytest.raises(mg.InputError, match="static_channel"):
        mg.wrap(host, values, T)
    model = Around(host, lambda m, x: m(x, still.expand(len(x), -1, -1, -1), **ids))
    check_wrapping(model, lambda m: m(values[0][:3]), values, T)
    values = list(planes(amplitudes(), CLOUD))
    check_wrapping(Around(gino(), on_cloud), lambda m: m(values[0][:3]), values, T, coords=CLOUD)


def test_transfer_is_exact_on_its_own_points_and_of_second_order_between_them():
    errors, target = [], 0.2 + 0.6 * torch.rand(50, 2)
    for count in 200, 3200:
        source = torch.rand(count, 2)
        values = (3 * source).sum(1).sin()[None, :, None]
        close(transfer(values, source, source[:9]), values[:, :9], 1e-5)
        errors.append(
            (transfer(values, source, target)[0, :, 0] - (3 * target).sum(1).sin()).norm()
        )
    assert errors[1] < errors[0] / 8


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (fno, {"time": "steps"}, "time is 'steps'.*channels"),
        (fno, {"processor": nn.Identity()}, "in_normalizer"),
        (fno, {"processor": MGPatchingDataProcessor(fno((4, 4)), 1, 0, True)}, "Leave processor"),
        (gino, {"time": "axis"}, "means nothing for a GINO"),
        (lambda: nn.GRU(8, 2), {"time": "channels"}, "means nothing for a GRU"),
        (lambda: nn.GRU(8, 2), {"processor": processor()}, "means nothing for a GRU"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(make, options, cause):
    values, more = (
        (planes(amplitudes(), CLOUD), {"coords": CLOUD}) if make is gino else (waves(), {})
    )
    with pytest.raises(mg.InputError, match=cause):
        mg.attach(make(), **options)
    with pytest.raises(mg.InputError, match=cause):
        mg.wrap(make(), list(values), T, **options, **more)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (gino, {}, r"coords of shape \(1, 2\); got None"),
        (lambda: fno((4, 4)), {}, "time='axis'"),
        (lambda: fno(complex_data=True), {}, "takes complex"),
        (lambda: fno((4, 4), outputs=2), {"time": "axis"}, "not whole frames"),
    ],
)
def test_frames_that_do_not_fit_the_operator_are_refused(make, options, cause):
    with pytest.raises(mg.InputError, match=cause):
        mg.wrap(make(), list(waves()), T, **options)

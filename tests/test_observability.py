"""The regularizer as a whole, on plain torch models."""

import io
import math

import pytest
import torch
from torch import nn

import modegraft as mg
from modegraft.experiments.comparison import by_steps, mlp, random_windows, train
from modegraft.experiments.systems import two_tone, two_tone_states

FORMS = [
    {},
    {"modes": 2},
    {"modes": 2, "dictionary": "rbf", "geometry": 1},
    {"form": "reference"},
    {"form": "reference", "dictionary": "fourier", "samples": 16},
    {"form": "reference", "differentiable": True},
]
AWKWARD = {
    "constant": lambda: torch.ones(16, 5, 3),
    "zero": lambda: torch.zeros(16, 5, 3),
    "one state": lambda: torch.randn(1, 1, 3),
    "one pair": lambda: torch.randn(1, 2, 3),
    "one trajectory": lambda: torch.randn(1, 6, 3),
    "one dimension": lambda: torch.randn(8, 6, 1),
    "repeated eigenvalues": lambda: torch.randn(16, 1, 3) * 0.5 ** torch.arange(5.0)[:, None],
    "repeated variances": lambda: torch.cat([torch.eye(3), -torch.eye(3)]).expand(2, 6, 3).clone(),
    "more dimensions than samples": lambda: torch.randn(2, 3, 300),
    "some NaN": lambda: torch.randn(16, 5, 3).index_fill(0, torch.tensor(2), math.nan),
    "all NaN": lambda: torch.full((4, 5, 3), math.nan),
    "complex": lambda: torch.randn(8, 5, 2, dtype=torch.cfloat),
}


def tones(count=64, length=6):
    return two_tone_states(count, length, torch.Generator().manual_seed(0))


def watched(states, **options):
    """A graft that has seen ``states`` once."""
    layer = nn.Identity()
    graft = mg.attach(layer, site="", **options)
    layer(states.clone().requires_grad_())
    graft.penalty()
    return graft


@pytest.mark.parametrize("options", FORMS)
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_latents_give_finite_figures(case, options):
    regularizer = mg.ObservabilityRegularizer(**options)
    keys = list(watched(tones()).metrics())
    for _ in range(2):
        states = AWKWARD[case]().requires_grad_()
        penalty = regularizer(states, inputs=states.detach().real)
        penalty.backward()
        assert penalty.ndim == 0
        assert penalty.isfinite()
        assert states.grad.isfinite().all()
        assert list(regularizer.metrics()) == keys
        assert all(type(x) is float and math.isfinite(x) for x in regularizer.metrics().values())


@pytest.mark.parametrize("options", FORMS)
def test_bfloat16_autocast_and_the_random_stream(options):
    encoder, step, frames = mlp(4, 3), nn.Linear(3, 3), tones()
    stream = torch.get_rng_state()
    graft = mg.attach(encoder, site="", transition=lambda z: step(z) + torch.rand(()), **options)
    with torch.autocast("cpu", torch.bfloat16):
        encoder(frames)
        penalty = graft.penalty()
    penalty.backward()
    assert penalty.dtype == torch.float32
    assert 0 < encoder[0].weight.grad.norm() < math.inf
    assert torch.equal(torch.get_rng_state(), stream)
    assert step.weight.grad is None


@pytest.mark.parametrize("options", FORMS)
def test_every_form_matches_a_finite_difference(options):
    frames = tones(16).double()
    states = (0.2 * frames @ torch.randn(4, 2).double()).tanh().requires_grad_()
    regularizer = mg.ObservabilityRegularizer(**options)
    (gradient,) = torch.autograd.grad(regularizer(states, inputs=frames), states)
    move = 1e-6 * (gradient / gradient.norm() + 0.1 * torch.randn_like(states))
    up, down = (regularizer.loss([mg.Latents(states + x, inputs=frames)]) for x in (move, -move))
    assert (up - down).item() == pytest.approx(2 * (gradient * move).sum().item(), 1e-3, abs=0)
    assert up != down


def test_gradients_pass_through_edmd_only_on_request():
    def reached(**options):
        states = torch.randn(8, 5, 2).double().requires_grad_()
        options |= {"form": "reference", "geometry": 0, "samples": 4}
        mg.ObservabilityRegularizer(**options)(states).backward()
        return int(states.grad.any(2).sum())

    assert (reached(), reached(differentiable=True)) == (4, 40)


@pytest.mark.parametrize("options", FORMS)
def test_resuming_gives_the_same_penalties(options):
    frames = tones(300)
    batches = [(frames @ torch.randn(4, 3) / 9, None, frames) for _ in range(14)]
    whole, resumed = (mg.ObservabilityRegularizer(total_steps=60, **options) for _ in range(2))
    for batch in batches[:3]:
        whole(*batch)
    file = io.BytesIO()
    torch.save(whole.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert [whole(*batch) for batch in batches[3:]] == [resumed(*batch) for batch in batches[3:]]
    assert whole.history() == resumed.history()


def test_monitoring_measures_and_changes_nothing():
    encoder = nn.Linear(4, 4)
    graft = mg.attach(encoder, site="", monitor=True, transition=lambda z: 1.5 * z)
    encoder(tones())
    graft.penalty().backward()
    assert not encoder.weight.grad.any()
    assert graft.metrics()["expansion"] == pytest.approx(1.5)
    assert graft.modes().frequency.tolist() == pytest.approx(
        [0.37 / math.tau, 0.9 / math.tau], 1e-3
    )


def test_noise_in_the_latent_cannot_stand_in_for_a_faint_mode():
    states, noise = tones(200), torch.randn(200, 6, 4)
    frames = torch.cat([states * torch.tensor([1, 1, 0.01, 0.01]), 5 * noise], dim=2)
    distracted = torch.cat([states[..., :2], noise[..., :2]], dim=2)

    def settled(latent, **options):
        regularizer = mg.ObservabilityRegularizer(total_steps=1, **options)
        return [regularizer(latent, inputs=frames) for _ in range(2)][-1]

    assert settled(distracted, data_modes=False) == 0
    assert 100 * settled(states) < settled(distracted)


def test_white_input_has_no_modes_to_observe():
    regularizer = mg.ObservabilityRegularizer()
    regularizer(torch.randn(4, 8, 3), inputs=torch.randn(4, 8, 20))
    assert regularizer.metrics()["data_modes"] == 0


def test_a_wide_latent_is_not_forced_to_full_rank():
    regularizer = mg.ObservabilityRegularizer(total_steps=1)
    states = torch.randn(64, 5, 16) @ torch.randn(16, 100)
    assert [regularizer(states) for _ in range(2)][-1] == 0


def test_directions_beyond_the_modes_of_the_input_have_a_softer_floor():
    states = torch.cat([tones(), torch.zeros(64, 6, 12)], dim=2)

    def settled(**options):
        regularizer = mg.ObservabilityRegularizer(total_steps=1, **options)
        return [regularizer(states, inputs=tones()) for _ in range(2)][-1].item()

    assert settled() == pytest.approx(settled(data_modes=False) / 10, 1e-3)
    assert settled() > 0


def test_the_history_ends_with_a_fresh_survey():
    regularizer, states = mg.ObservabilityRegularizer(), tones(200)
    regularizer(torch.randn_like(states))
    for _ in range(40):
        regularizer(states)
    assert [record["step"] for record in regularizer.history()] == [1, 17, 33, 41]
    assert regularizer.history()[-1]["residual"] < 1e-3 < 0.9 < regularizer.metrics()["residual"]


def test_the_floor_wakes_when_a_latent_collapses_late():
    regularizer, states = mg.ObservabilityRegularizer(total_steps=3), tones()
    assert [regularizer(states) > 0 for _ in range(40)] == [True] + [False] * 39
    assert [regularizer(0.01 * states) > 0 for _ in range(20)] == [False] * 8 + [True] * 12
    assert [regularizer(states) for _ in range(60)][-1] == 0
    assert any(regularizer(states[..., [0, 1, 0, 1]]) > 0 for _ in range(16))


def test_a_harmonic_or_a_faint_drift_does_not_outrank_a_mode():
    states = tones(200)
    harmonic = torch.view_as_real(torch.view_as_complex(states[..., :2].contiguous()) ** 2)
    drift = torch.randn(200, 1, 2).expand(200, 6, 2)
    frames = torch.cat([states[..., :2], 0.1 * states[..., 2:], 0.1 * harmonic, drift / 99], dim=2)
    regularizer = mg.ObservabilityRegularizer()
    regularizer(states, inputs=frames)
    assert regularizer.data.moduli.tolist() == pytest.approx([0.995] * 2 + [0.98] * 2 + [1] * 2)


def test_a_very_wide_latent_keeps_its_spectrum():
    found = watched(tones(3) @ torch.randn(4, 5000)).modes()
    assert found.frequency[found.energy > 1e-6].tolist() == pytest.approx([0.0589, 0.1432], 1e-2)


def test_it_stops_a_model_with_no_decoder_from_collapsing():
    frames = two_tone(64, 20, torch.Generator().manual_seed(0))

    def trained(**options):
        torch.manual_seed(0)
        model = nn.ModuleList([mlp(12, 4), nn.Linear(4, 4)])
        graft = mg.attach(model, site="0", total_steps=300, **options)

        def loss(_):
            states = model[0](random_windows(frames, 64, 3))
            return (model[1](states[:, :-1]) - states[:, 1:]).square().mean() + graft.penalty()

        train("", model, loss, by_steps(300))
        return graft

    plain, grafted = trained(monitor=True), trained()
    assert plain.metrics()["observed"] < 0.1 < 0.85 < grafted.metrics()["observed"]
    assert grafted.modes().frequency.tolist() == pytest.approx([0.0589, 0.1432], rel=0.03)


def test_the_table_doubts_a_mode_made_of_noise():
    table = watched(torch.cat([tones()[..., :2], torch.randn(64, 6, 1)], dim=2)).modes()
    (frequency,) = table.frequency[table.trusted]
    assert frequency == pytest.approx(0.9 / math.tau)
    assert "unpredictable" in table.note[~table.trusted].item()
    assert table.decay_rate_error[~table.trusted].item() > 0.1


@pytest.mark.parametrize(
    ("latent", "said", "unsaid"),
    [
        (tones, "No fault", "collapsed"),
        (lambda: torch.ones(8, 5, 3), "has collapsed", "No fault"),
        (lambda: tones()[:, :1], "no successive states", "No fault"),
        (lambda: tones()[..., [0, 1, 0, 1]], "collapsed onto 2 of 4", "No fault"),
        (
            lambda: tones(128)[..., :2].reshape(2, 64, 6, 2).permute(1, 2, 0, 3),
            "duplicated",
            "collapsed",
        ),
    ],
)
def test_the_report_says_what_is_wrong(latent, said, unsaid, tmp_path):
    page = watched(latent()).report(tmp_path / "run.html").read_text(encoding="utf-8")
    assert said in page
    assert unsaid not in page
    assert 'alt="Smallest singular value"' in page


def test_a_report_needs_a_step_and_a_file(tmp_path):
    with pytest.raises(mg.InputError, match="nothing to report"):
        mg.attach(nn.GRU(2, 2)).report(tmp_path / "run.html")
    with pytest.raises(mg.InputError, match="cannot be written"):
        watched(tones()).report(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"form": "literal"}, "'default' or 'reference'"),
        ({"dictionary": "cubic"}, "polynomial"),
        ({"dictionary": lambda z: z[0]}, r"\(rows, features\)"),
        ({"samples": 4}, "reference form"),
        ({"geometry": math.nan}, "geometry is nan"),
        ({"monitor": "yes"}, "True or False"),
        ({"transition": lambda z: z[:, :1]}, "same shape"),
    ],
)
def test_bad_options_are_explained(options, cause):
    with pytest.raises(mg.InputError, match=cause):
        watched(tones(), **options)

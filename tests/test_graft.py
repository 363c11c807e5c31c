import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from torch import nn

import modegraft as mg
from modegraft.testing import check_adapter


class Rotation(nn.Module):
    """Latents that turn by 0.5 rad and shrink by 5% at each step."""

    def __init__(self):
        super().__init__()
        cos, sin = math.cos(0.5), math.sin(0.5)
        self.cell = nn.Linear(2, 2, bias=False)
        self.cell.weight.data = 0.95 * torch.tensor([[cos, -sin], [sin, cos]])

    def forward(self, z):
        return torch.stack([z := self.cell(z) for _ in range(6)], dim=1)


def pipeline():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 3))


def test_a_plain_module_keeps_the_contract():
    model, x = pipeline(), torch.randn(16, 6, 3)
    check_adapter(model, lambda: model(x), site="0")


def test_a_site_is_read_even_if_the_root_is_never_called():
    model, x = pipeline(), torch.randn(16, 6, 3)
    check_adapter(model, lambda: model[0](x), site="0")


def test_the_contract_catches_an_output_that_changes():
    model, x = pipeline(), torch.randn(16, 6, 3)
    factors = iter([1, 2])
    with pytest.raises(AssertionError, match="changed the output"):
        check_adapter(model, lambda: next(factors) * model(x), site="0")


def test_a_later_layer_working_in_place_does_not_change_the_latent():
    model, x = pipeline(), torch.randn(16, 6, 3)
    graft = mg.attach(model, "observability", site="0")
    model(x)
    penalty = graft.penalty()
    graft.remove()
    assert penalty.item() == pytest.approx(mg.ObservabilityRegularizer()(model[0](x)).item())


@pytest.mark.parametrize("site", ["", "cell"])
def test_modes_are_those_of_the_latent_dynamics(site):
    model = Rotation()
    graft = mg.attach(model, "observability", site=site)
    for _ in range(2):
        model(torch.randn(32, 2))
    graft.penalty()
    mode = graft.modes().iloc[0]
    assert len(graft.modes()) == 1
    assert mode.frequency == pytest.approx(0.5 / math.tau, rel=1e-4)
    assert mode.decay_rate == pytest.approx(-math.log(0.95), rel=1e-4)


def test_a_given_transition_supplies_the_pairs():
    encoder = nn.Linear(3, 2)
    graft = mg.attach(encoder, "observability", site="", transition=Rotation().cell)
    encoder(torch.randn(64, 3))
    graft.penalty()
    assert graft.modes().frequency.item() == pytest.approx(0.5 / math.tau, rel=1e-4)


def test_validation_is_not_recorded():
    model, x = pipeline(), torch.randn(16, 6, 3)
    graft = mg.attach(model, "observability", site="0")
    with torch.no_grad():
        model(x)
    model.eval()(x)
    with pytest.warns(mg.ModegraftWarning, match="training mode"):
        assert graft.penalty() == 0


def test_passes_from_before_an_optimiser_step_are_forgotten():
    model, x = pipeline(), torch.randn(16, 6, 3)
    graft = mg.attach(model, "observability", site="0")
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
    model(x)
    graft.penalty().backward()
    assert model[0].weight.grad.abs().sum() > 0


def by_data(model):
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad


@pytest.mark.parametrize(
    "step", [by_data, lambda m: torch.optim.Adam(m.parameters(), fused=True).step(), lambda m: None]
)
def test_spent_passes_are_forgotten_however_the_weights_move(step):
    model, x = pipeline(), torch.randn(16, 6, 3)
    graft = mg.attach(model, "observability", site="2")
    for _ in range(3):
        model(x).sum().backward()
        step(model)
    model(x)
    assert len(graft.passes.waiting()) == 1
    graft.penalty().backward()


def test_the_penalty_can_follow_a_backward_pass_that_keeps_the_graph():
    model, x = pipeline(), torch.randn(16, 6, 3)
    graft = mg.attach(model, "observability", site="2")
    model(x).sum().backward(retain_graph=True)
    assert graft.penalty() > 0


def test_a_step_of_lbfgs_sees_one_objective():
    model, x, seen = pipeline(), torch.randn(16, 6, 3), []
    graft = mg.attach(model, "observability", site="0", total_steps=6)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean() + graft.penalty()).backward()
        seen.append(graft.metrics()["weight"])
        return loss

    optimizer.step(closure)
    optimizer.step(closure)
    closure()
    assert seen == [1, 1, 1, 0.5, 0.5, 0.5, 0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_the_host_is_not_attached(clone):
    model, x = pipeline(), torch.randn(16, 6, 3)
    graft = mg.attach(model, "observability", site="0")
    output = model(x)
    twin = clone(model)
    graft.penalty()
    assert torch.equal(twin(x), output)
    with pytest.warns(mg.ModegraftWarning):
        graft.penalty()
    check_adapter(twin, lambda: twin(x), site="0")


def test_an_attached_host_can_be_collected():
    model = pipeline()
    mg.attach(model, "observability", site="0")
    model(torch.randn(16, 6, 3)).sum().backward()
    alive = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert alive() is None


def test_a_removed_graft_keeps_its_figures_and_refuses_a_penalty():
    model = Rotation()
    graft = mg.attach(model, "observability", site="")
    model(torch.randn(32, 2))
    penalty = graft.penalty()
    graft.remove()
    assert graft.metrics()["penalty"] == pytest.approx(penalty.item())
    with pytest.raises(mg.InputError, match="removed"):
        graft.penalty()


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("observabilty", {}, "modal, observability"),
        ("modal", {}, "wrap"),
        ("observability", {"mode": 2}, "mode.*options are"),
        ("observability", {"modes": 0}, "modes is 0"),
        ("observability", {"modes": 10**9}, "modes is 1"),
        ("observability", {"total_steps": 1.5}, "total_steps"),
        ("observability", {"weight": -1}, "weight"),
        ("observability", {"site": "nowhere"}, "nowhere"),
        ("observability", {"transition": 3}, "transition"),
    ],
)
def test_bad_options_leave_nothing_attached(method, options, cause):
    gru = nn.GRU(2, 3)
    with pytest.raises(mg.InputError, match=cause):
        mg.attach(gru, method, **options)
    assert not gru._forward_hooks
    mg.attach(gru, "observability")

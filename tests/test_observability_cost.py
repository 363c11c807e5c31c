"""The regularizer's steps neither wait for the device nor leave anything behind."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import modegraft as mg
from modegraft.experiments.systems import two_tone

FRAMES = two_tone(32, 6, torch.Generator().manual_seed(0))
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        devices = {x.device for x in args if isinstance(x, torch.Tensor) and x.ndim}
        if torch.device("cpu") in devices:
            self.names.add("transfer")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("width", [3, 40, 300])
@pytest.mark.parametrize("kind", [{}, {"recurrent": True}, {"solved": True, "physical": True}])
def test_steps_between_reviews_never_read_a_value_or_touch_the_cpu(kind, width):
    """A tensor on the meta device has no values, so any branch on one raises."""
    regularizer, states = mg.ObservabilityRegularizer(), FRAMES @ torch.randn(12, width) / 500

    def step(states, frames):
        passes = [mg.Latents(states.clone().requires_grad_(), inputs=frames, **kind)]
        regularizer.update(passes)
        regularizer.loss(passes).backward()
        return passes[0].states.grad

    for _ in range(17):
        step(states, FRAMES)
    away = states.to("meta"), FRAMES.to("meta")
    step(*away)
    with Operations() as seen:
        gradients = [step(*away) for _ in range(14)]
    assert all((gradient is None) == ("physical" in kind) for gradient in gradients)
    # These wait for a GPU, to learn whether they succeeded.
    assert not seen.names & {"transfer", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors"}


def held():
    """The number of objects, and the bytes of the tensors among them."""
    gc.collect()
    objects = gc.get_objects()
    return len(objects), sum(x.nbytes for x in objects if type(x) is torch.Tensor and not x.is_meta)


@pytest.mark.parametrize("penalised", [True, False])
def test_memory_is_flat_over_ten_thousand_steps(penalised):
    layer = nn.Linear(12, 2)
    graft = mg.attach(layer, site="", total_steps=300)
    optimizer, marks = torch.optim.SGD(layer.parameters(), 0.1), []
    for count in 1_000, 9_000:
        for _ in range(count):
            optimizer.zero_grad()
            loss = (layer(FRAMES) - FRAMES[..., :2]).square().mean()
            (loss + graft.penalty() if penalised else loss).backward()
            optimizer.step()
        marks.append(held())
    assert marks[1][0] < marks[0][0] + 500
    assert marks[1][1] < marks[0][1] + 10_000


def trained(model, site, device, options):
    model, frames = copy.deepcopy(model).to(device), FRAMES.double().to(device)
    graft = mg.attach(model, site=site, total_steps=60, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        (model(frames)[0].square().mean() + graft.penalty()).backward()
        optimizer.step()
    return model, graft


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("site", ["0", "1"])
@pytest.mark.parametrize("options", [{}, {"modes": 1}, {"form": "reference", "weight": 0.01}])
def test_a_device_agrees_with_the_cpu(options, site, device):
    model = nn.Sequential(nn.Linear(12, 3), nn.GRU(3, 3, batch_first=True)).double()
    (here, own), (there, other) = (trained(model, site, d, options) for d in ("cpu", device))
    torch.testing.assert_close(
        here.state_dict(), there.state_dict(), check_device=False, rtol=1e-5, atol=1e-7
    )
    assert other.modes().frequency.tolist() == pytest.approx(own.modes().frequency.tolist(), 1e-4)


@CUDA
def test_a_step_between_reviews_does_not_synchronise_a_gpu():
    layer, frames = nn.Linear(12, 3).cuda(), FRAMES.cuda()
    graft = mg.attach(layer, site="")
    try:
        for step in range(32):
            torch.cuda.set_sync_debug_mode("error" if step > 16 else "default")
            (layer(frames).square().mean() + graft.penalty()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.weight.grad.isfinite().all()

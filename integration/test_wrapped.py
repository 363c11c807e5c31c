"""A wrapped model as a torch module: cast, moved, compiled, and trained on two processes."""

import copy
import subprocess
import sys

import pytest
import torch
from closed_loops import KINDS, clock, fitted
from neuralop.models import FNO

import modegraft as mg
from modegraft.experiments.systems import advection_diffusion

PROGRAM = """
import sys, torch, modegraft as mg
from modegraft.experiments.systems import pendulum

torch.manual_seed(0)
values = list(pendulum(48, 12, torch.Generator().manual_seed(0)).double())
host = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).double()
options = {"devices": 2, "strategy": "ddp"} if sys.argv[1] == "two" else {}
model = mg.fit(values, range(12), host, role="forcing", steps=150, trainer=options)
rank = torch.distributed.get_rank() if options else 0
torch.save(model.state_dict(), f"{sys.argv[1]}{rank}.pt")
"""


@pytest.fixture(scope="module")
def wrapped():
    values = advection_diffusion(8, 12, 0.02, torch.Generator().manual_seed(0))[..., ::4]
    fno = FNO(n_modes=(8,), in_channels=1, out_channels=1, hidden_channels=4, n_layers=1)
    return mg.wrap(fno, list(values**3), range(12)), values[:, 0] ** 3


@pytest.mark.parametrize("options", [{}, {"role": "encoder"}, {"site": "projection"}])
def test_an_operator_can_change_device_after_it_was_wrapped(options):
    values = advection_diffusion(8, 12, 0.02, torch.Generator().manual_seed(0))[..., ::4]
    fno = FNO(n_modes=(8,), in_channels=1, out_channels=1, hidden_channels=4, n_layers=1)
    model, x = mg.wrap(fno, list(values**3), range(12), **options), values[:, 0].to("meta")
    model(values[:, 0])
    assert fno.to("meta")(x).shape == x.shape
    assert model.adapter.respond(x[:, None]).shape == x.shape


def test_a_compiled_model_has_the_same_output_and_gradient(wrapped):
    model, x = wrapped
    results = []
    for call in model, torch.compile(model, backend="aot_eager"):
        model.zero_grad()
        (output := call(x)).square().sum().add(model.penalty()).backward()
        results.append([output, *(p.grad for p in model.parameters() if p.requires_grad)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_casting_and_copying_keep_the_forecast(kind):
    model, start, inputs = fitted(kind)
    t, inputs = clock(model)[:30], None if inputs is None else inputs[:30]
    twin = copy.deepcopy(model).to("cpu", torch.float32)
    twin.load_state_dict(model.state_dict())
    expected = model.forecast(t, start, inputs=inputs).float()
    torch.testing.assert_close(twin.forecast(t, start, inputs=inputs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_moves_with_the_model(kind):
    moved = copy.deepcopy(fitted(kind)[0]).to("meta")
    held = [
        x for part in moved.modules() for x in vars(part).values() if isinstance(x, torch.Tensor)
    ]
    assert {x.device.type for x in [*moved.parameters(), *moved.buffers(), *held]} == {"meta"}


def test_fit_on_two_processes_agrees_with_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (tmp_path / "train.py").write_text(PROGRAM)
    for count in "one", "two":
        subprocess.run([sys.executable, "train.py", count], cwd=tmp_path, check=True, timeout=240)
    alone, first, second = (
        torch.load(tmp_path / f"{name}.pt") for name in ("one0", "two0", "two1")
    )
    assert alone["loop.trim"].abs().max() > 0
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, alone, atol=1e-6, rtol=0)

"""Every cell of the table in docs/hosts.md: each host, by each method, under each trainer."""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import neuralop
import pytest
import pytorch_lightning as pl
import torch
from neuralop import models
from neuralop.data.transforms.data_processors import DefaultDataProcessor
from neuralop.data.transforms.normalizers import UnitGaussianNormalizer
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader
from torchdyn.core import MultipleShootingLayer, NeuralODE, ODEProblem
from torchdyn.models import CNF
from torchdyn.models.energy import HNN
from torchdyn.nn import Augmenter, DataControl, DepthCat, Fourier, GalLinear

import modegraft as mg
from modegraft.testing import check_adapter, check_wrapping

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BATCH, STEPS, RATE = 8, 2, 1e-3
T = 0.1 * torch.arange(10)
SPAN = T[:4]
QUIET = {"trainer": {"enable_progress_bar": False}}
STRONG = {"weight": 1e4, "total_steps": 100}
CLOUD = torch.rand(12, 2, generator=torch.Generator().manual_seed(0))
MESH = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, 4)] * 2, indexing="ij"), -1)
PLAIN_TORCH = {"gno_use_open3d": False, "gno_use_torch_scatter": False, "gno_coord_dim": 2}
SMALL_GNO = {"fno_n_modes": (4, 4), "fno_hidden_channels": 4, "fno_n_layers": 1} | PLAIN_TORCH


@dataclass
class Host:
    """``run(model, x)`` calls a host, or its wrapped form, on ``x = given(values)``."""

    make: Callable
    frame: tuple
    run: Callable = lambda model, x: model(x)
    given: Callable = lambda values: values[:, 0]
    options: dict = field(default_factory=dict)
    attach: dict = field(default_factory=dict)
    wrap: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    takes_samples: bool = False
    """Whether neuraloperator's Trainer can call it as it is."""

    def build(self):
        torch.manual_seed(0)
        return self.make()

    def values(self):
        """A damped oscillation of two fixed shapes, which slows down where it is large."""
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        size = 0.5 + draw(BATCH, 1).abs()
        angle = 3 * draw(BATCH, 1) + (4 - size) * T
        parts = torch.stack([angle.cos(), angle.sin()], 2) * (size * (-0.3 * T).exp())[..., None]
        shapes = torch.linalg.qr(draw(math.prod(self.frame), 2, dtype=self.dtype)).Q
        scale = math.prod(self.frame) ** 0.5 / 2
        return (scale * parts.to(self.dtype) @ shapes.T).unflatten(2, self.frame)


def mlp(inputs=2, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def node(vector_field=mlp, **options):
    return lambda: NeuralODE(vector_field(), **{"solver": "rk4"} | options)


def ode(make, **more):
    return Host(make, (2,), lambda model, x: model(x, SPAN)[1], **more)


def galerkin():
    layer = GalLinear(2, 2, expfunc=Fourier(2))
    nn.init.normal_(layer.coeffs, std=0.3)
    return nn.Sequential(DepthCat(1), layer)


def with_column(values):
    return nn.functional.pad(values[:, 0], (1, 0))


def running_cost(t, x):
    return x.square().sum(1)


def behind_augmenter(columns, make):
    return Host(
        lambda: nn.Sequential(Augmenter(1, columns), make()), (2,), lambda model, x: model(x)[1]
    )


class InARow(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes = nn.ModuleList([node(partial(mlp, width, width))() for width in (2, 3)])
        self.wider, self.back = nn.Linear(2, 3), nn.Linear(3, 2)

    def forward(self, x):
        x = self.wider(self.nodes[0](x, SPAN[:2])[1][-1])
        return self.back(self.nodes[1](x, SPAN[:2])[1][-1])


def fno(kind="FNO", modes=(4,), channels=1, **options):
    sizes = {"hidden_channels": 4, "n_layers": 1, "in_channels": channels, "out_channels": 1}
    return lambda: getattr(models, kind)(n_modes=modes, **sizes | options)


def operator(make, frame=(1, 8), **more):
    return Host(make, frame, takes_samples=True, **more)


def uno():
    layers = {"uno_out_channels": [4, 4], "uno_n_modes": [[4], [4]], "uno_scalings": [[0.5], [2]]}
    return models.UNO(1, 1, 4, 4, 4, n_layers=2, horizontal_skips_map={}, **layers)


def local_no():
    if hasattr(models, "LocalNO"):
        return fno("LocalNO", (4, 4), default_in_shape=(8, 8))()
    # It imports two names that torch-harmonics 0.9 lacks. Only its DISCO layers use them.
    with (
        patch("torch_harmonics.quadrature._precompute_grid", None, create=True),
        patch("torch_harmonics.filter_basis.MorletFilterBasis", None, create=True),
    ):
        from neuralop.models.local_no import LocalNO
    return LocalNO((4, 4), 1, 1, 4, (8, 8), n_layers=1, disco_layers=False)


def codano():
    lists = {
        "n_heads": [1],
        "per_layer_scaling_factors": [[1, 1]],
        "attention_scaling_factors": [1],
    }
    return models.CODANO(1, 4, 2, 4, n_layers=1, n_modes=[[4, 4]], **lists)


def gino():
    sizes = {"in_gno_channel_mlp_hidden_layers": [4], "out_gno_channel_mlp_hidden_layers": [4]}
    radii = {"in_gno_radius": 0.4, "out_gno_radius": 0.4}
    return models.GINO(1, 1, fno_in_channels=1, gno_embed_channels=2, **SMALL_GNO, **sizes, **radii)


def fnogno():
    sizes = {"gno_channel_mlp_hidden_layers": [4], "gno_embed_channels": 2}
    return models.FNOGNO(1, 1, gno_radius=0.4, gno_batched=True, **SMALL_GNO, **sizes)


def normalisers():
    statistics = (0.3, 2.0), (-0.2, 0.5)
    return DefaultDataProcessor(*(UnitGaussianNormalizer(*torch.tensor(x)) for x in statistics))


def layer(kind):
    return Host(lambda: kind(3, 3, batch_first=True), (3,), lambda m, x: m(x)[0], lambda v: v)


class Unrolled(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        state, hidden = None, []
        for frame in x.unbind(1):
            state = self.cell(frame, state)
            hidden.append(state[0] if isinstance(state, tuple) else state)
        return self.head(torch.stack(hidden, 1))


def packed(model, x):
    sequences = [one[: 4 + index % 3] for index, one in enumerate(x)]
    return model(pack_sequence(sequences, enforce_sorted=False))[0].data


class StateSpace(nn.Module):
    def __init__(self):
        super().__init__()
        self.drift = mlp()

    def forward(self, x):
        return x + 0.1 * self.drift(x)


HOSTS = {
    "NeuralODE, fixed step": ode(node()),
    "NeuralODE, adaptive": ode(node(solver="tsit5")),
    "NeuralODE, adjoint": ode(node(sensitivity="adjoint")),
    "NeuralODE, interpolated adjoint": ode(
        node(solver="dopri5", sensitivity="interpolated_adjoint")
    ),
    "ODEProblem": ode(lambda: ODEProblem(mlp(), "rk4")),
    "MultipleShootingLayer": ode(lambda: MultipleShootingLayer(mlp(), "mszero", "autograd", 1, 2)),
    "Augmenter": behind_augmenter(1, node(partial(mlp, 3, 3))),
    "order=2": ode(node(partial(mlp, 2, 1), order=2)),
    "DepthCat": ode(node(lambda: nn.Sequential(DepthCat(1), mlp(3)))),
    "DataControl": ode(node(lambda: nn.Sequential(DataControl(), mlp(4)), sensitivity="adjoint")),
    "Galerkin layers": ode(node(galerkin)),
    "HNN": ode(node(lambda: HNN(mlp(2, 1)))),
    "CNF": ode(node(lambda: CNF(mlp())), given=with_column),
    "integral_loss": ode(node(integral_loss=running_cost), given=with_column),
    "Stacked nodes": Host(InARow, (2,)),
    "FNO, 1-D": operator(fno()),
    "FNO, 2-D": operator(fno(modes=(4, 4)), (1, 6, 4)),
    "FNO, 3-D": operator(fno(modes=(2, 2, 2)), (1, 4, 4, 4)),
    "TFNO": operator(fno("TFNO", rank=0.5)),
    "UNO": operator(uno),
    "CODANO": Host(codano, (2, 4, 4)),
    "GINO": Host(
        gino,
        (12, 1),
        lambda model, x: model(CLOUD[None], MESH[None], CLOUD[None], x),
        wrap={"coords": CLOUD},
    ),
    "FNOGNO": Host(
        fnogno,
        (4, 4, 1),
        lambda model, x: model(MESH, MESH.flatten(0, 1), x),
        wrap={"coords": MESH.flatten(0, 1)},
    ),
    "SFNO": operator(fno("SFNO", (4, 8)), (1, 6, 12)),
    "LocalNO": operator(local_no, (1, 8, 8)),
    "UQNO": Host(lambda: models.UQNO(fno()(), fno()()), (1, 8), lambda model, x: sum(model(x))),
    "Domain padding": operator(fno(domain_padding=0.25)),
    "Complex data": operator(fno(complex_data=True), dtype=torch.cfloat),
    'time="channels"': operator(
        fno(channels=3), given=lambda v: v[:, :3, 0], options={"time": "channels"}
    ),
    'time="axis"': operator(
        fno(modes=(4, 4)),
        given=lambda v: v[:, :1].transpose(1, 2).expand(-1, -1, 4, -1),
        options={"time": "axis"},
    ),
    "Normalisers": operator(fno(), options={"processor": normalisers()}),
    "GRU": layer(nn.GRU),
    "LSTM": layer(nn.LSTM),
    "RNN": layer(nn.RNN),
    "GRUCell": Host(partial(Unrolled, nn.GRUCell), (3,), given=lambda v: v),
    "LSTMCell": Host(partial(Unrolled, nn.LSTMCell), (3,), given=lambda v: v),
    "RNNCell": Host(partial(Unrolled, nn.RNNCell), (3,), given=lambda v: v),
    "Packed sequences": Host(lambda: nn.GRU(3, 3), (3,), packed, lambda v: v),
    "Your state-space module": Host(
        StateSpace, (2,), lambda model, x: model(model(x)), attach={"site": ""}
    ),
}
METHODS = "regularizer", "bottleneck"
TRAINERS = "own loop", "callback", "variable", "neuralop.Trainer", "fit"


class Learner(pl.LightningModule):
    """A user's training code, for the host or for its wrapped form."""

    def __init__(self, name, method):
        super().__init__()
        self.case = case = HOSTS[name]
        self.model, values = case.build(), case.values()
        self.x, self.options = case.given(values), case.options | STRONG
        if case.attach:
            self.options["site"] = "model.host" if method == "bottleneck" else "model"
        if method == "bottleneck":
            self.model = mg.wrap(self.model, list(values), T, **case.options, **case.wrap)

    def forward(self, x, **_):
        return self.case.run(self.model, x)

    def error(self, output):
        own = self.model.penalty() if isinstance(self.model, mg.ModalModel) else 0
        return (output - 0.5).abs().square().mean() + own

    def training_step(self, x):
        return self.error(self(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)

    def weights(self):
        return torch.cat([(0j + p.detach()).flatten().cdouble() for p in self.parameters()])


@cache
def own_loop(name, method, regularized):
    learner = Learner(name, method)
    start, optimizer = learner.weights(), learner.configure_optimizers()
    graft = mg.attach(learner, **learner.options) if regularized else None
    for _ in range(STEPS):
        optimizer.zero_grad()
        (learner.training_step(learner.x) + (graft.penalty() if graft else 0)).backward()
        optimizer.step()
    assert method == "bottleneck" or graft is None or graft.metrics()["pairs"] > 0
    return learner.weights() - start


def under_lightning(learner, callbacks):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **quiet
    )
    trainer.fit(learner, DataLoader([learner.x] * STEPS, None))
    assert trainer.callback_metrics["observability/latent_scale"] > 0


def under_callback(learner, monkeypatch):
    under_lightning(learner, [mg.GraftCallback("observability", **learner.options)])


def under_variable(learner, monkeypatch):
    # A processor is no text. It changes the modes that are reported, and not the penalty.
    listed = [f"{key}={value}" for key, value in learner.options.items() if key != "processor"]
    monkeypatch.setenv("MODEGRAFT", "observability:" + ",".join(listed))
    under_lightning(learner, [])


def under_neuralop(learner, monkeypatch):
    wrapped = isinstance(learner.model, mg.ModalModel)
    graft = None if wrapped else mg.attach(learner, **learner.options)
    model = learner.model if learner.case.takes_samples else learner
    optimizer = torch.optim.SGD(model.parameters(), RATE / BATCH)
    neuralop.Trainer(model=model, n_epochs=1).train(
        DataLoader([{"x": learner.x, "y": learner.x}] * STEPS, None),
        {},
        optimizer,
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1),
        regularizer=graft,
        training_loss=lambda output, **_: BATCH * learner.error(output),
    )


def check_fit(name, method):
    case = HOSTS[name]
    host, values, trained = case.build(), case.values(), []
    for weight in host.parameters():
        weight.register_hook(
            lambda gradient: trained.append(gradient is not None and gradient.any())
        )
    # fit trains the base model of a UQNO.
    site = {"site": "base_model"} if name == "UQNO" else case.attach
    graft = mg.attach(host, **case.options, **site) if method == "regularizer" else None
    model = mg.fit(
        list(values), T, host, steps=STEPS, role="forcing", **QUIET, **case.options, **case.wrap
    )
    assert any(trained)
    assert graft is None or graft.metrics()["latent_scale"] > 0
    forecast = model.forecast(T, list(values[:, :3]))
    assert (forecast - values).norm() < 0.6 * (values[:, 2:3] - values)[:, 3:].norm()


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", HOSTS)
def test_cell(name, method, trainer, monkeypatch):
    if trainer == "fit":
        return check_fit(name, method)
    by_hand = own_loop(name, method, True)
    effect = (by_hand - own_loop(name, method, False)).norm()
    if trainer == "own loop":
        assert 0 < effect < math.inf
        return None
    if (method, trainer) == ("bottleneck", "neuralop.Trainer"):
        by_hand = own_loop(name, method, False)
        effect = by_hand.norm()
    learner = Learner(name, method)
    start = learner.weights()
    train = {"callback": under_callback, "variable": under_variable}.get(trainer, under_neuralop)
    train(learner, monkeypatch)
    assert (learner.weights() - start - by_hand).norm() < 0.01 * effect


@pytest.mark.parametrize("name", HOSTS)
def test_the_contract_for_attach(name):
    case = HOSTS[name]
    host, x = case.build(), case.given(case.values())
    check_adapter(host, lambda: case.run(host, x), **case.options, **case.attach)


@pytest.mark.parametrize("role", ["forcing", "encoder"])
@pytest.mark.parametrize("name", HOSTS)
def test_the_contract_for_wrap(name, role):
    case = HOSTS[name]
    values, options = case.values(), case.options | case.wrap | {"role": role}
    x = case.given(values)
    check_wrapping(case.build(), lambda model: case.run(model, x), list(values), T, **options)


@pytest.mark.parametrize("name", HOSTS)
def test_a_wrapped_host_can_be_copied_saved_and_loaded(name, tmp_path):
    learner = Learner(name, "bottleneck")
    learner.training_step(learner.x).backward()
    torch.optim.Adam(learner.parameters(), 0.1).step()
    case, output = learner.case, learner(learner.x)
    learner.model.save(tmp_path / "model.safetensors")
    processor = {key: value for key, value in case.options.items() if key == "processor"}
    loaded = mg.load(tmp_path / "model.safetensors", host=case.make(), **processor)
    for twin in copy.deepcopy(learner.model), loaded:
        assert torch.equal(case.run(twin, learner.x), output)


def test_the_manuals_table_is_what_is_tested():
    page = (Path(__file__).parents[1] / "docs" / "hosts.md").read_text(encoding="utf-8")
    table = re.search(r"^\| Host \| Own loop.*?\n\n", page, re.DOTALL | re.MULTILINE)[0]
    head, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        for line in table.strip().splitlines()
    )
    methods = {"R": "regularizer", "B": "bottleneck"}
    listed = {
        (row[0], methods[letter], trainer.lower())
        for row in rows
        for trainer, cell in zip(head[1:], row[1:], strict=True)
        for letter in cell.split()
    }
    assert listed == {(n, m, t.lower()) for n in HOSTS for m in METHODS for t in TRAINERS}

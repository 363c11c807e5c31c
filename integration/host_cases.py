"""A small case of every host, and a user's training code for it."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytorch_lightning as pl
import torch
from neuralop import models
from neuralop.data.transforms.data_processors import DefaultDataProcessor
from neuralop.data.transforms.normalizers import UnitGaussianNormalizer
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torchdyn.core import MultipleShootingLayer, NeuralODE, ODEProblem
from torchdyn.models import CNF
from torchdyn.models.energy import HNN
from torchdyn.nn import Augmenter, DataControl, DepthCat, Fourier, GalLinear

import modegraft as mg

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
        lambda model, x: model(CLOUD[None].to(x), MESH[None].to(x), CLOUD[None].to(x), x),
        wrap={"coords": CLOUD},
    ),
    "FNOGNO": Host(
        fnogno,
        (4, 4, 1),
        lambda model, x: model(MESH.to(x), MESH.flatten(0, 1).to(x), x),
        wrap={"coords": MESH.flatten(0, 1)},
    ),
    "SFNO": operator(fno("SFNO", (4, 8)), (1, 6, 12)),
    "LocalNO": operator(fno("LocalNO", (4, 4), default_in_shape=(8, 8)), (1, 8, 8)),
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


def moved(option, device):
    return copy.deepcopy(option).to(device) if isinstance(option, nn.Module) else option


class Learner(pl.LightningModule):
    """A user's training code, for the host or for its wrapped form."""

    def __init__(self, name, method, device="cpu"):
        super().__init__()
        self.case = case = HOSTS[name]
        self.model, values = case.build().to(device), case.values().to(device)
        own = {key: moved(value, device) for key, value in case.options.items()}
        self.x, self.options = case.given(values), own | STRONG
        if case.attach:
            self.options["site"] = "model.host" if method == "bottleneck" else "model"
        if method == "bottleneck":
            self.model = mg.wrap(self.model, list(values), T, **own, **case.wrap)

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
        return torch.cat([(0j + p.detach()).flatten().cdouble().cpu() for p in self.parameters()])

"""Both methods on generated data, each beside its unmodified host."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from neuralop.models import FNO
from torch import Tensor, nn
from torchdyn.core import NeuralODE

from modegraft.api import attach, fit
from modegraft.experiments.comparison import (
    by_steps,
    by_time,
    error_by_step,
    mlp,
    random_windows,
    train,
)
from modegraft.experiments.systems import advection_diffusion, two_tone, with_noise
from modegraft.reports import plot_poles, plot_shapes
from modegraft.reports.figures import plot_errors
from modegraft.reports.page import Section, write_report

ODE_STEPS = 1000
ODE_RATE = 3e-2
FNO_STEPS = 1800
STEP = 0.02


@dataclass(frozen=True)
class Comparison:
    """Held-out errors by step, for each of several models, and their part of the report."""

    title: str
    errors: dict[str, Tensor]
    horizons: tuple[int, ...]

    def table(self) -> pd.DataFrame:
        """The error of each model at each horizon."""
        rows = {name: curve[list(self.horizons)].tolist() for name, curve in self.errors.items()}
        return pd.DataFrame(rows, index=[f"step {step}" for step in self.horizons]).T


class Field(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, size)
        self.linear.weight.data *= 0.1

    def forward(self, t: Tensor, x: Tensor, args: object = None) -> Tensor:
        return self.linear(x)


class LatentODE(nn.Module):
    """An ordinary torchdyn pipeline, which knows nothing of modegraft."""

    def __init__(self, sensors: int, size: int) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(sensors, size), mlp(size, sensors)
        self.node = NeuralODE(Field(size), solver="rk4", return_t_eval=False)

    def forward(self, frame: Tensor, length: int) -> tuple[Tensor, Tensor]:
        states = self.node(self.encoder(frame), torch.arange(float(length))).transpose(0, 1)
        return self.decoder(states), states

    def loss(self, window: Tensor) -> Tensor:
        frames, states = self(window[:, 0], window.shape[1])
        return (frames - window).square().mean() + (states - self.encoder(window)).square().mean()


def run_demo(folder: Path, seed: int, effort: float) -> tuple[list[Comparison], Path]:
    """Run both comparisons with ``effort`` times the usual training, and write the report."""
    results = [
        compare_regularizer(seed, max(round(ODE_STEPS * effort), 1)),
        compare_bottleneck(seed, max(round(FNO_STEPS * effort), 1)),
    ]
    path = folder / "report.html"
    write_report(path, "modegraft demo", [section for _, section in results])
    return [comparison for comparison, _ in results], path


def compare_regularizer(seed: int, steps: int) -> tuple[Comparison, Section]:
    """A latent neural ODE on a faint oscillation amid noise, with and without the regularizer."""
    generator = torch.Generator().manual_seed(seed)
    clean = two_tone(256 + 256, 30, generator)
    distractors = 2 * clean.std() * torch.randn(clean.shape, generator=generator)
    noisy = torch.cat([with_noise(clean, 0.05, generator), distractors], dim=2)
    errors: dict[str, Tensor] = {}
    for name in ("neural ODE", "with regularizer"):
        torch.manual_seed(seed)
        model = LatentODE(24, 4)
        graft = attach(model, total_steps=steps) if errors else None

        def loss(_: float) -> Tensor:
            task = model.loss(random_windows(noisy[:256], 128, 5))  # noqa: B023
            return task + graft.penalty() if graft else task  # noqa: B023

        train(name, model, loss, by_steps(steps), ODE_RATE)
        with torch.no_grad():
            errors[name] = error_by_step(model(noisy[256:, 0], 30)[0][..., :12], clean[256:])
    assert graft is not None
    result = Comparison("Observability regularizer on a torchdyn neural ODE", errors, (1, 10, 29))
    return result, Section(
        result.title,
        "Two damped oscillations, at 0.059 and 0.143 cycles per step, are seen through 12 noisy "
        "sensors, beside 12 channels of louder noise. Both models start from the same weights and "
        f"train for {steps} steps. Errors are those of the sensors, relative, on 256 held-out "
        "trajectories, for one seed.",
        [plot_errors(errors), plot_poles(graft.modes())],
        {"Error": result.table(), "Koopman modes of the latent state": graft.modes()},
    )


def compare_bottleneck(seed: int, steps: int) -> tuple[Comparison, Section]:
    """An FNO on advection-diffusion, forecasting ten times as far as it was trained."""
    generator = torch.Generator().manual_seed(seed)
    values = with_noise(advection_diffusion(128, 21, STEP, generator), 0.01, generator)
    truth = advection_diffusion(16, 201, STEP, generator)
    t = STEP * torch.arange(201, dtype=torch.float64)

    def new_fno() -> nn.Module:
        torch.manual_seed(seed)
        return FNO(n_modes=(32,), in_channels=1, out_channels=1, hidden_channels=16, n_layers=3)

    host, began = new_fno(), time.perf_counter()
    model = fit(list(values), t[:21], host, steps=steps, seed=seed)
    seconds = time.perf_counter() - began
    errors: dict[str, Tensor] = {}
    for name, residual in ("FNO", False), ("residual FNO", True):
        fno = new_fno()
        train(name, fno, partial(_operator_loss, fno, residual, values), by_time(seconds))
        with torch.no_grad():
            errors[name] = error_by_step(_rollout(fno, residual, truth[:, 0], 201), truth)
    errors["with bottleneck"] = error_by_step(model.forecast(t, list(truth[:, :1])), truth)

    result = Comparison("Modal bottleneck around an FNO", errors, (1, 20, 50, 200))
    modes = model.modes()
    leading = modes.nlargest(6, "energy").sort_index()
    return result, Section(
        result.title,
        "Advection-diffusion at a speed that varies in space, with 1% noise. Each model has "
        f"{seconds:.0f} s for 20-step trajectories. Errors are relative, on 16 held-out "
        f"trajectories, for one seed. {model.choice}",
        [
            plot_errors(errors),
            plot_poles(modes),
            plot_shapes(model, leading.index),
        ],
        {"Error": result.table(), "The six modes with the most energy": leading},
    )


def _rollout(fno: nn.Module, residual: bool, frame: Tensor, length: int) -> Tensor:
    frames = [frame]
    for _ in range(length - 1):
        frames.append(frames[-1] + 0.1 * fno(frames[-1]) if residual else fno(frames[-1]))
    return torch.stack(frames, dim=1)


def _operator_loss(fno: nn.Module, residual: bool, values: Tensor, progress: float) -> Tensor:
    """Single steps, which in so short a time teach an operator more than rollouts do."""
    window = random_windows(values, 32, 2)
    return (_rollout(fno, residual, window[:, 0], 2) - window).square().mean().log()

"""The modal bottleneck's reference experiment."""

import copy
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from modegraft.api import fit
from modegraft.data.quadrature import quadrature_weights
from modegraft.experiments.comparison import by_time, error_by_step, random_windows, train
from modegraft.experiments.forecasters import (
    CONTEXT,
    Forecaster,
    Recurrent,
    StateSpace,
    count_parameters,
    of_size,
)
from modegraft.experiments.structures import Structure, damped_sinusoids, pinned_beam
from modegraft.experiments.systems import with_noise
from modegraft.modal.shapes import mac
from modegraft.model import ModalModel
from modegraft.reports.figures import plot_errors, plot_sweep
from modegraft.reports.page import Section, write_report

POINTS = 48
HORIZON = 200
STEP = 0.01
STEPS = 1500
RADII = 0.99, 0.999, 0.9999, 1.0001, 1.001, 1.01
COLUMNS = {
    "error": "error at 10x",
    "slope": "damping error",
    "orthonormality": "‖ΦᵀWΦ - I‖",
    "mac": "1 - MAC",
    "seconds": "seconds",
}

type Result = dict[str, Any]


def reproduce(folder: Path, seeds: int, effort: float) -> str:
    """Run the experiment, write ``folder/report.html`` and return its tables as text.

    Each finished run is kept in ``folder``, so an interrupted experiment resumes.
    """
    sections = []
    for structure, noise in (pinned_beam(), 0), (damped_sinusoids(), 0), (pinned_beam(), 0.01):
        runs = []
        for seed in range(seeds):
            path = folder / f"{structure.name}-noise{noise:g}-seed{seed}-effort{effort:g}.json"
            if not path.exists():
                path.write_text(
                    json.dumps(run(structure, noise, seed, max(round(STEPS * effort), 1)))
                )
            runs.append(json.loads(path.read_text()))
        sections.append(_section(structure, noise, runs))
    write_report(folder / "report.html", "The modal bottleneck's reference experiment", sections)
    return "\n\n".join(
        f"{section.title}: {caption}\n{table.to_string(float_format='{:.3g}'.format)}"
        for section in sections
        for caption, table in section.tables.items()
    )


def run(structure: Structure, noise: float, seed: int, steps: int) -> dict[str, Result]:
    """Every model's figures for one draw of the data."""
    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    x, t = torch.linspace(0, 1, POINTS).double(), STEP * torch.arange(10 * HORIZON + 1).double()
    values = with_noise(structure.motion(16, t[: HORIZON + 1], x, generator), noise, generator)
    truth = structure.motion(16, t, x, generator)
    values, start = values.float(), with_noise(truth[:, :CONTEXT], noise, generator).float()
    fitted = partial(fit, list(values), t[: HORIZON + 1], coords=x, seed=seed, steps=steps)
    results: dict[str, Result] = {}

    def measure(name: str, make: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        model = make()
        seconds = time.perf_counter() - began
        forecast = partial(_forecast, t=t, start=start)
        ahead, last = forecast(model), slice(-HORIZON, None)
        results[name] = {
            "seconds": seconds,
            "error": float((ahead - truth)[:, last].norm() / truth[:, last].norm()),
            "curve": error_by_step(ahead, truth).tolist(),
            "sweep": [_peak(forecast(_with_radius(model, r)), start) for r in RADII],
        } | (_modal_figures(model, structure) if isinstance(model, ModalModel) else {})
        return model

    measure("default form", fitted)
    count = len(structure.frequencies)
    reference = measure("reference form", lambda: fitted(modes=count, form="reference"))
    size, seconds = count_parameters(reference), results["reference form"]["seconds"]
    trained = partial(_trained, values=values, seconds=seconds)
    measure("GRU", lambda: trained(of_size(partial(Recurrent, POINTS), size), 1e-2))
    linear = partial(of_size, partial(StateSpace, POINTS), size)
    measure("state space", lambda: trained(linear(), 3e-3))
    brief = results["default form"]["seconds"]
    measure("state space, briefly", lambda: trained(linear(), 1e-2, seconds=brief))
    measure(
        "state space from data",
        lambda: trained(StateSpace.from_data(values, 2 * count), 1e-5, seconds=seconds / 4),
    )
    return results


def _trained(model: Forecaster, rate: float, values: Tensor, seconds: float) -> Forecaster:
    """Windows grow from 16 frames to the whole horizon, which keeps it out of poor minima."""

    def loss(progress: float) -> Tensor:
        window = random_windows(values, 32, min(16 + int(1.5 * progress**2 * HORIZON), HORIZON))
        miss = model(window[:, :CONTEXT], window.shape[1]) - window
        # The logarithm keeps one diverging rollout from swamping the optimiser.
        return miss[:, CONTEXT:].square().mean().log()

    train(type(model).__name__, model, loss, by_time(seconds), rate)
    return model


@torch.no_grad()
def _forecast(model: Forecaster | ModalModel, t: Tensor, start: Tensor) -> Tensor:
    if isinstance(model, ModalModel):
        return model.forecast(t, list(start)).double()
    return model(start, len(t)).double()


@torch.no_grad()
def _with_radius(model: Any, radius: float) -> Any:
    """A copy whose recurrence has this spectral radius, or as near to it as its form allows."""
    model = copy.deepcopy(model)
    if isinstance(model, Forecaster):
        matrix = model.recurrence()
        matrix *= radius / torch.linalg.eigvals(matrix.double()).abs().max()
        return model
    poles = model.bottleneck.poles
    wanted = -poles().real + poles().real.max() - torch.tensor(radius).double().log()
    # No parameter value gives a negative decay rate. The nearest is far out on the softplus.
    raw = wanted.expm1().log().where(wanted > 0, -1e6)
    poles.departure[0] = (raw - poles.origin[0]) / poles.pace[0]
    return model


def _peak(forecast: Tensor, start: Tensor) -> float:
    """The root mean square over the last horizon, relative to that of the first frames."""
    return float((forecast[:, -HORIZON:].square().mean() / start.square().mean()).sqrt())


def _modal_figures(model: ModalModel, structure: Structure) -> Result:
    """The worst mode's figures, with shapes at points that were not trained on."""
    table, unseen = model.modes(), (torch.arange(500).double() + 0.5) / 500
    rows = [int((table.frequency - float(f)).abs().argmin()) for f in structure.frequencies]
    shapes, weights = (
        model.shapes(unseen)[rows].to(torch.cdouble),
        quadrature_weights(unseen, period=1),
    )
    gram = (shapes.conj() * weights) @ shapes.T
    # Free decay makes log|q| a straight line, whose slope is the decay rate.
    slopes = torch.tensor(table.decay_rate.to_numpy()[rows])
    return {
        "slope": float((slopes / structure.decay_rates - 1).abs().max()),
        "orthonormality": float((gram - torch.eye(len(rows))).norm()),
        "mac": float(1 - mac(shapes, structure.shapes(unseen), weights).diagonal().min()),
    }


def _section(structure: Structure, noise: float, runs: list[dict[str, Result]]) -> Section:
    def gathered(key: str) -> dict[str, Tensor]:
        names = [name for name in runs[0] if key in runs[0][name]]
        stacked = {name: torch.tensor([run[name][key] for run in runs]) for name in names}
        return {name: values.nan_to_num(torch.inf, torch.inf) for name, values in stacked.items()}

    def medians(key: str) -> dict[str, Tensor]:
        return {name: values.median(0).values for name, values in gathered(key).items()}

    spread = "{:.2g} [{:.2g}, {:.2g}]".format
    table = pd.DataFrame(
        {
            title: {name: spread(x.median(), x.min(), x.max()) for name, x in gathered(key).items()}
            for key, title in COLUMNS.items()
        }
    )
    sweep = pd.DataFrame({name: x.tolist() for name, x in medians("sweep").items()}, index=RADII)
    return Section(
        f"{structure.name.capitalize()}, {noise:.0%} noise",
        f"Five modes at {POINTS} points with {noise:.0%} noise. Each model learns from 16 "
        f"trajectories of {HORIZON} steps, and continues 16 others from {CONTEXT} frames for ten "
        "times as long. The GRU and the state-space model have the reference form's parameter "
        "count and training time. The brief one has the default form's time.",
        [plot_errors(medians("curve")), plot_sweep(sweep)],
        {
            f"median [least, most] of {len(runs)} seeds": table.fillna("-"),
            "final size over first size, by spectral radius": sweep.T,
        },
    )

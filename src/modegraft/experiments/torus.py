"""The reference experiment: a GRU with a 2-D latent on an expanding map of the circle."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from modegraft.api import attach
from modegraft.errors import InputError, check_count
from modegraft.experiments.comparison import by_steps, mlp, train
from modegraft.experiments.systems import circle_map
from modegraft.observability.koopman import Modes
from modegraft.observability.replay import Pairs
from modegraft.reports.graft_torus import plot_curves, plot_eigenvalues
from modegraft.reports.page import Section, write_report

STEPS = 1000
K = 4
DRAWS = 256
HORIZON = 5
BENDS = {"T(x) = 2x mod 1": 0.0, "T(x) = 2x + 0.08 sin 2πx mod 1": 0.08}
FORMS: dict[str, dict[str, Any]] = {
    "baseline": {"monitor": True},
    "reference": {"form": "reference", "modes": K, "samples": K},
    "default": {},
}
type Run = dict[str, Tensor]


class CircleModel(nn.Module):
    """An encoder, a GRU cell that steps the latent on its own, and a decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(2, 2), mlp(2, 2)
        self.drive, self.cell = nn.Linear(2, 32), nn.GRUCell(32, 2)

    def step(self, state: Tensor) -> Tensor:
        return self.cell(self.drive(state).tanh(), state)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The encoded frames ``(batch, time, 2)``, and the rollout from the first of them."""
        encoded = self.encoder(frames)
        states = [encoded[:, 0]]
        while len(states) < frames.shape[1]:
            states.append(self.step(states[-1]))
        return encoded, torch.stack(states, dim=1)

    def loss(self, frames: Tensor) -> Tensor:
        encoded, states = self(frames)
        decoded = (self.decoder(states) - frames).square().mean()
        return decoded + 0.1 * (states - encoded).square().mean()


def reproduce(folder: Path, seeds: int, effort: float) -> str:
    """Run the experiment, write ``folder/report.html``, and return the findings as text.

    Args:
        folder: Where the report goes.
        seeds: How many models to train for each map and form.
        effort: Scales the 1,000 training steps.
    """
    seeds = check_count("seeds", seeds)
    if not 0 <= effort < math.inf:
        raise InputError(f"effort is {effort!r}. Pass a finite number of at least 0.")
    folder.mkdir(parents=True, exist_ok=True)
    steps, sections = max(round(STEPS * effort), 1), []
    for title, bend in BENDS.items():
        runs = {}
        for form, options in FORMS.items():
            each = [_run(bend, options, s, steps) for s in tqdm(range(seeds), form, disable=None)]
            runs[form] = {name: torch.stack([run[name] for run in each]) for name in each[0]}
        sections.append(_section(title, runs))
    note = (
        f"A GRU with a 2-D latent trains for {steps} steps, on {seeds} seeds. A holds {K} real "
        f"channels of the leading modes of a cubic dictionary, at {K} held-out states. Scale-free "
        "figures give each channel unit RMS and divide by √4. Error is the RMS distance from the "
        "true point on the unit circle, where a random point scores 1.41."
    )
    write_report(
        folder / "report.html", "The torus experiment", [Section("Method", note, [], {}), *sections]
    )
    parts = [note]
    for section in sections:
        tables = [f"{name}\n{table.to_string()}" for name, table in section.tables.items()]
        parts += [f"== {section.title} ==", *tables, section.text.replace(". The", ".\nThe")]
    return "\n\n".join(parts)


def _on_circle(x: Tensor) -> Tensor:
    return torch.stack([(math.tau * x).cos(), (math.tau * x).sin()], dim=-1).float()


def _run(bend: float, options: Mapping[str, Any], seed: int, steps: int) -> Run:
    """Train one model, and measure it on held-out orbits in the same way whatever its form."""
    generator = torch.Generator().manual_seed(seed)
    seen, unseen = (_on_circle(circle_map(2048, n, bend, generator)) for n in (3, 11))
    draws = torch.randint(len(unseen), (DRAWS, 2 * K), generator=generator)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = CircleModel()
    graft = attach(model, site="encoder", transition=model.step, total_steps=steps, **options)
    curves: dict[str, list[Tensor]] = defaultdict(list)

    @torch.no_grad()
    def measure(step: int) -> tuple[Modes, Tensor]:
        now, later = model.encoder(unseen[:, :2]).double().unbind(1)
        modes = Modes.fit("polynomial", Pairs(now, later, 1.0))
        if modes is None:
            raise RuntimeError(f"The latent state of seed {seed} became constant.")
        values = _channels(modes, now)
        unit = values / values.square().mean(0).sqrt().clamp(min=1e-150)
        singular = torch.linalg.svdvals(values[draws[:, :K]])
        curves["step"].append(torch.tensor(step))
        curves["raw"].append(singular[:, -1].median())
        curves["scale-free"].append(_sigma_min(unit[draws[:, :K]]) / K**0.5)
        curves["gap"].append((singular[:, -1] / singular[:, 0]).median())
        return modes, values

    def loss(progress: float) -> Tensor:
        if (step := round(progress * steps)) % max(steps // 10, 1) == 0:
            measure(step)
        batch = seen[torch.randint(len(seen), (128,), generator=generator)]
        return model.loss(batch) + graft.penalty()

    train(f"seed {seed}", model, loss, by_steps(steps))
    graft.remove()
    with torch.no_grad():
        modes, values = measure(steps)
        miss = model.decoder(model(unseen)[1]) - unseen
        # An orbit that starts at the fixed point 0 never leaves it.
        resting = _channels(modes, model.encoder(_on_circle(torch.zeros(K))).double())
    sampled, eigenvalues = values[draws], modes.spectrum.eigenvalues[:K]
    # With n informative states and fewer than K, the other rows repeat them.
    rows = [torch.arange(max(n, K)) % n for n in range(1, 2 * K + 1)]
    return {name: torch.stack(curve) for name, curve in curves.items()} | {
        "error": miss.square().sum(2).mean(0).sqrt(),
        "transition": torch.stack([_sigma_min(sampled[:, index]) for index in rows]),
        "duplicated": _sigma_min(sampled[:, :K, [0, *range(K - 1)]]),
        "unexcited": _sigma_min(resting),
        "eigenvalues": nn.functional.pad(eigenvalues, (0, K - len(eigenvalues)), value=math.nan),
        "expansion": torch.tensor(graft.metrics()["expansion"]),
        "along": torch.tensor(graft.metrics()["expansion_along_data"]),
    }


def _channels(modes: Modes, states: Tensor) -> Tensor:
    values = modes.features(states) @ modes.unit_channels(K)[:, :K]
    return nn.functional.pad(values, (0, K - values.shape[1]))


def _sigma_min(matrices: Tensor) -> Tensor:
    return torch.linalg.svdvals(matrices)[..., -1].median()


def _section(title: str, runs: Mapping[str, Run]) -> Section:
    def summary(run: Run) -> dict[str, Tensor]:
        return {
            "σ_min, raw": run["raw"][:, -1],
            "σ_min, scale-free": run["scale-free"][:, -1],
            "σ_min, a duplicated mode": run["duplicated"],
            "σ_min, an unexcited orbit": run["unexcited"],
            **{f"error at step {step}": run["error"][:, step] for step in (1, 3, HORIZON, 10)},
            "expansion, all directions": run["expansion"],
            "expansion along the data": run["along"],
        }

    def cell(x: Tensor) -> str:
        return f"{x.quantile(0.5):.2g} [{x.min():.2g}, {x.max():.2g}]"

    def across(name: str) -> dict[str, Tensor]:
        return {form: run[name] for form, run in runs.items()}

    table = {form: {k: cell(x) for k, x in summary(run).items()} for form, run in runs.items()}
    counts, steps = torch.arange(1, 2 * K + 1), runs["baseline"]["step"][0]
    ranks = {
        form: [f"{x:.1e}" for x in found.quantile(0.5, dim=0)[: K + 2]]
        for form, found in across("transition").items()
    }
    errors = {form: found[:, 1:] for form, found in across("error").items()}
    return Section(
        title,
        " ".join(verdict(form, runs[form], runs["baseline"]) for form in list(runs)[1:]),
        [
            plot_curves("Rank transition", "informative states", counts, across("transition")),
            plot_curves("Singular-value gap, σ_min / σ_max", "step", steps, across("gap")),
            plot_curves("Raw σ_min", "step", steps, across("raw")),
            plot_curves("Scale-free σ_min", "step", steps, across("scale-free")),
            plot_curves("Error against horizon", "steps ahead", torch.arange(1, 11), errors),
            plot_eigenvalues(across("eigenvalues")),
        ],
        {
            "Median [least, greatest] over the seeds": pd.DataFrame(table),
            "Median σ_min by the number of informative states": pd.DataFrame(
                ranks, index=counts[: K + 2].tolist()
            ).T,
        },
    )


def verdict(form: str, run: Run, baseline: Run) -> str:
    """Whether σ_min doubles and the error falls: in the median, and in four seeds of five."""
    sentences = []
    for kind in "raw", "scale-free":
        ratio = run[kind][:, -1].quantile(0.5) / baseline[kind][:, -1].quantile(0.5)
        answer = "at least" if ratio >= 2 else "not"
        sentences.append(
            f"The {form} form's median {kind} σ_min is {answer} twice the baseline's "
            f"(ratio {ratio:.2f})."
        )
    own, other = run["error"][:, HORIZON], baseline["error"][:, HORIZON]
    wins, medians = int((own < other).sum()), (float(other.quantile(0.5)), float(own.quantile(0.5)))
    answer = (
        "falls" if medians[1] < medians[0] and wins >= 0.8 * len(own) else "does not reliably fall"
    )
    sentences.append(
        f"The {form} form's error at step {HORIZON} {answer} ({medians[0]:.2f} to "
        f"{medians[1]:.2f}, lower in {wins} of {len(own)} seeds)."
    )
    return " ".join(sentences)

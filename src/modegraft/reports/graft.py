"""The report of a graft: its metrics over training, its spectrum, and what they mean."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from modegraft.errors import InputError
from modegraft.observability.monitor import diagnose
from modegraft.observability.regularizer import ObservabilityRegularizer
from modegraft.reports.figures import new_axes
from modegraft.reports.page import Section, write_report
from modegraft.reports.poles import plot_damping, plot_envelopes, plot_poles
from modegraft.reports.tables import footnote, readable
from modegraft.stack import StackRegularizer

HEALTHY = "No fault was found: the latent state keeps its spread, and its modes are distinct."
LATENT_PLOTS = {
    "Smallest singular value": ("sigma_min", "sigma_min_scale_free", "latent_scale"),
    "Effective rank": ("effective_rank", "directions_used", "directions"),
    "Penalty": ("penalty",),
}
MODE_PLOTS = {
    "Separation of the modes": ("mode_sigma_min", "mode_sigma_min_scale_free", "eigenvalue_gap"),
    "Trust in the modes": ("residual", "stability"),
    "Expansion per step": ("expansion", "expansion_along_data"),
}


def write_graft_report(
    path: Path, regularizer: ObservabilityRegularizer | StackRegularizer
) -> None:
    """Write the page for a regularizer that has taken at least one step, host by host."""
    parts = regularizer.parts if isinstance(regularizer, StackRegularizer) else {"": regularizer}
    sections = [
        replace(section, title=f"{name}: {section.title}" if name else section.title)
        for name, part in parts.items()
        if part.history()
        for section in _sections(part)
    ]
    if not sections:
        raise InputError("There is nothing to report yet. Call penalty() after a forward pass.")
    write_report(path, "Observability report", sections)


def _sections(regularizer: ObservabilityRegularizer) -> list[Section]:
    records = regularizer.history()
    history = pd.DataFrame(records).set_index("step")
    plots: dict[str, Sequence[str]] = dict(LATENT_PLOTS)
    if history.data_modes.any():
        plots["Share observed of the input's worst mode"] = ("observed",)
    return [
        Section("Verdict", " ".join(diagnose(records)) or HEALTHY, [], {}),
        Section(
            "The latent state",
            "The raw singular value grows with the latent's scale, so judge by the scale-free one: "
            "it is 1 when all directions vary equally, and 0 when one is lost.",
            _plot_history(history, plots),
            {},
        ),
        _modes_section(regularizer, history),
        Section(
            "All metrics",
            "A metric that could not be measured is 0.",
            [],
            {
                "By step": history.iloc[sorted({0, len(history) // 2, len(history) - 1})]
                .rename(int)
                .T
            },
        ),
    ]


def _modes_section(regularizer: ObservabilityRegularizer, history: pd.DataFrame) -> Section:
    if regularizer.buffer.pairs() is None or (modes := regularizer.modes()).empty:
        text = "None was found: that needs successive states that vary, or a transition."
        return Section("Koopman modes", text, [], {})
    return Section(
        "Koopman modes",
        "These are the modes of the latest latent states. A true mode has a residual near 0, and "
        "a stability near 1: it is found again from either half of the states.",
        [
            plot_poles(modes),
            plot_damping(modes),
            plot_envelopes(modes),
            *_plot_history(history, MODE_PLOTS),
        ],
        {"Spectrum": readable(modes).join(modes.filter(["residual", "stability"]))},
        footnote(modes),
    )


def _plot_history(history: pd.DataFrame, plots: Mapping[str, Sequence[str]]) -> list[Figure]:
    figures = []
    for title, names in plots.items():
        if names[0] in history:
            (figure, axes), curves = new_axes(title, "step", ""), history[list(names)]
            axes.plot(
                curves.index, curves.to_numpy(), ".-", label=list(names) if names[1:] else names[0]
            )
            low, high = curves.min().min(), curves.max().max()
            axes.set_yscale("log" if 0 < 30 * low < high else "linear")
            figure.legend(loc="outside lower center", ncols=3, fontsize="small")
            figures.append(figure)
    return figures

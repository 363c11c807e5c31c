"""Figures of the torus experiment, each comparing the forms over their seeds."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

from modegraft.reports.figures import SIZE


def plot_curves(title: str, label: str, x: Tensor, curves: Mapping[str, Tensor]) -> Figure:
    """The median and the quartiles of each form's ``(seeds, len(x))``, on a log scale."""
    figure = Figure(SIZE, layout="constrained")
    axes = figure.subplots()
    for name, values in curves.items():
        levels = torch.tensor([0.25, 0.5, 0.75]).to(values)
        low, middle, high = values.clamp(min=1e-18).quantile(levels, dim=0)
        axes.semilogy(x, middle, ".-", label=name)
        axes.fill_between(x, low, high, alpha=0.15)
    axes.set(title=title, xlabel=label)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def plot_eigenvalues(eigenvalues: Mapping[str, Tensor]) -> Figure:
    """Each form's complex eigenvalues and their conjugates, inside the unit circle."""
    figure = Figure(SIZE, layout="constrained")
    axes = figure.subplots()
    axes.add_patch(Circle((0, 0), 1, fill=False, color="grey"))
    for name, values in eigenvalues.items():
        both = torch.cat([values, values.conj()]).flatten()
        axes.scatter(both.real, both.imag, s=10, alpha=0.6, label=name)
    axes.set(title="Leading eigenvalues, all seeds", xlabel="real", ylabel="imaginary", aspect=1)
    figure.legend(loc="outside right center")
    return figure

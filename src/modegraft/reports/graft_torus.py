"""Figures of the torus experiment, each comparing the forms over their seeds."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

from modegraft.reports.figures import new_axes


def plot_curves(title: str, label: str, x: Tensor, curves: Mapping[str, Tensor]) -> Figure:
    """The median and the quartiles of each form's ``(seeds, len(x))``, on a log scale."""
    figure, axes = new_axes(title, label, "")
    for name, values in curves.items():
        levels = torch.tensor([0.25, 0.5, 0.75]).to(values)
        low, middle, high = values.clamp(min=1e-18).quantile(levels, dim=0)
        axes.semilogy(x, middle, ".-", label=name)
        axes.fill_between(x, low, high, alpha=0.15)
    axes.legend()
    return figure


def plot_eigenvalues(eigenvalues: Mapping[str, Tensor]) -> Figure:
    """Each form's complex eigenvalues and their conjugates, inside the unit circle."""
    figure, axes = new_axes("Leading eigenvalues, all seeds", "real", "imaginary")
    axes.add_patch(Circle((0, 0), 1, fill=False, color="grey"))
    for name, values in eigenvalues.items():
        both = torch.cat([values, values.conj()]).flatten()
        axes.scatter(both.real, both.imag, s=10, alpha=0.6, label=name)
    axes.set_aspect("equal")
    figure.legend(loc="outside right center")
    return figure

"""The figures of the HTML reports, as matplotlib functions. None touches pyplot's global state."""

from modegraft.reports.figures import plot_held_out
from modegraft.reports.poles import plot_damping, plot_envelopes, plot_poles
from modegraft.reports.shapes import animate_mode, plot_mac, plot_shapes

__all__ = [
    "animate_mode",
    "plot_damping",
    "plot_envelopes",
    "plot_held_out",
    "plot_mac",
    "plot_poles",
    "plot_shapes",
]

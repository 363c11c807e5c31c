"""The modal table that both methods return."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from pandas import DataFrame


def table_order(poles: Tensor) -> Tensor:
    """Indices by rising frequency, and by rising decay rate among equal frequencies."""
    by_decay = (-poles.real).argsort(stable=True)
    return by_decay[poles.imag[by_decay].argsort(stable=True)]


def doubt_notes(doubts: Mapping[str, Tensor]) -> list[str]:
    """Each mode's note: the doubts whose mask ``(modes,)`` is true for it."""
    masks = zip(*(mask.tolist() for mask in doubts.values()), strict=True)
    return ["; ".join(compress(doubts, mask)) for mask in masks]


def modal_table(
    poles: Tensor,
    energy: Tensor,
    *,
    errors: Tensor | None = None,
    notes: Sequence[str] | None = None,
) -> DataFrame:
    """One row per pole, in ``table_order``.

    Args:
        poles: Complex, ``(modes,)``, -σ + jω in radians per unit of time.
        energy: ``(modes,)``, in any unit. The table gives each as a share of their sum.
        errors: Complex, ``(modes,)``: the standard errors of σ and of ω.
        notes: Why each mode is not to be trusted. Empty for one that is.
    """
    import pandas as pd  # Importing it takes longer than the rest of the package.

    poles = poles.detach()
    errors = torch.full_like(poles, complex(math.nan, math.nan)) if errors is None else errors
    unit, size = poles.sgn(), poles.abs().clamp(min=1e-300)
    turn = torch.hypot(unit.imag * errors.real, unit.real * errors.imag)
    columns = {
        "frequency": poles.imag / math.tau,
        "damping_ratio": -unit.real,
        "decay_rate": -poles.real,
        "frequency_error": errors.imag / math.tau,
        "damping_ratio_error": turn * unit.imag / size,
        "decay_rate_error": errors.real,
        "energy": energy / energy.sum().clamp(min=1e-300),
    }
    table = pd.DataFrame({name: values.cpu().numpy() for name, values in columns.items()})
    note = pd.Series([""] * len(poles) if notes is None else list(notes), dtype=str)
    table = table.assign(trusted=note == "", note=note)
    return table.iloc[table_order(poles).tolist()].reset_index(drop=True)

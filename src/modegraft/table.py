"""The modal table that both methods return."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from pandas import DataFrame


def table_order(poles: Tensor) -> Tensor:
    """Indices by rising frequency, and by rising decay rate among equal frequencies."""
    by_decay = (-poles.real).argsort(stable=True)
    return by_decay[poles.imag[by_decay].argsort(stable=True)]


def modal_table(poles: Tensor, energy: Tensor) -> DataFrame:
    """One row per pole, in ``table_order``.

    Args:
        poles: Complex, ``(modes,)``, -σ + jω in radians per unit of time.
        energy: ``(modes,)``, in any unit. The table gives each as a share of their sum.
    """
    import pandas as pd  # Importing it takes longer than the rest of the package.

    poles = poles.detach()
    columns = {
        "frequency": poles.imag / math.tau,
        "damping_ratio": -poles.real / poles.abs().clamp(min=1e-300),
        "decay_rate": -poles.real,
        "energy": energy / energy.sum().clamp(min=1e-300),
    }
    order = table_order(poles)
    return pd.DataFrame({name: values[order].cpu().numpy() for name, values in columns.items()})

"""What ``fit`` chose, and how the model did on held-out data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

type Columns = dict[str, list[float]]
"""``horizon``, and the error of each forecaster there."""


@dataclass
class Verdict:
    """The ``reason`` for the form, and held-out ``errors`` or what works them out when asked."""

    reason: str = "The form was given, so nothing was chosen."
    errors: Columns | Callable[[], Columns] = field(default_factory=dict)

    def columns(self) -> Columns:
        """The errors."""
        if callable(self.errors):
            self.errors = self.errors()
        return self.errors

    def table(self) -> DataFrame:
        """The errors, indexed by horizon."""
        import pandas as pd

        columns = self.columns() or {"horizon": [], "model": [], "persistence": []}
        return pd.DataFrame(columns).set_index("horizon")

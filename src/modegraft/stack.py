"""Several hosts of one kind in one model, such as neural ODEs in a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from modegraft.adapter import Adapter, AdapterOptions
from modegraft.errors import InputError
from modegraft.latents import Latents
from modegraft.observability.regularizer import ObservabilityRegularizer
from modegraft.taps import Tap

if TYPE_CHECKING:
    from pandas import DataFrame

COMBINE: dict[str, Callable[[list[float]], float]] = {"penalty": sum, "residual": max}


class Stack(Adapter):
    """Watches each of ``parts``, and marks its latents with its name as their ``source``."""

    def __init__(self, parts: Mapping[str, Adapter], options: AdapterOptions) -> None:
        super().__init__(options.root, options)
        self.parts = dict(parts)

    def watch(self, tap: Tap) -> None:
        for name, part in self.parts.items():
            part.watch(tap.branch(part.host, name))


class StackRegularizer:
    """One regularizer for each host, since each has dynamics and a width of its own."""

    def __init__(self, parts: Mapping[str, ObservabilityRegularizer]) -> None:
        self.parts = dict(parts)

    def update(self, passes: Sequence[Latents]) -> None:
        for part, own in self._shared_out(passes):
            part.update(own)

    def loss(self, passes: Sequence[Latents]) -> Tensor:
        first, *rest = (part.loss(own) for part, own in self._shared_out(passes))
        return sum(rest, first)

    def metrics(self) -> dict[str, float]:
        """Each host's as ``<host>/<name>``. The bare name has the worst, or the total penalty."""
        figures: dict[str, float] = {}
        pooled: dict[str, list[float]] = {}
        for host, part in self.parts.items():
            for name, value in part.metrics().items():
                figures[f"{host}/{name}"] = value
                pooled.setdefault(name, []).append(value)
        return {name: COMBINE.get(name, min)(all_) for name, all_ in pooled.items()} | figures

    def modes(self) -> DataFrame:
        """The modes of every host that has run, by rising frequency, with a column ``host``."""
        import pandas as pd

        tables = [
            part.modes().assign(host=host) for host, part in self.parts.items() if len(part.buffer)
        ]
        tables = tables or [next(iter(self.parts.values())).modes()]
        return pd.concat(tables).sort_values("frequency", kind="stable", ignore_index=True)

    def state_dict(self) -> dict[str, Any]:
        return {host: part.state_dict() for host, part in self.parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if set(state) != set(self.parts):
            raise InputError(
                f"The saved graft has the entries {sorted(state)}, but this one has the hosts "
                f"{sorted(self.parts)}. Attach to the same model, with the same site."
            )
        for host, part in self.parts.items():
            part.load_state_dict(state[host])

    def _shared_out(
        self, passes: Sequence[Latents]
    ) -> Iterator[tuple[ObservabilityRegularizer, list[Latents]]]:
        for host, part in self.parts.items():
            if own := [one for one in passes if one.source == host]:
                yield part, own

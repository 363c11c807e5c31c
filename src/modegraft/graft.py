"""A method attached to a host."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from modegraft.adapter import Adapter
from modegraft.errors import InputError, ModegraftWarning
from modegraft.latents import Latents
from modegraft.observability.regularizer import ObservabilityRegularizer
from modegraft.taps import Tap, evaluating

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_PASSES = 1024


class Regularizer(Protocol):
    """What a graft needs from a method."""

    def update(self, passes: Sequence[Latents]) -> None:
        """Take one step: learn from the latents and advance any schedule."""

    def loss(self, passes: Sequence[Latents]) -> Tensor:
        """The 0-d penalty on the latents."""

    def metrics(self) -> dict[str, float]: ...

    def modes(self) -> DataFrame: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Graft:
    """Records a host's latent states and turns them into a penalty. Made by ``attach``.

    All of its state is kept here, so the host's outputs, class and checkpoint do not change.
    """

    def __init__(self, name: str, adapter: Adapter, regularizer: Regularizer) -> None:
        self.name, self.adapter, self.regularizer = name, adapter, regularizer
        self._passes: deque[Latents] = deque(maxlen=MAX_PASSES)
        self._weights_version = 0
        self._removed = False
        self._tap = Tap(name, adapter.host, adapter.options.root, self._record)
        try:
            adapter.watch(self._tap)
        except BaseException:
            self.remove()
            raise

    def penalty(self, *, update: bool = True) -> Tensor:
        """The 0-d penalty for the training forward passes since the last call.

        Args:
            update: Whether this call is a step. ``False`` freezes the replay buffer, the modes
                and the weight, as a line search or a gradient check needs.
        """
        if self._removed:
            raise InputError("This graft was removed. Call attach again for a new one.")
        self._drop_stale()
        passes = list(self._passes)
        self._passes.clear()
        if not passes:
            warnings.warn(
                f"The {self.name} penalty is 0: {type(self.adapter.host).__name__} has not run "
                "in training mode with gradients enabled since the last penalty().",
                ModegraftWarning,
                stacklevel=2,
            )
            return torch.zeros(())
        if update:
            with evaluating(self.adapter.options.root):
                self.regularizer.update(passes)
        return self.regularizer.loss(passes)

    def metrics(self) -> dict[str, float]:
        """Figures of the latest penalty. Empty before the first."""
        return self.regularizer.metrics()

    def modes(self) -> DataFrame:
        """The Koopman modes of recent latent states, by rising frequency."""
        return self.regularizer.modes()

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write an HTML page of the metrics over training, the spectrum, and what they mean."""
        if not isinstance(self.regularizer, ObservabilityRegularizer):
            raise InputError(f"{self.name!r} has no report. Read its metrics() and modes().")
        from modegraft.reports.graft import write_graft_report

        write_graft_report(Path(path), self.regularizer)
        return Path(path)

    def remove(self) -> None:
        """Take every hook off the host. ``metrics``, ``modes`` and ``report`` stay readable."""
        self._tap.close()
        self._passes.clear()
        self._removed = True

    def _record(self, latents: Latents) -> None:
        self._drop_stale()
        if transition := self.adapter.options.transition:
            latents = replace(latents, transition=transition)
        if latents.states.numel():
            self._passes.append(latents)

    def _drop_stale(self) -> None:
        """Forget passes from before the last optimiser step: their graphs are spent."""
        trained = (p for p in self.adapter.options.root.parameters() if p.requires_grad)
        version = sum(p._version for p in trained)
        if version != self._weights_version:
            self._passes.clear()
            self._weights_version = version

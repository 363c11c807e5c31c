"""A method attached to a host."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from modegraft.adapter import Adapter
from modegraft.errors import InputError, ModegraftWarning
from modegraft.latents import Latents, Transition, joined
from modegraft.observability.regularizer import ObservabilityRegularizer
from modegraft.passes import Passes, line_search
from modegraft.stack import StackRegularizer
from modegraft.taps import Tap, restoring_modes

if TYPE_CHECKING:
    from pandas import DataFrame


_LIVE: WeakSet[Graft] = WeakSet()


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
    It is also a ``regularizer`` for neuraloperator's ``Trainer``.
    """

    def __init__(self, name: str, adapter: Adapter, regularizer: Regularizer) -> None:
        self.name, self.adapter, self.regularizer = name, adapter, regularizer
        self.passes = Passes(adapter.host, adapter.options.root)
        self._search, self._searched = line_search(), object()
        self._loss: Tensor | None = None
        self._removed = False
        self._tap = Tap(name, adapter.host, adapter.options.root, self._record)
        try:
            adapter.watch(self._tap)
        except BaseException:
            self.remove()
            raise
        _LIVE.add(self)

    @staticmethod
    def on(module: nn.Module) -> list[Graft]:
        """The grafts that are attached to ``module`` or to a part of it, by name."""
        parts = set(module.modules())
        return sorted((g for g in _LIVE if g.adapter.host in parts), key=lambda graft: graft.name)

    def penalty(self, *, update: bool = True) -> Tensor:
        """The 0-d penalty for the training forward passes since the last call.

        Args:
            update: Whether this call is a step. ``False`` freezes the replay buffer, the modes
                and the weight, as a gradient check needs. Within one step of LBFGS, only the
                first call is a step.
        """
        if self._removed:
            raise InputError("This graft was removed. Call attach again for a new one.")
        waiting = self.passes.waiting()
        passes = joined(list(waiting))
        waiting.clear()
        if not passes:
            warnings.warn(
                f"The {self.name} penalty is 0: {type(self.adapter.host).__name__} has not run "
                "in training mode with gradients enabled since the last penalty().",
                ModegraftWarning,
                stacklevel=2,
            )
            return torch.zeros(())
        if update and self._search.running is not self._searched:
            self._searched = self._search.running or self._searched
            with torch.no_grad():
                self.regularizer.update(passes)
        return self.regularizer.loss(passes)

    @property
    def loss(self) -> Tensor:
        """The penalty times the batch size, to go with a loss that is summed over the batch.

        Reading it again before another forward pass takes no second step.
        """
        if self._loss is None:
            batch = max((len(one.states) for one in self.passes.waiting()), default=1)
            self._loss = batch * self.penalty()
        return self._loss

    def reset(self) -> None:
        """Begin a batch: forget the forward passes so far."""
        self.passes.waiting().clear()
        self._loss = None

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to resume, as tensors and plain values."""
        return self.regularizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from ``state_dict``."""
        self.regularizer.load_state_dict(state)

    def metrics(self) -> dict[str, float]:
        """Figures of the latest penalty. Empty before the first."""
        return self.regularizer.metrics()

    def modes(self) -> DataFrame:
        """The Koopman modes of recent latent states, by rising frequency."""
        return self.regularizer.modes()

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write an HTML page of the metrics over training, the spectrum, and what they mean."""
        if not isinstance(self.regularizer, ObservabilityRegularizer | StackRegularizer):
            raise InputError(f"{self.name!r} has no report. Read its metrics() and modes().")
        from modegraft.reports.graft import write_graft_report

        write_graft_report(Path(path), self.regularizer)
        return Path(path)

    def remove(self) -> None:
        """Take every hook off the host. ``metrics``, ``modes`` and ``report`` stay readable."""
        _LIVE.discard(self)
        self._tap.close()
        self.passes.close()
        self._loss, self._removed = None, True

    def _record(self, latents: Latents) -> None:
        if transition := self.adapter.options.transition or latents.transition:
            latents = replace(latents, transition=partial(self._aside, transition))
        if latents.states.numel():
            self.passes.add(latents)
            self._loss = None

    def _aside(self, transition: Transition, states: Tensor) -> Tensor:
        """A step that is not recorded, and has neither dropout nor running statistics."""
        root = self.adapter.options.root
        with restoring_modes(root):
            root.eval()
            return transition(states)

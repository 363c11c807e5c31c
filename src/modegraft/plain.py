"""Wrap a module of the user's own that maps a frame to the next."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modegraft.adapter import Adapter, Rollout
from modegraft.errors import InputError
from modegraft.signatures import signature_of
from modegraft.taps import evaluating

PROBE_BATCH = 3


class PlainAdapter(Adapter):
    """Calls the user's whole model on ``(batch, *frame)``, whatever is inside it."""

    def respond(self, frames: Tensor) -> Tensor:
        return self.options.root(frames[:, -1])

    def call(self, rollout: Rollout, *args: Any, **kwargs: Any) -> Any:
        # Other keywords pass, since neuraloperator's Trainer hands a model the whole sample.
        named = signature_of(self.options.root.forward).parameters
        first, *others = [*named] or ["x"]
        if len(args) > 1 or any(kwargs.get(name) is not None for name in others):
            raise InputError(
                "The call has more than the frames, but this model was wrapped as a map from a "
                "frame to the next. Pass the frames alone, and any known forcing as inputs=."
            )
        return super().call(rollout, *args, x=kwargs.get(first, kwargs.get("x")))


def probe(
    module: nn.Module, shape: tuple[int, ...], call: Callable[[Tensor], Any] | None = None
) -> Any:
    """What ``module``, or a ``call`` of it, returns or raises for a batch of ``shape``."""
    like = next(module.parameters(), torch.empty(0))
    given = torch.full((PROBE_BATCH, *shape), 0.1, dtype=like.real.dtype, device=like.device)
    try:
        with evaluating(module), torch.random.fork_rng(devices=[]):
            return (call or module)(given)
    except Exception as error:
        return error


def frame_fault(module: nn.Module, frame: tuple[int, ...]) -> str | None:
    """Why ``module`` is no map from ``(batch, *frame)`` to the same, or ``None`` if it is one."""
    output, shape = probe(module, frame), (PROBE_BATCH, *frame)
    if isinstance(output, Exception):
        return f"on a batch of shape {shape} it raised {type(output).__name__}: {output}"
    got = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    return None if got == shape else f"for a batch of shape {shape} it returned {got}"

"""What autograd and the optimiser say about recorded forward passes."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from modegraft.latents import Latents

MAX_PASSES = 1024


class Passes:
    """The forward passes that await a penalty. Those whose graphs are spent are forgotten.

    A graph is spent once the host's weights change, or a new pass follows a backward pass. The
    second covers fused optimisers, which change weights without a trace.
    """

    def __init__(self, host: nn.Module, root: nn.Module) -> None:
        self._host, self._root = host, root
        self._waiting: deque[Latents] = deque(maxlen=MAX_PASSES)
        self._weights: list[Tensor] | None = None
        self._version = 0
        self._backward: set[bool] = set()
        self._hooks = ExitStack()

    def add(self, latents: Latents) -> None:
        """Keep a new pass."""
        if self._weights is None:
            # Not before the first pass, since lazy modules have no weights until then.
            self._weights = list(self._host.parameters())
            self._watch_backward()
        if self._backward:
            self._backward.clear()
            self._waiting.clear()
        self.waiting().append(latents)

    def waiting(self) -> deque[Latents]:
        """The passes, oldest first."""
        version = sum(weight._version for weight in self._weights or () if weight.requires_grad)
        if version != self._version:
            self._waiting.clear()
            self._version = version
        return self._waiting

    def lead_to(self, loss: Tensor) -> bool:
        """Whether ``loss`` was computed from what one of the passes was."""
        return not set(_nodes(one.states for one in self.waiting())).isdisjoint(_nodes([loss]))

    def close(self) -> None:
        """Forget every pass, and take the hooks off the weights."""
        self._waiting.clear()
        self._hooks.close()

    def _watch_backward(self) -> None:
        """A hook on every weight would cost more than the penalty, so a few stand for all."""
        backward, watched = self._backward, set()
        for module in self._host, self._root:
            weights = [w for w in module.parameters() if w.requires_grad and not is_lazy(w)]
            watched |= {*weights[:1], *weights[-1:]}
        for weight in watched:
            hook = weight.register_post_accumulate_grad_hook(lambda _: backward.add(True))
            self._hooks.callback(hook.remove)


def _nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += [parent for parent, _ in node.next_functions]


class LineSearch(threading.local):
    """Knows of a running LBFGS step, whose many evaluations must see one objective.

    Attributes:
        running: An object that is new for each such step, and ``None`` between them.
    """

    running: object = None

    def begin(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.running = object() if isinstance(optimizer, torch.optim.LBFGS) else None

    def end(self, *_: Any) -> None:
        self.running = None


@cache
def line_search() -> LineSearch:
    """The process's watch on its optimisers, which starts with the first graft."""
    search = LineSearch()
    register_optimizer_step_pre_hook(search.begin)
    register_optimizer_step_post_hook(search.end)
    return search

"""Recognise calls that feed one another, and so form a rollout."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

MAX_NODES = 2048
ROUNDING = 1e-5


class _Call(NamedTuple):
    node: Any
    output: Tensor
    state: Tensor
    following: Tensor | None


class Lineage:
    """The last few calls of a module that takes one step per call."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=8)

    def record(
        self,
        inputs: Iterable[object],
        output: Tensor,
        state: Tensor,
        following: Tensor | None = None,
    ) -> Tensor | None:
        """Remember a call, and return the state of the latest call that it continues.

        A call continues another if one of its inputs was computed from the other's output, or is
        that output detached, or equals the input that the other said would be ``following``.
        """
        earlier = self._continued(list(_tensors(inputs)), state.shape)
        # Holding the output keeps its memory from being reused, so shared storage is no accident.
        self._calls.append(_Call(output.grad_fn, output.detach(), state.detach(), following))
        return None if earlier is None else earlier.state

    def _continued(self, tensors: list[Tensor], shape: tuple[int, ...]) -> _Call | None:
        # A cell's loop, which is short of time, feeds each output straight back.
        latest = self._calls[-1] if self._calls else None
        if latest and latest.node and latest.state.shape == shape:
            for given in tensors:
                if given.grad_fn is latest.node:
                    return latest
        newest_first = [call for call in reversed(self._calls) if call.state.shape == shape]
        reached = _reached(tensors, [call.node for call in newest_first])
        for call in newest_first:
            if call.node in reached or any(_repeats(x, call) for x in tensors):
                return call
        return None


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _repeats(given: Tensor, call: _Call) -> bool:
    if call.following is None or call.following.shape != given.shape:
        return given.is_set_to(call.output)
    return bool((given.detach() - call.following).norm() < ROUNDING * call.following.norm())


def _reached(tensors: list[Tensor], targets: list[Any]) -> set[Any]:
    """Autograd nodes behind ``tensors``, nearest first, until the first target is among them."""
    queue = deque(x.grad_fn for x in tensors if x.grad_fn is not None)
    seen = set(queue)
    while queue and targets and targets[0] not in seen and len(seen) < MAX_NODES:
        node = queue.popleft()
        if node not in targets:
            parents = [p for p, _ in node.next_functions if p is not None and p not in seen]
            seen.update(parents)
            queue.extend(parents)
    return seen

"""Keep the grids that an operator caches during our calls apart from its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class GridCaches:
    """An embedding caches its grid by resolution alone, and ``.to()`` leaves that cache behind.

    So a host that ``wrap`` had called would fail once moved to another device.
    """

    def __init__(self, host: nn.Module) -> None:
        self._embeddings = [part for part in host.modules() if {"_grid", "_res"} <= set(vars(part))]
        self._kind: object = None
        self._ours: list[tuple[Any, Any]] = []

    @contextmanager
    def suiting(self, given: Tensor) -> Iterator[None]:
        """Lend the host grids of the device and dtype of ``given``."""
        if (kind := (given.device, given.dtype)) != self._kind:
            self._kind, self._ours = kind, [(None, None)] * len(self._embeddings)
        theirs = self._exchanged(self._ours)
        try:
            yield
        finally:
            self._ours = self._exchanged(theirs)

    def _exchanged(self, caches: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        held = [(part._grid, part._res) for part in self._embeddings]
        for part, cache in zip(self._embeddings, caches, strict=True):
            part._grid, part._res = cache
        return held

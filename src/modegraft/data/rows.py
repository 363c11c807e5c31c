"""All frames as the rows of one matrix, which may be far larger than memory."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

SMALL = 2**20
BLOCK_VALUES = 2**17


class Moments(NamedTuple):
    """Each column's mean, standard deviation, and greatest distance from the first row."""

    mean: Tensor
    spread: Tensor
    reach: Tensor


class Rows:
    """Trajectories ``(time, *frame)``, one after another. Large ones are not copied."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = [part.reshape(len(part), -1) for part in parts]
        self.shape = sum(map(len, parts)), self.parts[0].shape[1]
        self.small = self.shape[0] * self.shape[1] <= SMALL
        if len(parts) > 1 and (self.small or len({part.dtype for part in parts}) > 1):
            self.parts = [torch.cat(self.parts)]
        self.dtype = self.parts[0].dtype

    def __len__(self) -> int:
        return self.shape[0]

    def head(self, count: int) -> Tensor:
        """The first ``count`` rows."""
        return self.take(torch.arange(min(count, len(self))))

    def take(self, index: Tensor) -> Tensor:
        """The rows at a rising ``index``."""
        ends = torch.tensor([len(part) for part in self.parts]).cumsum(0)
        pieces = index.tensor_split(torch.searchsorted(index, ends[:-1]))
        found = zip(self.parts, pieces, ends, strict=True)
        return torch.cat([part[own - end] for part, own, end in found if len(own)])

    @cached_property
    def moments(self) -> Moments:
        """In float64, from one pass, and safe from underflow in tiny units."""
        first, (count, entries) = self.parts[0][0], self.shape
        sample = self.take(torch.linspace(0, count - 1, min(count, 8)).long())
        size = torch.maximum((sample - first).abs().amax(0), first.abs() * 1e-6)
        size = size.where(size > 0, size.max().clamp(min=1e-18))
        total, squares = (torch.zeros(entries, dtype=torch.float64) for _ in range(2))
        largest, shrink = torch.zeros_like(first), 1 / size
        for columns, block in self._blocks():
            moved = (block - first[columns]).mul_(shrink[columns])
            total[columns] += moved.sum(0)
            squares[columns] += moved.square_().sum(0)
            torch.maximum(largest[columns], moved.amax(0), out=largest[columns])
        spread = ((squares - total.square() / count) / max(count - 1, 1)).clamp(min=0).sqrt()
        return Moments(first + size * total / count, size * spread, size * largest.double().sqrt())

    def times(self, matrix: Tensor) -> Tensor:
        """The centred rows times ``(entries, any)``, in float64."""
        # This way round, BLAS streams through a tall matrix half again as fast.
        (parts, mean), across = self._centred, matrix.T.to(self.dtype).contiguous()
        product = torch.cat([across @ part.T for part in parts], dim=1).T.double()
        return product - across.double() @ mean.double()

    def back(self, matrix: Tensor) -> Tensor:
        """The centred rows' transpose times ``(frames, any)``, in float64."""
        (parts, mean), matrix = self._centred, matrix.to(self.dtype)
        product = matrix.new_zeros(matrix.shape[1], self.shape[1])
        for part, own in zip(parts, matrix.split([len(part) for part in parts]), strict=True):
            product.addmm_(own.T, part)
        return product.double().addr_(matrix.double().sum(0), mean.double(), alpha=-1).T

    @cached_property
    def _centred(self) -> tuple[list[Tensor], Tensor]:
        """The rows, and the mean that is still to be taken off them."""
        mean = self.moments.mean.to(self.dtype)
        return ([self.parts[0] - mean], mean * 0) if self.small else (self.parts, mean)

    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Pieces that fit the processor's cache."""
        width = min(self.shape[1], BLOCK_VALUES // 64)
        for part in self.parts:
            for rows in part.split(BLOCK_VALUES // width):
                for first in range(0, self.shape[1], width):
                    yield slice(first, first + width), rows[:, first : first + width]

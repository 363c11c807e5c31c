"""The processes that train one model together, each on its share of the batch."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """This process among ``size``. The default is a process on its own.

    What ``summed`` and ``gathered`` return is the same on every rank, and so is any loss made of
    it. Its gradient therefore needs no second exchange: each rank takes that of its own share,
    times ``size``, which the averaging of gradients over the ranks divides out again.
    """

    size: int = 1
    rank: int = 0

    @classmethod
    def joined(cls) -> Ranks:
        """The default process group, if one has been started."""
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_world_size(), distributed.get_rank())
        return cls()

    def summed(self, share: Tensor) -> Tensor:
        """The sum of ``share`` over the ranks."""
        if self.size == 1:
            return share
        total = share.detach().clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total + self.size * (share - share.detach()) if share.requires_grad else total

    def gathered(self, rows: Tensor) -> Tensor:
        """Every rank's finite ``(rows, dim)``, one after another. Their numbers may differ."""
        if self.size == 1:
            return rows
        own = [len(rows) * (rank == self.rank) for rank in range(self.size)]
        counts = self.summed(torch.tensor(own, device=rows.device)).tolist()
        around = sum(counts[: self.rank]), sum(counts[self.rank + 1 :])
        return self.summed(torch.nn.functional.pad(rows, (0, 0, *around)))

    def chosen(self, batch: int, each: int, count: int, generator: torch.Generator) -> Tensor:
        """This rank's part of ``count`` items drawn from the whole batch, ``each`` to an example.

        Examples are taken to be dealt to the ranks in turn, as ``DistributedSampler`` deals them,
        so the draw is the one that a single process would make.

        Returns:
            Indices into this rank's ``batch * each`` items.
        """
        whole = self.size * batch * each
        if whole <= count:
            return torch.arange(batch * each)
        # Shuffling all of a large batch would cost more than the few repeats that this allows.
        few = whole <= 8 * count
        drawn = (
            torch.randperm(whole, generator=generator)[:count]
            if few
            else torch.randint(whole, (count,), generator=generator)
        )
        if self.size == 1:
            return drawn
        example = drawn // each
        return (example // self.size * each + drawn % each)[example % self.size == self.rank]

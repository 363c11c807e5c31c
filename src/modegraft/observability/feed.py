"""Keep the encoder in front of a recurrent layer from collapsing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.data_modes import DataModes
from modegraft.observability.default import DefaultForm, Subspace
from modegraft.observability.ranks import Ranks
from modegraft.observability.sampling import Run, Sampler
from modegraft.observability.schedule import Schedule

# Behind a decoder, an encoder may shrink by half as it sheds noise.
SHRUNK = 0.25


@dataclass
class FeedGuard:
    """Gives a learned input the terms of an encoder's output, once it begins to shrink.

    It shrinks where it is the forecast's own target. The recurrent state hides that, by magnifying
    what is left. Behind a decoder the terms would only bias it.
    """

    peak: float = 0.0
    spread: float = 0.0
    active: bool = False
    form: DefaultForm = field(default_factory=DefaultForm)

    @property
    def kept(self) -> float:
        """The latest spread over the greatest so far. It is 1 without a learned input."""
        return self.spread / self.peak if self.peak else 1.0

    def review(self, passes: Sequence[Latents], early: float, sampler: Sampler) -> None:
        """Measure the input, and decide whether it has terms from now on."""
        if not (feeds := _feeds(passes)):
            return
        rows = sampler.rows([Run.of(one) for one in feeds])
        if len(rows) > 1:
            self.spread = float(rows.var(0).mean().sqrt())
            self.peak = max(self.peak, self.spread)
            self.active |= self.spread < SHRUNK * self.peak
        if self.active:
            self.form.review(feeds, early, Subspace(), sampler)

    def terms(self, passes: Sequence[Latents], schedule: Schedule, ranks: Ranks) -> list[Tensor]:
        """The weighted term of this step, if there is one."""
        if not self.active or self.form.idles(schedule) or not (feeds := _feeds(passes)):
            return []
        term = self.form.loss(feeds, schedule, DataModes(None), Subspace(), ranks)
        return [] if term is None else [term]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"form": dict(vars(self.form))}

    @staticmethod
    def restored(state: dict[str, Any]) -> FeedGuard:
        """The inverse of ``state_dict``."""
        return replace(FeedGuard(**state), form=DefaultForm(**state.get("form", {})))


def _feeds(passes: Sequence[Latents]) -> list[Latents]:
    return [Latents(one.feed) for one in passes if one.feed is not None]

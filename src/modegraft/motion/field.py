"""A closed loop of whole frames, so that nothing is lost to the rank of the basis."""

from typing import Any

import torch
from torch import Tensor, nn

from modegraft.coupling.field import FieldLaw
from modegraft.modal.basis import Basis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.motion.base import Parts, Start, norms
from modegraft.motion.loop import ClosedLoop, Step

# A point without weight must still not grow without limit.
LEAST_WEIGHT = 1e-6
TRIM = 4


class FrameLoop(ClosedLoop):
    """The state begins with a standardized frame, whose norm is the one that is limited.

    ``fade`` is the share of the remainder, which the modes leave out, that is left after a step.
    """

    roots: Tensor
    fade: Tensor
    fields = extrapolates = True

    def __init__(
        self, basis: Basis, bottleneck: ModalBottleneck, radius: float, fade: float
    ) -> None:
        super().__init__(bottleneck, radius)
        weights = basis.grid.entry_weights(basis.frame)
        roots = (weights / weights.sum()).clamp(min=LEAST_WEIGHT / len(weights)).sqrt()
        self.register_buffer("roots", roots, persistent=False)
        self.register_buffer("fade", torch.tensor(fade, dtype=torch.float64))

    def frames(self, parts: Parts, start: Start) -> Tensor:
        """The first frames, standardized and complete: ``(batch, k, entries)``."""
        if start.basis is not None:
            return parts.basis.flat(self.completed(parts, start)).double()
        standard = parts.basis.standardize(start.frames).double()
        if start.plain or not (missing := standard.isnan()).any():
            return standard
        return standard.where(~missing, parts.basis.flat(self.completed(parts, start)))

    def completed(self, parts: Parts, start: Start) -> Tensor:
        """The coefficients of first frames that have gaps."""
        return start.completed(parts)

    def size(self, states: Tensor) -> Tensor:
        return torch.linalg.vector_norm(states[..., : len(self.roots)] * self.roots, 2, -1, True)

    def bound(self, parts: Parts, start: Start) -> Tensor:
        """A frame is the mean plus the scaled state, which stays in its ball."""
        basis, (shown, state) = parts.basis, self.begin(parts, start)
        sizes = torch.cat([self.size(shown)[..., 0], self.reach(state)[:, None]], dim=1)
        stretch = (
            basis.scale.max().double() * float(basis.grid.entry_weights(basis.frame).sum()) ** 0.5
        )
        return norms(basis, basis.mean) + stretch * sizes.amax(1)


class FieldLoop(FrameLoop):
    """The basis's part of a frame follows the poles, and the remainder fades.

    A law, a host or both force them. A host comes with a linear ``trim`` of the coefficients, since
    its few linear weights can neither undo the fitted step's sampling error nor hold a rollout to
    the data. If ``truncated``, there is no remainder.
    """

    truncated: Tensor

    def __init__(
        self,
        basis: Basis,
        bottleneck: ModalBottleneck,
        radius: float,
        fade: float,
        coupling: FieldLaw | None = None,
    ) -> None:
        super().__init__(basis, bottleneck, radius, fade)
        self.coupling = coupling
        self.trim = nn.Parameter(torch.zeros(0, 0, dtype=torch.float64))
        self.register_buffer("truncated", torch.tensor(False))

    def begin(self, parts: Parts, start: Start) -> tuple[Tensor, Tensor]:
        frames = self.frames(parts, start)
        if self.truncated:
            frames = parts.basis.flat(parts.basis.project(frames)).double()
        law = self.coupling
        return frames[:, :-1], law.denoised(frames[:, -1]) if law else frames[:, -1]

    def steps(self, parts: Parts) -> tuple[Step, Step]:
        basis, link = parts.basis, parts.link
        law = self.coupling and self.coupling.function(len(parts.bottleneck.input_mean))
        linear, fade = self.linear(parts.bottleneck), float(self.fade)
        fluent, truncated = link is not None and bool(link.fluent), bool(self.truncated)

        if link is not None and not fluent:
            miss = link.gain[0, 0] + 1e-30
            pace = TRIM * miss / max(len(self.trim), 16) / basis.strength.maximum(miss)
            trim = self.trim * pace[:, None]

        def free(state: Tensor, held: Tensor, index: int, trim: Tensor | None = None) -> Tensor:
            now = basis.project(state)
            change = linear(now, held, index).sub(now, alpha=fade)
            return fade * state + basis.flat(change if trim is None else change.addmm(now, trim))

        def forced(state: Tensor, held: Tensor, index: int) -> Tensor:
            if link is None:
                following = law(state, held) if law else free(state, held, index)
            elif fluent:
                following = link.predict(basis, state, parts.bottleneck.step)
            elif law:
                trimmed = basis.flat(basis.project(state) @ trim)
                following = law(state, held) + trimmed + link.push(basis, state)
            else:
                following = free(state, held, index, trim) + link.push(basis, state)
            return basis.flat(basis.project(following)).double() if truncated else following

        return free, forced

    def partway(self, parts: Parts, before: Tensor, after: Tensor, share: Tensor) -> Tensor:
        first, last = parts.basis.project(before), parts.basis.project(after)
        bend = super().partway(parts, first, last, share) - first.lerp(last, share[..., None])
        return before.lerp(after, share[..., None]) + parts.basis.flat(bend)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A state from before there was a remainder goes on without one.
        if f"{prefix}radius" in state and f"{prefix}fade" not in state:
            rank = len(state[f"{prefix}inverse"].T)
            self.trim.data = self.trim.new_zeros(rank, rank)
            earlier = {
                "fade": self.fade * 0,
                "trim": self.trim.data,
                "truncated": torch.tensor(True),
            }
            state |= {prefix + name: value for name, value in earlier.items()}
        super()._load_from_state_dict(state, prefix, *args)

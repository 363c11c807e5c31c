"""Modes driven by a forcing that depends on the state, within a limit on the energy."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.errors import InputError
from modegraft.modal.amplitudes import to_complex, to_real
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.poles import growth, held_response
from modegraft.motion.base import Motion, Parts, Start

type Step = Callable[[Tensor, Tensor, int], Tensor]
"""A state ``(batch, size)``, standardized inputs ``(batch, channels)`` and the step's number."""

ON_GRID = 1e-3
BLOCK = 64
HOSTED_BLOCK = 8
EXCESS_WEIGHT = 1e-2
MAX_STEPS = 100_000_000


class ClosedLoop(Motion):
    """x' = free(x) + forcing(x), scaled back whenever ‖x'‖ would exceed max(radius, ‖x‖).

    So ‖x‖ never exceeds the larger of ``radius`` and its first value, whatever the forcing, and
    inside that ball anything goes. Outside it, the forcing is evaluated on the ball's surface.

    Attributes:
        context: How many of the first frames it reads.
        extrapolates: Whether, outside the ball, the forcing grows in proportion to the state.
            Otherwise it stays as on the surface, and the stable poles take over.
    """

    inverse: Tensor
    radius: Tensor
    context = 1
    extrapolates = False

    def __init__(self, bottleneck: ModalBottleneck, radius: float) -> None:
        super().__init__()
        self.register_buffer(
            "inverse", torch.linalg.pinv(to_real(bottleneck.mixing.detach().conj()))
        )
        self.register_buffer("radius", torch.tensor(radius, dtype=torch.float64))

    @abstractmethod
    def begin(self, parts: Parts, start: Start) -> tuple[Tensor, Tensor]:
        """The features of all first frames but the last, and the state at that one."""

    @abstractmethod
    def steps(self, parts: Parts) -> tuple[Step, Step]:
        """The free step, and the step with its forcing."""

    def size(self, states: Tensor) -> Tensor:
        """The norm that is limited, with a last axis of length 1."""
        return torch.linalg.vector_norm(states, dim=-1, keepdim=True)

    def features(self, parts: Parts, states: Tensor, inputs: Tensor) -> Tensor:
        """What ``(batch, time, size)`` shows, under standardized inputs."""
        return states

    def shown(self, mixing: Tensor) -> Tensor:
        """The bottleneck's shapes, as coefficients of the model's basis."""
        return mixing

    def strain(self, parts: Parts, state: Tensor) -> Tensor:
        """The 0-d penalty of a first state."""
        return self.radius * 0

    def partway(self, parts: Parts, before: Tensor, after: Tensor, share: Tensor) -> Tensor:
        """The state between two steps, under the constant forcing that joins them."""
        bottleneck = parts.bottleneck
        poles = bottleneck.poles()
        first, last = (
            to_complex((x - bottleneck.offset) @ self.inverse.T) for x in (before, after)
        )
        built = held_response(poles, share) / held_response(poles, share.new_ones(()))
        return bottleneck.decode(
            first * growth(poles, share) + (last - first * poles.exp()) * built
        )

    def linear(self, bottleneck: ModalBottleneck) -> Step:
        """The exact step of the poles, on the bottleneck's features."""
        poles, mixing, offset = bottleneck.poles(), bottleneck.mixing, bottleneck.offset
        # Their product would cost more than a short forecast does.
        inward, onward = self.inverse.T, to_real((mixing * poles.exp()).conj()).T
        if not len(bottleneck.gain_parts):
            return lambda state, held, index: offset.addmm((state - offset) @ inward, onward)
        built = to_complex(bottleneck.gain_parts) * held_response(poles, self.radius.new_ones(()))
        gains = to_real(built) @ to_real(mixing.conj()).T
        return lambda state, held, index: offset + (state - offset) @ inward @ onward + held @ gains

    def courses(self, parts: Parts, start: Start, most: int | None = None) -> Iterator[Tensor]:
        """The forcing acts at whole steps, so one time's value does not depend on the others."""
        (shown, state), last = self.begin(parts, start), start.frames.shape[1] - 1
        ticks = start.ticks[:, last:] - start.ticks[:, last, None]
        if (count := int((ticks[:, -1].max() - ON_GRID).ceil())) > MAX_STEPS:
            raise InputError(
                f"t reaches {count:.3g} steps of {parts.bottleneck.step:.3g} ahead, and the limit "
                f"for a closed loop is {MAX_STEPS:,}. Give t in the fitted data's unit."
            )
        inputs = state.new_zeros(len(state), ticks.shape[1], 0)
        held = state.new_zeros(len(state), count, 0)
        if start.inputs is not None:
            inputs = parts.bottleneck.standard_inputs(start.inputs[:, last:])
            held = held_inputs(inputs, ticks, torch.arange(count + 1).to(ticks))
        if last:
            yield shown
        blocks, first, done = self._blocks(parts, state, held), 0, 0
        if len(ticks) > 1:
            blocks = iter([torch.cat([state[:, None], *(b[:, 1:] for b in blocks)], dim=1)])
        for block in blocks:
            end = first + block.shape[1] - 1
            until = (
                int(torch.searchsorted(ticks[0], end + ON_GRID)) if end < count else ticks.shape[1]
            )
            if until > done:
                states = self._sampled(parts, block, ticks[:, done:until] - first)
                yield self.features(parts, states, inputs[:, done:until])
            first, done = end, until

    def limited(
        self, free: Step, forced: Step
    ) -> Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]:
        """The step within the limit. It also returns the share of the state that was kept."""

        def step(state: Tensor, inputs: Tensor, index: int) -> tuple[Tensor, Tensor]:
            share = self.radius / self.size(state).maximum(self.radius)
            near = state * share
            forcing = (forced(near, inputs, index) - free(near, inputs, index)).nan_to_num(0, 0, 0)
            forcing = forcing / share if self.extrapolates else forcing
            return self._scaled(free(state, inputs, index) + forcing, state)

        return step

    def reach(self, state: Tensor) -> Tensor:
        """``(batch,)``, the greatest size that can follow ``state``."""
        return self.size(state)[:, 0].maximum(self.radius)

    def _blocks(self, parts: Parts, state: Tensor, held: Tensor) -> Iterator[Tensor]:
        """The states at whole steps, in runs that each begin with the last of the one before.

        Inside the ball the limit does nothing, so a run is checked once, and redone if it left.
        """
        (free, forced), count = self.steps(parts), held.shape[1]
        inside, careful = bool((self.size(state) <= self.radius).all()), self.limited(free, forced)
        length = HOSTED_BLOCK if parts.link else BLOCK
        excess = [self.strain(parts, state)]

        def limited(state: Tensor, inputs: Tensor, index: int) -> Tensor:
            following, kept = careful(state, inputs, index)
            excess[0] = (
                excess[0] + EXCESS_WEIGHT * kept.clamp(min=1e-30).log().square().mean() / count
            )
            return following

        def run(step: Step, first: int) -> Tensor:
            states = [state]
            for index, inputs in enumerate(held[:, first : first + length].unbind(1), first):
                states.append(step(states[-1], inputs, index))
            return torch.stack(states, dim=1)

        for first in range(0, max(count, 1), length):
            block = run(forced if inside else limited, first)
            within = bool((self.size(block) <= self.radius).all())
            if inside and not within:
                block = run(limited, first)
            inside, state = within, block[:, -1]
            parts.keep(excess[0])
            yield block

    def _sampled(self, parts: Parts, block: Tensor, ticks: Tensor) -> Tensor:
        """A block's states at ``ticks``, which count from its first."""
        whole = (ticks + ON_GRID).floor().long().clamp(max=block.shape[1] - 1)
        rows, share = torch.arange(len(block), device=block.device)[:, None], ticks - whole
        before = block.index_select(1, whole[0]) if len(ticks) == 1 else block[rows, whole]
        if not (between := share > ON_GRID).any():
            return before
        after = block[rows, (whole + 1).clamp(max=block.shape[1] - 1)]
        inner = self._scaled(self.partway(parts, before, after, share), before)[0]
        return inner.where(between[..., None], before)

    def _scaled(self, proposed: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """``proposed`` within the limit that ``state`` sets, and the share of it that is kept."""
        proposed, allowed = proposed.nan_to_num(0, 0, 0), self.size(state).maximum(self.radius)
        share = allowed / self.size(proposed).maximum(allowed)
        return proposed * share, share


def held_inputs(inputs: Tensor, ticks: Tensor, edges: Tensor) -> Tensor:
    """The means between ``edges`` of inputs ``(batch, time, channels)`` that hold between ticks."""
    ticks = torch.cat([ticks, ticks[:, -1:] + 1], dim=1)
    totals = pad((inputs * ticks.diff()[..., None]).cumsum(1), (0, 0, 1, 0))
    return interpolated(totals, ticks, edges).diff(dim=1)


def interpolated(values: Tensor, ticks: Tensor, wanted: Tensor) -> Tensor:
    """``(batch, time, any)`` at the ticks ``wanted``, on straight lines between its own."""
    ticks = ticks.expand(values.shape[0], -1).contiguous()
    wanted = wanted.expand(values.shape[0], -1).contiguous()
    before = (torch.searchsorted(ticks, wanted + ON_GRID) - 1).clamp(min=0)
    after, rows = (before + 1).clamp(max=ticks.shape[1] - 1), torch.arange(values.shape[0])[:, None]
    ahead = (wanted - ticks[rows, before])[..., None]
    share = ahead / (ticks[rows, after] - ticks[rows, before]).clamp(min=ON_GRID)[..., None]
    return values[rows, before].where(
        ahead < ON_GRID, values[rows, before].lerp(values[rows, after], share)
    )

"""The one fitted trajectory, which a forecast without a start continues."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modegraft.errors import InputError
from modegraft.modal.basis import Basis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.precision import Precise
from modegraft.motion.base import Start
from modegraft.motion.loop import ON_GRID


class Record(Precise):
    """Times ``(time,)``, coefficients ``(time, rank)`` and inputs ``(time, channels)``.

    ``remainder`` ``(entries,)`` is what the coefficients leave out of the last standardized frame.
    """

    clock: Tensor
    coefficients: Tensor
    inputs: Tensor
    remainder: Tensor

    def __init__(
        self, clock: Tensor, coefficients: Tensor, inputs: Tensor, remainder: Tensor, step: float
    ) -> None:
        super().__init__()
        self.step = step
        given = {"clock": clock, "coefficients": coefficients, "inputs": inputs}
        for name, value in (given | {"remainder": remainder}).items():
            self.register_buffer(name, value.detach().clone())

    def linear(self, bottleneck: ModalBottleneck, times: Tensor, inputs: Tensor | None) -> Tensor:
        """Coefficients at ``times``, from the amplitudes that best fit the whole record."""
        self._check(times, inputs)
        own, line = self.inputs[None] if self.inputs.numel() else None, self._ticks(self.clock)
        first = bottleneck.encode(self.coefficients[None], line, own)
        if own is None:
            result = bottleneck.decode(bottleneck.advance(first, self._ticks(times)))
        else:
            result = self._forced(bottleneck, first, times, inputs)
        if (misfit := bottleneck.misfit(self.coefficients[None], first, line, own)) is not None:
            result = result + bottleneck.drift(misfit, line, self._ticks(times))
        return result[0]

    def driven(
        self,
        rollout: Callable[[Start], Tensor],
        basis: Basis,
        context: int,
        times: Tensor,
        inputs: Tensor | None,
    ) -> Tensor:
        """Features at ``times``, each driven from the latest ``context`` frames before it.

        Under new ``inputs``, all are driven from the frames before the first.
        """
        self._check(times, inputs)
        latest, last = self._latest(times), len(self.clock) - 1
        inside = int((latest < last).sum()) if inputs is None else 0

        def run(ends: Tensor, times: Tensor, inputs: Tensor | None) -> Tensor:
            wanted = ends[:, None] + torch.arange(1 - context, 1, device=ends.device)
            index = wanted.clamp(min=0)
            frames = (
                basis.flat(self.coefficients[index]) + self.remainder * (index == last)[..., None]
            )
            frames = basis.restore(frames.where(wanted[..., None] >= 0, torch.nan))
            clock = self.clock[index] + (wanted - index) * self.step
            ticks = (
                torch.cat([clock, times.maximum(clock[:, -1:])], dim=1) - clock[:, :1]
            ) / self.step
            later = self.inputs[self._latest(times)] if inputs is None else inputs[None]
            held = torch.cat([self.inputs[index], later], dim=1) if self.inputs.numel() else None
            return rollout(Start(frames, ticks, held))[:, context:].flatten(0, 1)

        results = [run(latest[:inside], times[:inside, None], None)] if inside else []
        if inside < len(times):
            results.append(run(latest[inside, None], times[None, inside:], inputs))
        return torch.cat(results)

    def _forced(
        self, bottleneck: ModalBottleneck, first: Tensor, times: Tensor, inputs: Tensor | None
    ) -> Tensor:
        # The recorded inputs act until the first of the given ones, and else throughout.
        earlier = self.clock < (times[-1] if inputs is None else times[0]) - ON_GRID * self.step
        if inputs is None:
            inputs = self.inputs[self._latest(times)]
        line, order = torch.cat([self.clock[earlier], times]).sort(stable=True)
        held = torch.cat([self.inputs[earlier], inputs])[order][None]
        result = bottleneck.decode(bottleneck.advance(first, self._ticks(line), held), held)
        return result[:, order.argsort()[-len(times) :]]

    def _ticks(self, times: Tensor) -> Tensor:
        return ((times - self.clock[0]) / self.step)[None]

    def _latest(self, times: Tensor) -> Tensor:
        slack = ON_GRID * self.step
        return (torch.searchsorted(self.clock, times + slack, right=True) - 1).clamp(min=0)

    def _check(self, times: Tensor, inputs: Tensor | None) -> None:
        if times[0] < self.clock[0] - self.step / 2:
            raise InputError(
                f"t begins at {float(times[0])}, before the fitted trajectory does at "
                f"{float(self.clock[0])}. Use that clock, or pass start=."
            )
        until = times[-1] if inputs is None else times[0]
        if self.inputs.numel() and until > self.clock[-1] + 1.5 * self.step:
            raise InputError(
                f"The recorded inputs end at t = {float(self.clock[-1])}, and t = {float(until)} "
                "needs more. Pass inputs=, with a t that begins within a step of that time."
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A state from before there was a remainder goes on without one.
        if f"{prefix}clock" in state:
            state.setdefault(f"{prefix}remainder", torch.zeros_like(self.remainder))
        super()._load_from_state_dict(state, prefix, *args)

"""The one fitted trajectory, which a forecast without a start continues."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from modegraft.errors import InputError
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.forcing import ON_GRID


class Record(nn.Module):
    """Times ``(time,)``, coefficients ``(time, rank)`` and inputs ``(time, channels)``."""

    clock: Tensor
    coefficients: Tensor
    inputs: Tensor

    def __init__(self, clock: Tensor, coefficients: Tensor, inputs: Tensor, step: float) -> None:
        super().__init__()
        self.step = step
        for name, value in ("clock", clock), ("coefficients", coefficients), ("inputs", inputs):
            self.register_buffer(name, value.detach().clone())

    def linear(self, bottleneck: ModalBottleneck, times: Tensor, inputs: Tensor | None) -> Tensor:
        """Coefficients at ``times``, from the amplitudes that best fit the whole record."""
        self._check(times)
        own = self.inputs[None] if self.inputs.numel() else None
        first = bottleneck.encode(self.coefficients[None], self._ticks(self.clock), own)
        if own is None:
            result = bottleneck.decode(bottleneck.advance(first, self._ticks(times)))
        else:
            result = self._forced(bottleneck, first, times, inputs)
        if bottleneck.drift.lifetime:
            line = self._ticks(self.clock)
            misfit = self.coefficients - bottleneck.decode(
                bottleneck.advance(first, line, own), own
            )
            result = result + bottleneck.drift(misfit, line, self._ticks(times))
        return result[0]

    def _forced(
        self, bottleneck: ModalBottleneck, first: Tensor, times: Tensor, inputs: Tensor | None
    ) -> Tensor:
        # The recorded inputs act until the first of the given ones, and else throughout.
        until = times[-1] if inputs is None else times[0]
        if until > self.clock[-1] + 1.5 * self.step:
            raise InputError(
                f"The recorded inputs end at t = {float(self.clock[-1])}, and t = {float(until)} "
                "needs more. Pass inputs=, with a t that begins within a step of that time."
            )
        earlier = self.clock < until - ON_GRID * self.step
        if inputs is None:
            inputs = self.inputs[self._latest(times)]
        line, order = torch.cat([self.clock[earlier], times]).sort(stable=True)
        held = torch.cat([self.inputs[earlier], inputs])[order][None]
        result = bottleneck.decode(bottleneck.advance(first, self._ticks(line), held), held)
        return result[:, order.argsort()[-len(times) :]]

    def driven(self, drive: Callable[[Tensor, Tensor], Tensor], times: Tensor) -> Tensor:
        """Coefficients at ``times``, each driven from the latest frame that was observed."""
        self._check(times)
        latest = self._latest(times)
        ahead = ((times - self.clock[latest]) / self.step).clamp(min=0)
        inside, result = latest < len(self.clock) - 1, self.coefficients[latest]
        if inside.any():
            result[inside] = drive(result[inside], ahead[inside, None])[:, 0]
        if not inside.all():
            result[~inside] = drive(self.coefficients[-1:], ahead[None, ~inside])[0]
        return result

    def _ticks(self, times: Tensor) -> Tensor:
        return ((times - self.clock[0]) / self.step)[None]

    def _latest(self, times: Tensor) -> Tensor:
        slack = ON_GRID * self.step
        return (torch.searchsorted(self.clock, times + slack, right=True) - 1).clamp(min=0)

    def _check(self, times: Tensor) -> None:
        if times[0] < self.clock[0] - self.step / 2:
            raise InputError(
                f"t begins at {float(times[0])}, before the fitted trajectory does at "
                f"{float(self.clock[0])}. Use that clock, or pass start=."
            )

"""The model that ``wrap`` and ``fit`` return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from modegraft.data.trajectories import Trajectories, as_times, as_trajectories, is_list
from modegraft.errors import InputError
from modegraft.hosting import HostLink
from modegraft.modal.amplitudes import to_complex
from modegraft.modal.basis import Basis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.forcing import ON_GRID, ClosedLoop
from modegraft.modal.modes import Modes, Series
from modegraft.table import modal_table, table_order
from modegraft.taps import evaluating

if TYPE_CHECKING:
    from pandas import DataFrame

Role = Literal["forcing", "encoder"]

PENALTY_WEIGHT = 1e-2
MAX_HOST_STEPS = 10_000_000


class ModalModel(nn.Module):
    """Damped modes, with a host as their forcing or their encoder, or on their own.

    With a host it is called exactly as the host is.
    """

    clock: Tensor
    fitted: Tensor
    amplitudes: Tensor
    energy: Tensor

    def __init__(
        self,
        basis: Basis,
        bottleneck: ModalBottleneck,
        data: Trajectories,
        series: Series,
        modes: Modes,
    ) -> None:
        super().__init__()
        self.basis, self.bottleneck, self.step = basis, bottleneck, data.step
        self.host: nn.Module | None = None
        self.link: HostLink | None = None
        self.loop: ClosedLoop | None = None
        self._sequences = len(data.times)
        self._penalty: Tensor | None = None
        self.register_buffer("clock", data.times[0].clone())
        self.register_buffer("fitted", series.values[0, : len(self.clock)].clone())
        self.register_buffer("amplitudes", torch.view_as_real(modes.amplitudes[:1].clone()))
        self.register_buffer("energy", modes.energy(series))

    def connect(self, link: HostLink, loop: ClosedLoop | None) -> None:
        """Take in a host: as the forcing of ``loop`` or, without one, as the encoder."""
        self.host, self.link, self.loop = link.adapter.options.root, link, loop

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.link is None:
            raise InputError("This model has no host to be called like. Use forecast(t, start).")
        return self.link.adapter.call(self._continue, *args, **kwargs)

    def trajectory(self, x: Tensor, t_span: Tensor) -> Tensor:
        """Roll ``(batch, *frame)`` out to ``(time, batch, *frame)``, keeping gradients."""
        return self._continue(x, t_span).transpose(0, 1)

    def penalty(self) -> Tensor:
        """The 0-d term to add to a training loss, for the latest forward pass.

        With the host as forcing, it is the energy that had to be scaled away. With the host as
        encoder, it is the distance between the first frame and its reconstruction.
        """
        latest, self._penalty = self._penalty, None
        if latest is None:
            return self.energy.new_zeros((), dtype=torch.float32)
        return (PENALTY_WEIGHT * latest).float()

    def forecast(self, t: Any, start: Any = None) -> Tensor:
        """One frame for each time in ``t``, detached and in the data's units.

        Args:
            t: Rising times, ``(time,)``.
            start: The first k frames ``(k, *frame)``, observed at ``t[:k]``, or a list of such.
                Without it, ``t`` is on the clock of the one fitted trajectory.

        Returns:
            ``(time, *frame)``, or ``(batch, time, *frame)`` for a list of starts.
        """
        times = as_times(t).to(self.clock.device)
        with evaluating(self):
            if start is None:
                return self.basis.frames(self._resume(times))
            starts = as_trajectories("start", start)
            self._check_starts(starts, len(times))
            ticks = ((times - times[0]) / self.step)[None]
            result = self.fitted.new_empty(len(starts), len(times), self.fitted.shape[1])
            for length in {len(frames) for frames in starts}:
                group = [i for i, frames in enumerate(starts) if len(frames) == length]
                frames = torch.stack([starts[i] for i in group]).to(times.device)
                result[group] = self.rollout(frames, ticks.expand(len(group), -1))
            return self.basis.frames(result if is_list(start) else result[0])

    def modes(self) -> DataFrame:
        """The modal table, by rising frequency in cycles per unit of ``t``."""
        return modal_table(self.bottleneck.poles() / self.step, self.energy)

    def shapes(self) -> Tensor:
        """Complex ``(modes, *frame)``, rows as in ``modes()``, in the data's units.

        Each has unit norm under the quadrature weights, and is as nearly real as it can be.
        """
        basis = self.basis
        mixing = self.bottleneck.mixing[:, table_order(self.bottleneck.poles())]
        shapes = mixing.T @ (basis.table * basis.scale[:, None]).T.to(torch.cdouble)
        weights = basis.weights * basis.grid.weights.sum() * len(basis.weights)
        weights = weights / len(basis.grid.weights)
        norm = (shapes.abs().square() * weights).sum(1, keepdim=True).sqrt()
        phase = (shapes.square() * weights).sum(1, keepdim=True).angle() / 2
        shapes = shapes / torch.polar(norm.clamp(min=1e-300), phase)
        return shapes.reshape(len(shapes), *basis.frame).to(basis.table.dtype.to_complex())

    def rollout(self, start: Tensor, ticks: Tensor) -> Tensor:
        """Basis coefficients ``(batch, time, rank)``, with gradients.

        Args:
            start: Frames ``(batch, k, *frame)`` at the first k ticks.
            ticks: ``(batch, time)``, in steps from 0.
        """
        known = start.shape[1]
        standard = self.basis.standardize(start)
        seen = ~standard.isnan()
        observed = self.basis.project(standard.nan_to_num())
        overlap = None if seen.all() else self.basis.overlap(seen)
        if self.loop is not None:
            if overlap is not None:
                observed = self._completed(observed, ticks[:, :known], overlap)
            ahead = self._drive(observed[:, -1], ticks[:, known - 1 :] - ticks[:, known - 1, None])
            return torch.cat([observed[:, :-1], ahead], dim=1)
        amplitudes = self.bottleneck.encode(observed, ticks[:, :known], overlap)
        if self.link is not None:
            first = self.bottleneck.decode(self.bottleneck.advance(amplitudes, ticks[:, :known]))
            # Read backwards, so that the host ends at the time of the amplitudes.
            amplitudes = amplitudes + to_complex(self.link(self.basis, first.flip(1)))
            self._keep((self.bottleneck.decode(amplitudes) - first[:, 0]).square().sum(1).mean())
        return self.bottleneck.decode(self.bottleneck.advance(amplitudes, ticks))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        # neuraloperator adds this entry without a prefix, and a strict load then rejects it.
        state.pop("_metadata", None)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_penalty": None}

    def _continue(self, frame: Tensor, t: Tensor | None) -> Tensor:
        if frame.shape[1:] != self.basis.frame:
            raise InputError(
                f"The input has shape {tuple(frame.shape)}, but this model was built for frames "
                f"of shape {self.basis.frame}. Pass (batch, *frame)."
            )
        times = as_times([0, self.step] if t is None else t).to(frame.device)
        ticks = ((times - times[0]) / self.step).expand(len(frame), -1)
        return self.basis.frames(self.rollout(frame[:, None], ticks)).to(frame.dtype)

    def _drive(self, state: Tensor, ticks: Tensor) -> Tensor:
        link, loop, basis = self.link, self.loop, self.basis
        assert link is not None
        assert loop is not None
        if ticks.max() > MAX_HOST_STEPS:
            raise InputError(
                f"t reaches {float(ticks.max()):.3g} steps of {self.step:.3g} ahead, and the limit "
                f"with a host in the loop is {MAX_HOST_STEPS:,}. Give t in the fitted data's unit."
            )

        def forcing(state: Tensor, free: Tensor) -> Tensor:
            if link.fluent:
                return link.predict(basis, state, self.step) - free
            return link(basis, state[:, None])

        states, excess = loop(self.bottleneck, forcing, state, ticks)
        self._keep(excess)
        if torch.is_grad_enabled():
            link.adapter.observe(basis.expand(states), ticks[0] * self.step)
        return states

    def _completed(self, observed: Tensor, ticks: Tensor, overlap: Tensor) -> Tensor:
        """Coefficients of frames with gaps, leaning on free decay where nothing was seen."""
        free = self.bottleneck.advance(self.bottleneck.encode(observed, ticks, overlap), ticks)
        lean = 1e-3 * torch.eye(overlap.shape[-1], device=overlap.device).double()
        right = observed + self.bottleneck.decode(free) @ lean
        return torch.linalg.solve(overlap + lean, right[..., None])[..., 0]

    def _resume(self, times: Tensor) -> Tensor:
        """Coefficients at ``times`` on the fitted trajectory's clock."""
        if self._sequences > 1:
            raise InputError(
                f"This model was fitted to {self._sequences} trajectories, so t alone names none "
                "of them. Pass start=, the first frames of the one to forecast."
            )
        ticks = (times - self.clock[0]) / self.step
        if ticks[0] < -ON_GRID:
            raise InputError(
                f"t begins at {float(times[0])}, before the fitted trajectory does at "
                f"{float(self.clock[0])}. Use that clock, or pass start=."
            )
        if self.loop is None:
            amplitudes = torch.view_as_complex(self.amplitudes.double())
            return self.bottleneck.decode(self.bottleneck.advance(amplitudes, ticks))[0]
        # A closed loop goes on from the latest frame that was observed.
        latest = torch.searchsorted(self.clock, times + ON_GRID * self.step, right=True) - 1
        ahead = ((times - self.clock[latest]) / self.step).clamp(min=0)
        inside = latest < len(self.clock) - 1
        result = self.fitted[latest]
        if inside.any():
            result[inside] = self._drive(result[inside], ahead[inside, None])[:, 0]
        if not inside.all():
            result[~inside] = self._drive(self.fitted[-1:], ahead[None, ~inside])[0]
        return result

    def _check_starts(self, starts: list[Tensor], times: int) -> None:
        for frames in starts:
            if frames.shape[1:] != self.basis.frame or len(frames) > times:
                raise InputError(
                    f"start has shape {tuple(frames.shape)}. Pass (k, *frame) with frames of shape "
                    f"{self.basis.frame} and k at most {times}, the length of t; one frame needs a "
                    "leading axis, and several starts go in a list."
                )
            if frames.isnan().all():
                raise InputError("start is NaN throughout. Pass at least one observed value.")

    def _keep(self, penalty: Tensor) -> None:
        if torch.is_grad_enabled():
            self._penalty = penalty

"""The model that ``wrap`` and ``fit`` return."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from modegraft.data.arrays import as_inputs, as_times, as_trajectories, is_list
from modegraft.data.labels import Labels
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError
from modegraft.hosting import HostLink
from modegraft.modal.assessment import Assessment
from modegraft.modal.basis import Basis, NetworkBasis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.direct import DirectFit
from modegraft.modal.forcing import ClosedLoop
from modegraft.modal.modes import mode_energy
from modegraft.modal.shapes import normalisers
from modegraft.record import Record
from modegraft.table import modal_table, table_order
from modegraft.taps import evaluating

if TYPE_CHECKING:
    from pandas import DataFrame

ENCODER_FRAMES = 8
PENALTY_WEIGHT = 1e-2
ORTHONORMALITY_WEIGHT = 0.1
MAX_HOST_STEPS = 10_000_000


class ModalModel(nn.Module):
    """Damped modes, with a host as their forcing or their encoder, or on their own.

    With a host it is called exactly as the host is.
    """

    energy: Tensor

    def __init__(self, basis: Basis, bottleneck: ModalBottleneck, assessment: Assessment) -> None:
        super().__init__()
        self.basis, self.bottleneck, self.assessment = basis, bottleneck, assessment
        self.step = bottleneck.step
        self.host: nn.Module | None = None
        self.link: HostLink | None = None
        self.loop: ClosedLoop | None = None
        self.record: Record | None = None
        self.labels = Labels()
        self._penalty: Tensor | None = None
        self.register_buffer("energy", torch.zeros(len(assessment.notes), dtype=torch.float64))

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
        encoder, it is the first frame's distance from its reconstruction. In the reference form,
        it is the shapes' departure from orthonormality.
        """
        latest, self._penalty = self._penalty, None
        if isinstance(self.basis, NetworkBasis):
            return ORTHONORMALITY_WEIGHT * self.basis.orthonormality()
        return (
            self.energy.new_zeros(()).float() if latest is None else PENALTY_WEIGHT * latest.float()
        )

    def forecast(self, t: Any, start: Any = None, coords: Any = None, inputs: Any = None) -> Any:
        """One frame for each time in ``t``, detached and in the data's units.

        Args:
            t: Rising times, ``(time,)``.
            start: The first k frames ``(k, *frame)``, observed at ``t[:k]``, or a list of such.
                Without it, ``t`` is on the clock of the one fitted trajectory.
            coords: Other points to forecast at. ``start`` is on the fitted points or, if its
                shape says so, on these.
            inputs: Known forcing ``(time, channels)``, or one for each start.

        Returns:
            ``(time, *frame)``, or ``(batch, time, *frame)`` for a list of starts.
        """
        times = as_times(self.labels.clock(t)).to(self.energy.device)
        starts = None if start is None else as_trajectories("start", self.labels.plain(start))
        forcing = self._read_inputs(inputs, len(times), starts)
        with evaluating(self):
            target = self.basis if coords is None else self.basis.at(coords)
            if starts is None:
                resumed = self._resume(times, None if forcing is None else forcing[0])
                return self.labels.dress(target.frames(resumed), t, coords)
            source = target if starts[0].shape[1:] != self.basis.frame else self.basis
            _check_starts(starts, source.frame, len(times))
            ticks = ((times - times[0]) / self.step)[None]
            result = times.new_empty(len(starts), len(times), len(self.basis.strength))
            for length in {len(frames) for frames in starts}:
                group = [i for i, frames in enumerate(starts) if len(frames) == length]
                frames = torch.stack([starts[i] for i in group]).to(times.device)
                drive = None if forcing is None else forcing[group]
                result[group] = self.rollout(frames, ticks, drive, source)
            result = target.frames(result if is_list(start) else result[0])
            return self.labels.dress(result, t, coords)

    def modes(self) -> DataFrame:
        """The modal table, by rising frequency in cycles per unit of ``t``."""
        poles, errors = self.bottleneck.poles().cpu(), self.assessment.errors
        return modal_table(
            poles / self.step, self.energy, errors=errors / self.step, notes=self.assessment.notes
        )

    @torch.no_grad()
    def shapes(self, coords: Any = None) -> Any:
        """Complex ``(modes, *frame)``, rows as in ``modes()``, on the fitted points or ``coords``.

        Each has unit norm under the quadrature weights, and is as nearly real as it can be.
        """
        mixing = self.bottleneck.mixing[:, table_order(self.bottleneck.poles())]
        weights = self.basis.grid.entry_weights(self.basis.frame).to(mixing.device)
        factors = normalisers(self.basis.shapes(mixing), weights)
        target = self.basis if coords is None else self.basis.at(coords)
        shapes = target.shapes(mixing * factors).where(~target.mean.isnan(), torch.nan)
        shapes = shapes.reshape(len(shapes), *target.frame).to(target.mean.dtype.to_complex())
        return self.labels.dress_shapes(shapes, coords)

    def rollout(
        self, start: Tensor, ticks: Tensor, inputs: Tensor | None = None, basis: Basis | None = None
    ) -> Tensor:
        """Basis coefficients ``(batch, time, rank)``, with gradients.

        Args:
            start: Frames ``(batch, k, *frame)`` at the first k ticks.
            ticks: ``(batch, time)`` or ``(1, time)``, in steps from 0.
            inputs: ``(batch, time, channels)``.
            basis: On the points of ``start``, if they are not the fitted ones.
        """
        basis, bottleneck, known = basis or self.basis, self.bottleneck, start.shape[1]
        standard = basis.standardize(start)
        seen = ~standard.isnan()
        observed = basis.project(standard.nan_to_num())
        orthonormal = basis is self.basis and (seen | (basis.weights == 0)).all()
        overlap = None if orthonormal else basis.overlap(seen)
        if self.loop is not None:
            if overlap is not None:
                observed = self._completed(observed, ticks[:, :known], overlap)
            ahead = ticks[:, known - 1 :] - ticks[:, known - 1, None]
            return torch.cat([observed[:, :-1], self._drive(observed[:, -1], ahead)], dim=1)
        if self.link is None:
            return bottleneck.rollout(observed, ticks, inputs, overlap)
        opening = ticks[:, :known]
        whole = observed if overlap is None else self._completed(observed, opening, overlap)
        # The host reads backwards, so that it ends at the time of the amplitudes.
        guess = self.link(self.basis, whole[:, :ENCODER_FRAMES].flip(1))
        first = bottleneck.encode(observed, opening, overlap=overlap, guess=guess)
        self._keep((bottleneck.decode(first) - whole[:, 0]).square().sum(1).mean())
        return bottleneck.decode(bottleneck.advance(first, ticks))

    @torch.no_grad()
    def remember(self, data: Trajectories, found: DirectFit | None = None) -> None:
        """Note each mode's energy in the data and, if there is only one, the trajectory."""
        if found is None:
            sequences = [
                self.basis.project(self.basis.standardize(x).nan_to_num()) for x in data.values
            ]
            ticks = [((t - t[0]) / self.step)[None] for t in data.times]
            pairs = zip(sequences, ticks, strict=True)
            histories = torch.cat([self.bottleneck.amplitudes(x[None], t)[0] for x, t in pairs])
        else:
            sequences, histories = [*found.series.values], found.modes.histories(found.series)
        shapes = self.basis.shapes(self.bottleneck.mixing) * self.basis.weights.sqrt()
        # Channels count equally whatever their units, but plain sensors count by their size.
        if self.basis.grid.coords is not None or not self.basis.grid.axes:
            shapes = shapes / self.basis.scale
        self.energy = mode_energy(histories, shapes.T)
        if len(sequences) == 1:
            self.record = Record(data.times[0], sequences[0], data.inputs[0], self.step)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        # neuraloperator adds this entry without a prefix, and a strict load then rejects it.
        state.pop("_metadata", None)
        return state

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_penalty": None}

    def _continue(self, frame: Tensor, t: Tensor | None) -> Tensor:
        if frame.shape[1:] != self.basis.frame or not frame.numel() or frame.isinf().any():
            raise InputError(
                f"The input has shape {tuple(frame.shape)} or is infinite. Pass finite (batch, "
                f"*frame), with frames of shape {self.basis.frame} as in the data."
            )
        self._read_inputs(None, 0, [frame])
        times = as_times([0, self.step] if t is None else t).to(frame.device)
        ticks = ((times - times[0]) / self.step)[None]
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

        states, excess = loop(self.bottleneck, forcing, state, ticks.expand(len(state), -1))
        self._keep(excess)
        if torch.is_grad_enabled():
            link.adapter.observe(basis.expand(states), ticks[0] * self.step)
        return states

    def _completed(self, observed: Tensor, ticks: Tensor, overlap: Tensor) -> Tensor:
        """Coefficients of frames with gaps, leaning on free decay where nothing was seen."""
        free = self.bottleneck.decode(self.bottleneck.amplitudes(observed, ticks, None, overlap))
        lean = 1e-3 * torch.eye(overlap.shape[-1], device=overlap.device).double()
        return torch.linalg.solve(overlap + lean, (observed + free @ lean)[..., None])[..., 0]

    def _resume(self, times: Tensor, inputs: Tensor | None) -> Tensor:
        if self.record is None:
            raise InputError(
                "This model was fitted to several trajectories, or to bursts that do not join up, "
                "so t alone names none of them. Pass start=, the first frames of one."
            )
        if self.loop is not None:
            return self.record.driven(self._drive, times)
        return self.record.linear(self.bottleneck, times, inputs)

    def _read_inputs(self, inputs: Any, times: int, starts: list[Tensor] | None) -> Tensor | None:
        channels, given = len(self.bottleneck.input_mean), None
        if inputs is not None:
            given = torch.stack(as_inputs(inputs, [times] * len(starts or [None])))
        elif starts is None:
            return None
        if (count := 0 if given is None else given.shape[2]) != channels:
            raise InputError(
                f"This model was fitted with {channels} channels of inputs, and got {count}. "
                "Pass forecast the same channels as inputs=, with one row for each time."
            )
        return None if given is None else given.to(self.energy.device)

    def _keep(self, penalty: Tensor) -> None:
        if torch.is_grad_enabled():
            self._penalty = penalty


def _check_starts(starts: list[Tensor], frame: tuple[int, ...], times: int) -> None:
    for frames in starts:
        if frames.shape[1:] != frame or len(frames) > times:
            raise InputError(
                f"start has shape {tuple(frames.shape)}. Pass (k, *frame) with frames of shape "
                f"{frame} and k at most {times}, the length of t. One frame needs a leading axis, "
                "and several starts go in a list."
            )
        if frames.isnan().all():
            raise InputError("start is NaN throughout. Pass at least one observed value.")

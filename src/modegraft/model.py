"""The model that ``wrap`` and ``fit`` return."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from modegraft.adapter import Adapter
from modegraft.checkpoints import Checkpointable
from modegraft.data.arrays import as_times, is_list
from modegraft.data.labels import Labels
from modegraft.data.lattice import Lattice
from modegraft.errors import InputError
from modegraft.hosting import HostLink
from modegraft.modal.assessment import Assessment
from modegraft.modal.basis import Basis, NetworkBasis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.shapes import normalisers
from modegraft.motion.base import Motion, Parts, Start
from modegraft.motion.free import FreeDecay
from modegraft.motion.loop import ClosedLoop
from modegraft.points import Places
from modegraft.record import Record
from modegraft.request import Reader, read_inputs
from modegraft.table import modal_table, table_order
from modegraft.taps import evaluating
from modegraft.verdict import Verdict

if TYPE_CHECKING:
    from numpy import ndarray
    from pandas import DataFrame
    from scipy.signal import StateSpace
    from torch.export import ExportedProgram

ORTHONORMALITY_WEIGHT = 0.1
STREAM_FRAMES = 64
FREE_DECAY = FreeDecay()


class ModalModel(Checkpointable):
    """Damped modes: on their own, forced by a coupling or a host, or with a host as their encoder.

    With a host it is called exactly as the host is. Known inputs go in as ``inputs=``, either
    ``(batch, channels)`` or ``(batch, time, channels)``.
    """

    energy: Tensor

    def __init__(self, basis: Basis, bottleneck: ModalBottleneck, assessment: Assessment) -> None:
        super().__init__()
        self.basis, self.bottleneck, self.assessment = basis, bottleneck, assessment
        self.step = bottleneck.step
        self.host: nn.Module | None = None
        self.adapter: Adapter | None = None
        self.link: HostLink | None = None
        self.loop: ClosedLoop | None = None
        self.record: Record | None = None
        self.lattice: Lattice | None = None
        self.labels, self.verdict = Labels(), Verdict()
        self._penalty: Tensor | None = None
        self._batch = 1
        self.register_buffer("energy", torch.zeros(len(assessment.notes), dtype=torch.float64))

    @property
    def form(self) -> str:
        """``"free"``, ``"coupling"``, ``"host"`` or ``"reference"``, as in ``fit``."""
        if isinstance(self.basis, NetworkBasis):
            return "reference"
        return "host" if self.link else "coupling" if self.loop else "free"

    @property
    def choice(self) -> str:
        """Which form was chosen, and why."""
        return self.verdict.reason

    def forward(self, *args: Any, inputs: Tensor | None = None, **kwargs: Any) -> Any:
        if self.adapter is None:
            raise InputError("This model has no host to be called like. Use forecast(t, start).")
        return self.adapter.call(partial(self._continue, inputs=inputs), *args, **kwargs)

    def trajectory(self, x: Tensor, t_span: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Roll ``(batch, *frame)`` out to ``(time, batch, *frame)``, keeping gradients."""
        rollout = partial(self._continue, inputs=inputs)
        if self.adapter is None:
            return rollout(x, t_span).transpose(0, 1)
        return self.adapter.trajectory(rollout, x, t_span)

    def penalty(self) -> Tensor:
        """The 0-d term to add to a training loss, for the latest forward pass.

        In a closed loop, it is the energy that had to be scaled away. Where the host encodes, it
        holds the first frame's distance from its reconstruction. In the reference form, it is the
        shapes' departure from orthonormality.
        """
        latest = self._latest_penalty()
        self.reset()
        return latest

    @property
    def loss(self) -> Tensor:
        """The penalty times the batch size, as ``neuralop.Trainer`` reads a ``regularizer``."""
        return self._batch * self._latest_penalty()

    def reset(self) -> None:
        """Begin a batch: forget the latest penalty."""
        self._penalty = None

    def forecast(self, t: Any, start: Any = None, coords: Any = None, inputs: Any = None) -> Any:
        """One frame for each time in ``t``, detached and in the data's units.

        Args:
            t: Rising times, ``(time,)``.
            start: The first k frames ``(k, *frame)``, observed at ``t[:k]``, or a list of such.
                Without it, ``t`` is on the clock of the one fitted trajectory. With an operator as
                host, they may have another resolution, which the forecast then has too.
            coords: Other points to forecast at. ``start`` is on the fitted points or, if its
                shape says so, on these.
            inputs: Known forcing ``(time, channels)``, or one for each start.

        Returns:
            ``(time, *frame)``, or ``(batch, time, *frame)`` for a list of starts.
        """
        reader, times = self._reader, as_times(self.labels.clock(t))
        reader.places.check_size(len(times) * (len(start) if is_list(start) else 1), coords)
        with self._resting():
            if start is None:
                decode = reader.places.decoder(coords, self.basis.frame)
                features = self._resume(times.to(self.energy.device), inputs)[None]
            else:
                given = reader.starts(t, start, coords, inputs, times)
                decode = reader.places.decoder(coords, given.frame)
                features = given.each(self.rollout)
            frames = decode(features)
        frames = frames if is_list(start) else frames[0]
        return self.labels.dress(frames, t, coords, self.basis.grid.axes)

    def stream(self, t: Any, start: Any, coords: Any = None, inputs: Any = None) -> Iterator[Any]:
        """The frames of ``forecast`` one time after another, in memory that does not grow.

        Each is ``(*frame)``, or ``(batch, *frame)`` for a list of starts of one length.
        """
        given = self._reader.starts(t, start, coords, inputs)
        decode = self._reader.places.decoder(coords, given.frame)
        if len(given.groups) > 1:
            raise InputError("The starts differ in length. Stream each of them on its own.")
        courses = self.motion.courses(self.parts, given.groups[0], STREAM_FRAMES)

        def frames(done: int = 0) -> Iterator[Any]:
            while True:
                with self._resting():
                    if (features := next(courses, None)) is None:
                        return
                    run, count = decode(features), features.shape[1]
                run = run if is_list(start) else run[0]
                run = self.labels.dress(run, t[done : done + count], coords, self.basis.grid.axes)
                yield from (run[:, i] if is_list(start) else run[i] for i in range(count))
                done += count

        return frames()

    def bound(self, start: Any, t: Any = None, inputs: Any = None) -> Any:
        """An upper limit, for all time, on a forecast's norm under the quadrature weights.

        Args:
            start: As in ``forecast``.
            t: The forecast's times. By default the first frames are one fitted step apart.
            inputs: The forecast's, if the model has any. The limit holds for all later inputs
                that stay as near their fitted mean as these do.

        Returns:
            A float, or ``(batch,)`` for a list of starts.
        """
        given = self._reader.starts(t, start, None, inputs)
        with self._resting():
            # The margin is for the rounding of the forecast.
            limits = (1 + 1e-5) * given.each(partial(self.motion.bound, self.parts))
        return limits if is_list(start) else float(limits)

    def modes(self) -> DataFrame:
        """The modal table, by rising frequency in cycles per unit of ``t``."""
        poles, errors = self.bottleneck.poles().cpu(), self.assessment.errors
        table = modal_table(
            poles / self.step, self.energy, errors=errors / self.step, notes=self.assessment.notes
        )
        table.attrs["time_unit"] = self.labels.time_unit
        return table

    @torch.no_grad()
    def shapes(self, coords: Any = None) -> Any:
        """Complex ``(modes, *frame)``, rows as in ``modes()``, on the fitted points or ``coords``.

        Each has unit norm under the quadrature weights, and is as nearly real as it can be.
        """
        mixing = self.mixing[:, table_order(self.bottleneck.poles())]
        weights = self.basis.grid.entry_weights(self.basis.frame).to(mixing.device)
        factors = normalisers(self.basis.shapes(mixing), weights)
        target = self.basis if coords is None else self.basis.at(coords)
        shapes = target.shapes(mixing * factors).where(~target.mean.isnan(), torch.nan)
        shapes = shapes.reshape(len(shapes), *target.frame).to(target.mean.dtype.to_complex())
        return self.labels.dress_shapes(shapes, coords, self.basis.grid.axes)

    def held_out(self) -> DataFrame:
        """Errors on held-out data, relative to its variation, by horizon in units of ``t``.

        The columns are ``model``, ``persistence`` and, if the host forecast on its own when it was
        given, ``host``. It is empty after ``wrap``, and if the data was too short to share.
        """
        return self.verdict.table()

    def report(self, path: str | Path) -> None:
        """Write one self-contained HTML page on the fit."""
        from modegraft.reports.fit import write_report

        write_report(self, path)

    def save(self, path: str | Path) -> None:
        """Write the model, and the weights of a host that it uses, for ``modegraft.load``."""
        from modegraft.storage.file import save

        save(self, path)

    def state_space(
        self, start: Any = None, t: Any = None, inputs: Any = None
    ) -> tuple[StateSpace, ndarray]:
        """A linear model as a continuous ``scipy.signal.StateSpace``, and a state for it.

        Its outputs are the flattened frame. Its inputs are the model's, and then a constant 1 that
        carries the static field. The state is the one at the first frame of ``start``, or else 0.
        The arguments are those of ``bound``.
        """
        from modegraft.export import state_space

        if is_list(start):
            raise InputError("start is a list. Pass the first frames of one trajectory.")
        given = None if start is None else self._reader.starts(t, start, None, inputs).groups[0]
        return state_space(self, given)

    def export(self, frames: int, known: int = 1) -> ExportedProgram:
        """A model without a host, through ``torch.export``.

        The program maps ``(batch, known, *frame)``, and inputs ``(batch, frames, channels)`` if
        there are any, to ``(batch, frames, *frame)``, one fitted step apart.
        """
        from modegraft.export import exported

        return exported(self, frames, known)

    @property
    def motion(self) -> Motion:
        """What leads from the first frames to the later ones."""
        return self.loop or FREE_DECAY

    @property
    def parts(self) -> Parts:
        """What the motion works with."""
        return Parts(self.basis, self.bottleneck, self.link, self._keep)

    @property
    def mixing(self) -> Tensor:
        """The modes' shapes as coefficients of the basis, complex ``(rank, modes)``."""
        return self.loop.shown(self.bottleneck.mixing) if self.loop else self.bottleneck.mixing

    def rollout(self, start: Start) -> Tensor:
        """The motion's features ``(batch, time, any)``, with gradients."""
        runs = list(self.motion.courses(self.parts, start))
        features = runs[0] if len(runs) == 1 else torch.cat(runs, dim=1)
        if self.loop and self.link and torch.is_grad_enabled():
            frames = self.motion.standard(self.basis, features).unflatten(
                2, self.basis.frame or (1,)
            )
            self.link.adapter.observe(frames, start.ticks[0] * self.step)
        return features

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """The rank and the number of modes come from a fit, so a state may bring its own."""
        own, saved = (
            self.state_dict(prefix=prefix, keep_vars=True),
            state.get(f"{prefix}basis.mean"),
        )
        if saved is not None and saved.shape == self.basis.mean.shape:
            for name in own.keys() & state.keys():
                if not name.startswith(f"{prefix}host.") and own[name].shape != state[name].shape:
                    own[name].data = own[name].new_zeros(state[name].shape)
        if len(self.energy) != len(self.assessment.notes):
            self.assessment = Assessment.unknown(len(self.energy))
        super()._load_from_state_dict(state, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_penalty": None}

    def _repr_html_(self) -> str:
        from modegraft.reports.notebook import model_html

        return model_html(self)

    @property
    def _reader(self) -> Reader:
        places = Places(self.basis, self.lattice, self.adapter, self.motion.fields)
        channels, stepwise = (
            len(self.bottleneck.input_mean),
            self.loop is not None and self.loop.context == 1,
        )
        return Reader(places, self.labels, self.step, channels, stepwise)

    def _resting(self) -> AbstractContextManager[Any]:
        """No gradients, and no training behaviour in a host that runs."""
        return evaluating(self) if self.link else torch.no_grad()

    def _continue(
        self,
        frame: Tensor,
        t: Tensor | int | None,
        earlier: Tensor | None = None,
        inputs: Tensor | None = None,
    ) -> Tensor:
        reader, before = self._reader, 0 if earlier is None else earlier.shape[1]
        features = self.rollout(reader.call(frame, t, earlier, inputs))[:, before:]
        self._batch = len(frame)
        return reader.places.decoder(None, tuple(frame.shape[1:]))(features).to(frame.dtype)

    def _resume(self, times: Tensor, inputs: Any) -> Tensor:
        if self.record is None:
            raise InputError(
                "This model was fitted to several trajectories, or to bursts that do not join up, "
                "so t alone names none of them. Pass start=, the first frames of one."
            )
        channels = 0 if inputs is None else len(self.bottleneck.input_mean)
        given = read_inputs(inputs, channels, len(times), 1)
        forcing = None if given is None else given[0].to(times.device)
        if self.loop is None:
            return self.record.linear(self.bottleneck, times, forcing)
        return self.record.driven(self.rollout, self.basis, self.loop.context, times, forcing)

    def _latest_penalty(self) -> Tensor:
        if isinstance(self.basis, NetworkBasis):
            return ORTHONORMALITY_WEIGHT * self.basis.orthonormality()
        return (self.energy.new_zeros(()) if self._penalty is None else self._penalty).float()

    def _keep(self, penalty: Tensor) -> None:
        if torch.is_grad_enabled():
            self._penalty = penalty

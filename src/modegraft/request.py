"""What a user asks of a model, checked and turned into starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modegraft.data.arrays import as_inputs, as_times, as_trajectories
from modegraft.data.labels import Labels
from modegraft.data.trajectories import observed_frames
from modegraft.errors import InputError
from modegraft.motion.base import Start
from modegraft.points import Places


@dataclass(frozen=True)
class Starts:
    """Starts in ``groups`` of one length, their places in the user's list, and a frame's shape."""

    groups: list[Start]
    order: list[int]
    frame: tuple[int, ...]

    def each(self, work: Callable[[Start], Tensor]) -> Tensor:
        """The results ``(batch, ...)`` of all groups, in the user's order."""
        results = [work(group) for group in self.groups]
        if len(results) == 1:
            return results[0]
        return torch.cat(results)[torch.tensor(self.order).argsort()]


@dataclass(frozen=True)
class Reader:
    """For a model with these places and labels, time ``step`` and ``channels`` of inputs.

    A ``stepwise`` model goes on from the last frame of a start, which must show something.
    """

    places: Places
    labels: Labels
    step: float
    channels: int
    stepwise: bool

    def starts(
        self, t: Any, start: Any, coords: Any, inputs: Any, times: Tensor | None = None
    ) -> Starts:
        """From the arguments of ``forecast``. ``times`` is ``t``, if that has been read already."""
        given, device = (
            as_trajectories("start", self.labels.plain(start, t)),
            self.places.basis.mean.device,
        )
        if t is None:
            lengths = map(len, given if inputs is None else as_trajectories("inputs", inputs))
            times = self.step * torch.arange(max(lengths)).double()
        elif times is None:
            times = as_times(self.labels.clock(t))
        forcing = read_inputs(inputs, self.channels, len(times), len(given))
        if self.stepwise:
            given = [_without_blank_end(one) if one.shape[0] > 1 else one for one in given]
        ticks, order, groups = ((times - times[0]) / self.step)[None].to(device), [], []
        for length in sorted({len(frames) for frames in given}):
            members = [i for i, frames in enumerate(given) if len(frames) == length]
            stacked = torch.stack([given[i] for i in members]).to(device)
            frames, basis = self.places.read(stacked, coords)
            _check_starts(stacked, len(times))
            held = None if forcing is None else forcing[members].to(device)
            groups.append(Start(frames, ticks, held, basis))
            order += members
        return Starts(groups, order, tuple(given[0].shape[1:]))

    def call(
        self, frame: Tensor, t: Tensor | int | None, earlier: Tensor | None, inputs: Tensor | None
    ) -> Start:
        """From the arguments of an adapter's ``Rollout``, and the call's ``inputs``."""
        if not frame.numel() or frame.isinf().any():
            raise InputError(
                f"The input has shape {tuple(frame.shape)} or is infinite. Pass finite (batch, "
                f"*frame), with frames of shape {self.places.basis.frame} as in the data."
            )
        if isinstance(t, int | None):
            ticks = torch.arange((t or 1) + 1, dtype=torch.float64, device=frame.device)
        else:
            times = as_times(t).to(frame.device)
            ticks = (times - times[0]) / self.step
        frames = frame[:, None]
        if earlier is not None:
            frames = torch.cat([earlier, frames], dim=1)
            ticks = torch.cat([torch.arange(earlier.shape[1]).to(ticks), ticks + earlier.shape[1]])
        _check_channels(0 if inputs is None else inputs.shape[-1], self.channels)
        if inputs is not None:
            if inputs.shape[:-1] not in ((len(frame),), (len(frame), len(ticks))):
                raise InputError(
                    f"inputs has shape {tuple(inputs.shape)}. Pass ({len(frame)}, channels) or "
                    f"({len(frame)}, {len(ticks)}, channels)."
                )
            inputs = inputs.reshape(len(frame), -1, self.channels).expand(-1, len(ticks), -1)
        return Start(self.places.read(frames, None)[0], ticks[None], inputs)


def read_inputs(inputs: Any, channels: int, times: int, starts: int) -> Tensor | None:
    """``(starts, time, channels)``, or ``None`` for a model without inputs."""
    given = None if inputs is None else torch.stack(as_inputs(inputs, [times] * starts))
    _check_channels(0 if given is None else given.shape[2], channels)
    return given


def _check_channels(given: int, channels: int) -> None:
    """Raise unless as many inputs are given as were fitted."""
    if given != channels:
        raise InputError(
            f"This model was fitted with {channels} channels of inputs, and got {given}. "
            "Pass the same channels as inputs=, with one row for each time."
        )


def _without_blank_end(frames: Tensor) -> Tensor:
    seen = observed_frames(frames).nonzero()
    return frames[: int(seen[-1]) + 1] if len(seen) else frames


def _check_starts(starts: Tensor, times: int) -> None:
    if starts.shape[1] > times:
        raise InputError(
            f"start has shape {tuple(starts.shape[1:])}. Pass (k, *frame) with k at most {times}, "
            "the length of t. One frame needs a leading axis, and several starts go in a list."
        )
    if starts.isnan().flatten(1).all(1).any():
        raise InputError("start is NaN throughout. Pass at least one observed value.")

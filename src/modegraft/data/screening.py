"""Find what a linear fit cannot use: a quiet lead-in, glitches, or too plain an input."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from modegraft.data.rows import Rows
from modegraft.data.trajectories import MIN_FRAMES, Trajectories
from modegraft.errors import InputError

ONSET_RATIO = 8
GLITCH_RATIO = 10
CHECKED_SENSORS = 256


def screened(data: Trajectories) -> tuple[Trajectories, list[str]]:
    """The data without lead-ins and glitches, and a message for each kind that was left out."""
    if data.inputs[0].numel():
        _check_excitation(data)
        return data, []
    values, times = list(data.values), list(data.times)
    found: dict[str, str] = {}
    for index, (frames, t) in enumerate(zip(data.values, data.times, strict=True)):
        name = f"values[{index}]" if len(values) > 1 else "values"
        rows = frames.reshape(len(frames), -1)
        if len(wild := _glitches(rows, data.rows if len(values) == 1 and data.complete else None)):
            rows = rows.index_put(tuple(wild.T), rows.new_tensor(torch.nan))
            found["glitch"] = (
                f"{name} has a lone value far beyond all others at t = {float(t[wild[0, 0]]):g}. "
                "Such values are taken as not observed."
            )
        if first := _onset(rows):
            found["lead-in"] = (
                f"{name} is at rest until it is set moving, so it is fitted from t = "
                f"{float(t[first]):g} on. To model the excitation, pass it as inputs=."
            )
        values[index], times[index] = rows.reshape(frames.shape)[first:], t[first:]
    inputs = [t[:, None][:, :0] for t in times]
    kept = replace(data, values=values, times=times, inputs=inputs) if found else data
    return kept, [*found.values()]


def _onset(rows: Tensor) -> int:
    """The first frame after a flat stretch that ends abruptly, or 0."""
    rows = rows[:, :: max(rows.shape[1] // CHECKED_SENSORS, 1)].double()
    # In units of their usual change from frame to frame, the clearest sensors count most.
    moved = ((rows - rows[0]) / rows.diff(dim=0).abs().nanmean(0).clamp(min=1e-300)).square()
    moved = moved.nanmean(1).nan_to_num()
    moved = (moved / moved.mean().clamp(min=1e-300)).sqrt()
    first = torch.arange(3, max(min(len(rows) // 2, len(rows) - 2 * MIN_FRAMES), 3))
    ahead = (first // 2).clamp(min=3)
    logs = moved.clamp(min=1e-9).log().cumsum(0)
    typical = ((logs[first + ahead - 1] - logs[first - 1]) / ahead).exp()
    # A few frames around a turning point look flat too.
    ratio = torch.where(first < 6, ONSET_RATIO**2, ONSET_RATIO)
    abrupt = typical > ratio * moved.cummax(0).values[first - 1].clamp(min=1e-3)
    return int(first[abrupt].max()) + 1 if abrupt.any() and not _swells(rows, moved) else 0


def _swells(rows: Tensor, moved: Tensor) -> bool:
    """Whether the motion builds up like an instability: it swings, and doubles at an even pace."""
    reached = moved.cummax(0).values
    marks = torch.searchsorted(reached, reached[-1] / reached.new_tensor([16, 8, 4, 2]))
    doublings = marks.diff()
    if doublings.min() < max(3, int(doublings[-1]) / 3):
        return False
    rise = rows[marks[1] : marks[3]] - rows[0]
    return bool(rise.square().nanmean(0).nansum() > 2 * rise.nanmean(0).square().nansum())


def _glitches(rows: Tensor, complete: Rows | None) -> Tensor:
    """Indices ``(any, 2)`` of the rare lone values that dwarf the rest of their sensor's."""
    if len(rows) < 20:
        return torch.zeros(0, 2, dtype=torch.long)
    _, spread, reach = (
        complete or Rows([rows.nan_to_num() if rows.sum().isnan() else rows])
    ).moments
    suspects = (reach > 0.45 * len(rows) ** 0.5 * spread).nonzero()[:, 0]
    size = (rows[:, suspects] - rows[:, suspects].nanmedian(0).values).abs().nan_to_num().T
    if not size.numel():
        return suspects.new_zeros(0, 2)
    nearby = max_pool1d(pad(size, (4, 4)), 4, 1)
    lone = size > GLITCH_RATIO * torch.maximum(nearby[:, :-5], nearby[:, 5:])
    rest = size.masked_fill(lone, 0).amax(1, keepdim=True)
    # The first frame may hold a mode that is gone by the second.
    lone[:, 0] = False
    wild = (lone & (size > GLITCH_RATIO * rest) & (rest > 0)).nonzero()
    rare = len(wild) <= max(len(rows) // 100, 1)
    return torch.stack([wild[:, 1], suspects[wild[:, 0]]], dim=1)[: len(wild) if rare else 0]


def _check_excitation(data: Trajectories) -> None:
    """Raise for an input that is one sinusoid or a ramp, which shows the response at one pole."""
    mean, spread = data.input_units
    if (shortest := min(map(len, data.inputs))) < 8:
        return
    plain = torch.ones_like(mean, dtype=torch.bool)
    # The long lag tells slow sinusoids apart. The short one sees a blow or step near the start.
    for lag in {1, max(shortest // 23, 1)}:
        windows = torch.cat([((f - mean) / spread).unfold(0, 3 * lag + 1, 1) for f in data.inputs])
        windows = windows[..., ::lag].transpose(0, 1)
        power = torch.linalg.svdvals(windows - windows.mean(1, keepdim=True))
        plain &= power[:, 2] < 1e-5 * power[:, 0]
    if plain.any():
        raise InputError(
            f"Channel {int(plain.int().argmax())} of inputs is a single sinusoid or a ramp, or "
            "changes only in the first or last frames. That cannot show how the system answers "
            "any other input. Record a blow, a step, a sweep or noise, with a few frames before it."
        )

"""How the user's data was given, so that results come back in the same form."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegraft.data.arrays import is_list
from modegraft.data.dates import as_stamps, calendar_of, origin_of, seconds
from modegraft.data.template import (
    Template,
    aligned,
    dressed,
    is_instance,
    is_xarray,
    template_of,
    time_dimension,
)
from modegraft.errors import InputError


@dataclass(frozen=True)
class Labels:
    """Every field is plain JSON, because it is saved with the model.

    Attributes:
        complex: Frames are complex. Inside, they have a last axis of real and imaginary parts.
        time_unit: ``"s"`` for dates and durations, and else the ``units`` attribute of ``t``.
        origin: If ``t`` was dates, the one at which the model's clock reads 0.
        calendar: Their calendar.
        sensors: If ``values`` was a pandas table, the names of its columns.
        template: If ``values`` was an xarray, its names and coordinates.
    """

    complex: bool = False
    time_unit: str = ""
    origin: str | None = None
    calendar: str | None = None
    sensors: list[str] | None = None
    template: Template | None = None

    @staticmethod
    def read(values: Any, t: Any) -> tuple[Labels, Any, Any]:
        """The labels of one trajectory or a list of them, then plain values and plain times.

        Values that are opened lazily stay so, unless they are complex.
        """
        if t is None or isinstance(t, str):
            values, t = _with_own_times(values, t)
        else:
            values = _without_times(values, t)
        series = values if is_list(values) else [values]
        first, times = series[0], t[0] if is_list(t) else t
        fields: dict[str, Any] = {"complex": any(map(_is_complex, series))}
        if (stamps := as_stamps(times)) is None:
            fields["time_unit"] = str(getattr(times, "attrs", {}).get("units", ""))
        elif calendar := calendar_of(stamps):
            fields |= {"time_unit": "s", "origin": origin_of(stamps), "calendar": calendar}
        else:
            fields["time_unit"] = "s"
        if is_instance(first, "pandas", "DataFrame"):
            fields["sensors"] = [str(name) for name in first.columns]
        elif is_xarray(first) and first.ndim:
            own = [dim for dim in getattr(times, "dims", ()) if dim in first.dims]
            time = own[0] if own else time_dimension(first) or first.dims[0]
            fields["template"] = template_of(first, time)
        labels = Labels(**fields)
        times = [labels.clock(one) for one in t] if is_list(t) else labels.clock(t)
        return labels, labels.plain(values), times

    def plain(self, frames: Any, t: Any = None) -> Any:
        """Frames, or a list of such, as the real arrays that the model works on.

        Args:
            frames: With their sensors in any order, if they are labelled.
            t: The times of a forecast that starts from them.
        """
        if is_list(frames):
            return [self.plain(one) for one in frames]
        if is_xarray(frames) and self.template:
            frames = aligned(frames, self.template)
            if self.origin and t is not None and frames.dims[0] in frames.coords:
                self._check_opening(frames[frames.dims[0]], t)
        elif self.sensors and is_instance(frames, "pandas", "DataFrame"):
            frames = frames.rename(columns=str)
            if frames.columns.is_unique and set(self.sensors) <= set(frames.columns):
                frames = frames[self.sensors]
        if not self.complex:
            return frames
        given = torch.as_tensor(frames if isinstance(frames, Tensor) else np.array(frames))
        return torch.view_as_real((given if given.is_complex() else given + 0j).resolve_conj())

    def clock(self, t: Any) -> Any:
        """A forecast's times, as numbers on the fitted data's clock."""
        if (stamps := as_stamps(t)) is None:
            if self.origin:
                raise InputError(
                    "t is not dates, but this model was fitted to dates. Pass dates, or durations "
                    f"since {self.origin}."
                )
            return t
        calendar = calendar_of(stamps)
        if self.time_unit != "s" or calendar not in (None, self.calendar):
            kind = "durations" if calendar is None else f"dates of the {calendar} calendar"
            fitted = f"the {self.calendar} calendar" if self.calendar else "times without a date"
            raise InputError(f"t is {kind}, but this model was fitted to {fitted}. Pass the same.")
        return seconds(stamps, self.origin)

    def dress(self, frames: Tensor, t: Any, coords: Any, axes: Sequence[int]) -> Any:
        """A forecast ``([batch,] time, *frame)`` for the user's ``t`` and ``coords``.

        ``axes`` are those of a fitted frame that run over points.
        """
        frames = torch.view_as_complex(frames.contiguous()) if self.complex else frames
        if self.template is None:
            return frames
        time, *frame = self.template["dims"]
        batched = frames.ndim > 1 + len(frame) + (coords is not None) * (1 - len(axes))
        times = as_stamps(t)
        if times is None:
            times = np.asarray(t.detach().cpu() if isinstance(t, Tensor) else t)
        leading = ({"batch": None} if batched else {}) | {time: times.reshape(-1)}
        return dressed(frames, self.template, leading, coords, axes)

    def dress_shapes(self, shapes: Tensor, coords: Any, axes: Sequence[int]) -> Any:
        """Mode shapes ``(modes, *frame)`` for the user's ``coords``."""
        if self.template is None:
            return shapes
        template = self.template | {"dims": self.template["dims"] + ["part"] * self.complex}
        return dressed(shapes, template, {"mode": np.arange(len(shapes))}, coords, axes)

    def _check_opening(self, observed: Any, t: Any) -> None:
        """A start from the wrong dates would put every forecast on the wrong date."""
        own, asked = as_stamps(observed), as_stamps(t)
        if own is None or asked is None or None in (calendar_of(own), calendar_of(asked)):
            return
        count = min(len(own), len(asked))
        if not np.allclose(self.clock(own[:count]), self.clock(asked[:count]), rtol=0, atol=1e-6):
            raise InputError(
                f"start is dated {own[0]} to {own[-1]}, but t begins with {asked[0]} to "
                f"{asked[count - 1]}. Begin t with the dates of start."
            )


def _with_own_times(values: Any, name: str | None) -> tuple[Any, Any]:
    """Labelled values, and the times that they carry under ``name`` or as their index."""
    if is_list(values):
        pairs = [_with_own_times(one, name) for one in values]
        return [one for one, _ in pairs], [times for _, times in pairs]
    known = []
    if is_xarray(values):
        known = [*values.coords]
        if (found := name or time_dimension(values)) in known:
            return values, values[found]
    elif is_instance(values, "pandas", "DataFrame"):
        known = [*values.columns]
        if name in known:
            return values.drop(columns=name), values[name]
        if name in (None, values.index.name) and (name or as_stamps(values.index) is not None):
            return values, values.index
    if isinstance(values, str | PathLike):
        raise InputError(f"values is {values!r}. Pass an array, or run: modegraft fit {values}")
    choice = f", or the name of the time among {known[:12]}" if known else ""
    raise InputError(f"t is {name!r}, and values has no such times. Pass one per frame{choice}.")


def _without_times(values: Any, t: Any) -> Any:
    """Tables without the column that ``t`` was taken from, which is no sensor."""
    if is_list(values):
        clocks = t if is_list(t) and len(t) == len(values) else [t] * len(values)
        return [_without_times(*pair) for pair in zip(values, clocks, strict=True)]
    if not is_instance(values, "pandas", "DataFrame") or is_list(t):
        return values
    times = np.asarray(t.detach().cpu() if isinstance(t, Tensor) else t)
    return values.loc[:, [not np.array_equal(column, times) for _, column in values.items()]]


def _is_complex(given: Any) -> bool:
    if isinstance(given, Tensor):
        return given.is_complex()
    return getattr(getattr(given, "dtype", None), "kind", "") == "c"

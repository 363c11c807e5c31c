"""Dates and durations, from NumPy, pandas, xarray, cftime or the standard library, as seconds."""

from datetime import date, timedelta
from typing import Any

import numpy as np
from torch import Tensor

from modegraft.errors import InputError

GREGORIAN = "proleptic_gregorian"
SECOND = np.timedelta64(1, "s")


def as_stamps(t: Any) -> np.ndarray | None:
    """``t`` as datetime64 in UTC, timedelta64 or cftime dates. ``None`` if it is none of these."""
    if isinstance(t, Tensor) or (isinstance(t, list | tuple) and t and isinstance(t[0], Tensor)):
        return None
    try:
        stamps = np.asarray(t)
    except ValueError:
        return None
    if stamps.dtype.kind not in "mMO" or not stamps.size:
        return None
    if stamps.dtype.kind != "O":
        return stamps
    import pandas as pd

    first = stamps.flat[0]
    try:
        if isinstance(first, pd.Period):
            return pd.PeriodIndex(stamps).to_timestamp().to_numpy()
        if isinstance(first, date):
            return pd.to_datetime(stamps, utc=True).tz_convert(None).to_numpy()
        if isinstance(first, timedelta):
            return pd.to_timedelta(stamps).to_numpy()
    except (TypeError, ValueError) as error:
        raise InputError(f"t begins with {first!r}. Pass (time,), all of one kind.") from error
    return stamps if hasattr(first, "calendar") else None


def calendar_of(stamps: np.ndarray) -> str | None:
    """The calendar's name in the CF conventions, or ``None`` for durations."""
    if stamps.dtype.kind == "O":
        return stamps.flat[0].calendar
    return GREGORIAN if stamps.dtype.kind == "M" else None


def origin_of(stamps: np.ndarray) -> str:
    """The first date, to the second, in ISO 8601."""
    if stamps.dtype.kind == "O":
        return stamps.flat[0].replace(microsecond=0).isoformat()
    return str(stamps.flat[0].astype("datetime64[s]"))


def seconds(stamps: np.ndarray, origin: str | None) -> np.ndarray:
    """Durations in seconds, or dates in seconds since ``origin``, in float64."""
    if stamps.dtype.kind == "O":
        import cftime

        return np.asarray(cftime.date2num(stamps, f"seconds since {origin}"), dtype=float)
    if stamps.dtype.kind == "m":
        monthly = np.datetime_data(stamps.dtype)[0] in ("M", "Y")
        return (stamps.astype("timedelta64[s]") if monthly else stamps) / SECOND
    # Nanoseconds overflow after 292 years, so whole seconds are counted apart.
    whole = stamps.astype("datetime64[s]")
    return (whole - np.datetime64(origin)) / SECOND + (stamps - whole) / SECOND

"""What the user asks of a file, and what is found in it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from modegraft.errors import InputError


@dataclass(frozen=True)
class Choices:
    """The options of ``modegraft fit`` that say how to read its file."""

    values: Sequence[str] = ()
    time: str | None = None
    dt: float | None = None
    time_axis: int | None = None
    batch_axis: int | None = None
    coords: Sequence[str] = ()
    weights: str | None = None
    inputs: Sequence[str] = ()
    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None

    def __post_init__(self) -> None:
        if self.dt is not None and not 0 < self.dt < math.inf:
            raise InputError(f"--dt is {self.dt}. Pass the time between frames, above 0.")
        if self.dt is not None and self.time is not None:
            raise InputError("--time and --dt both give the times. Pass one of them.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal is {self.decimal!r}. Pass '.' or ','.")
        names = [*self.values, *self.inputs, *self.coords, *filter(None, [self.time, self.weights])]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{repeated[0]!r} is named twice. Give it one role.")

    def refuse(self, kind: str, *options: str) -> None:
        """Raise if any of ``options`` was given, which this ``kind`` of file has no use for."""
        for option in options:
            if getattr(self, option) != getattr(Choices, option):
                raise InputError(f"--{option.replace('_', '-')} does not apply to {kind}.")


@dataclass(frozen=True)
class Recording:
    """Arguments for ``fit``, and for each what was taken from the file, in words."""

    arguments: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)

    def add(self, argument: str, value: Any, source: str) -> None:
        self.arguments[argument], self.sources[argument] = value, source


def leaf(name: str) -> str:
    """A name without its group or struct, in lower case."""
    return re.split(r"[/.]", name)[-1].lower()


def listed(names: Sequence[str], most: int = 12) -> str:
    """Names in quotes, so that none can pass for a part of the message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def check_known(option: str, names: Sequence[str], known: Sequence[str]) -> None:
    """Raise unless the file has all ``names``."""
    for name in names:
        if name not in known:
            raise InputError(f"{option} is {name!r}, but the file has {listed(known, 40)}.")

"""Evenly spaced points: frames as fields on them, continued past their ends, or resampled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from modegraft.data.grid import Grid

MIN_POINTS = 8
MAX_AXES = 3
# A joint is smooth if it bends no more than this many times what the inner points do.
ROUGH = 3
WALLS = (0, 0), (0.5, 0.5), (0, 1), (1, 1)
# In cells.
SLACK = 0.1


class Mirror(NamedTuple):
    """How an axis continues: where its two walls lie, in cells outside its end points.

    Attributes:
        low: 0, 0.5 or 1.
        high: The same.
        signs: For each channel, 1 if it has no slope at the walls, and -1 if it is 0 there.
    """

    low: float
    high: float
    signs: tuple[int, ...]

    def extend(self, fields: Tensor, axis: int, axes: int) -> Tensor:
        """One period of ``(..., channels, *space)``, along a negative ``axis`` of ``axes``."""
        size = fields.shape[axis]
        inner = fields.narrow(axis, int(self.low == 0), size - (self.low == 0) - (self.high == 0))
        image = inner.flip(axis) * fields.new_tensor(self.signs)[:, *[None] * axes]
        wall = torch.zeros_like(fields.narrow(axis, 0, 1))
        return torch.cat(
            [fields, *[wall] * (self.high == 1), image, *[wall] * (self.low == 1)], axis
        )


@dataclass(frozen=True)
class Lattice:
    """The points of a frame that is laid out as (channels, *space, more channels).

    Attributes:
        frame: The shape of a frame.
        before: The number of channels before the points.
        space: The number of points along each axis.
        origin: The first point.
        spacing: Along each axis.
        periodic: Whether the data joins up smoothly across each axis's ends.
        walls: For each axis, ``low`` and ``high`` of a ``Mirror`` if the data plainly shows them.
    """

    frame: tuple[int, ...]
    before: int
    space: tuple[int, ...]
    origin: tuple[float, ...]
    spacing: tuple[float, ...]
    periodic: tuple[bool, ...]
    walls: tuple[Sequence[float], ...] = ()

    @staticmethod
    def find(grid: Grid, frames: Tensor) -> Lattice | None:
        """The lattice of complete ``frames``, if their points form one.

        Without coordinates, the long axes of a frame are taken for space.
        """
        frame = tuple(frames.shape[1:])
        if grid.coords is None:
            axes = [axis for axis in grid.axes if frame[axis] >= MIN_POINTS]
            if not axes or axes[-1] - axes[0] >= len(axes):
                return None
            before, lines = (
                math.prod(frame[: axes[0]]),
                [torch.arange(frame[a]).double() for a in axes],
            )
        else:
            before, lines = grid.layout(frame)[0], _lines(grid.coords)
        if not 0 < len(lines) <= MAX_AXES or min(map(len, lines)) < MIN_POINTS:
            return None
        origin, spacing = zip(*((float(x[0]), float(x.diff().mean())) for x in lines), strict=True)
        found = Lattice(frame, before, tuple(map(len, lines)), origin, spacing, ())
        fields = found.fields(frames)
        periodic = tuple(_joins_up(fields, axis) for axis in found.axes)
        walls = (() if periodic[axis] else _walls(fields, axis) for axis in found.axes)
        return replace(found, periodic=periodic, walls=tuple(walls))

    @property
    def axes(self) -> range:
        """The space axes of fields, counted from the end."""
        return range(-len(self.space), 0)

    def fields(self, frames: Tensor) -> Tensor:
        """``(batch, ...)``, flat or not, as ``(batch, channels, *space)``."""
        split = frames.reshape(frames.shape[0], self.before, math.prod(self.space), -1)
        return split.mT.reshape(frames.shape[0], -1, *self.space)

    def flat(self, fields: Tensor) -> Tensor:
        """``(batch, channels, *any points)`` as ``(batch, entries)``, in a frame's order."""
        return fields.flatten(2).unflatten(1, (self.before, -1)).mT.flatten(1)

    def mirrors(self, fields: Tensor) -> list[Mirror | None]:
        """What continues each axis most smoothly, which is nothing for a periodic one."""
        return [
            None
            if periodic
            else min((_mirror(fields, axis, *w) for w in WALLS), key=itemgetter(0))[1]
            for axis, periodic in zip(self.axes, self.periodic, strict=True)
        ]

    def resized(self, frames: Tensor, space: tuple[int, ...]) -> Tensor:
        """Frames on ``space`` points over the same box, as ``(batch, entries)``."""
        fields = self.fields(frames)
        for axis, size in zip(self.axes, space, strict=True):
            low, high = self._margins(axis, size)
            cell = (self.space[axis] - 1 + low + high) / (size - 1 + low + high)
            places = (torch.arange(size).double() + low) * cell - low
            fields = (fields.movedim(axis, -1) @ self._shares(axis, places).to(fields)).movedim(
                -1, axis
            )
        return self.flat(fields)

    def at(self, frames: Tensor, coords: Tensor) -> Tensor:
        """Frames at ``coords`` ``(points, dim)``, as ``(batch, entries)``."""
        fields, parts, places = self.fields(frames), [], self._places(coords)
        for some in places.split(max(10**7 * self.space[-1] // fields.numel(), 1)):
            values = fields @ self._shares(-1, some[:, -1]).to(fields)
            for axis in reversed(self.axes[:-1]):
                values = (values * self._shares(axis, some[:, axis]).to(fields)).sum(-2)
            parts.append(values)
        return self.flat(torch.cat(parts, dim=-1))

    def past_a_wall(self, coords: Tensor) -> Tensor:
        """Which of ``coords`` ``(points, dim)`` lie beyond one of the ``walls``."""
        places, past = self._places(coords), torch.zeros(len(coords), dtype=torch.bool)
        for column, size, walls in zip(places.T, self.space, self.walls, strict=False):
            if walls:
                past |= (column < -walls[0] - SLACK) | (column > size - 1 + walls[1] + SLACK)
        return past

    def _places(self, coords: Tensor) -> Tensor:
        return (coords - coords.new_tensor(self.origin)) / coords.new_tensor(self.spacing)

    def _margins(self, axis: int, size: int) -> Sequence[float]:
        """How many cells the box reaches past the end points, here and on ``size`` points."""
        if self.walls and self.walls[axis]:
            return self.walls[axis]
        # Counts such as 33 and 129 are of grids that include both ends.
        few, many = sorted((self.space[axis], size))
        return (0, 0) if not self.periodic[axis] and not (many - 1) % (few - 1) else (0, 1)

    def _shares(self, axis: int, places: Tensor) -> Tensor:
        """What each point of an axis adds at ``places``, in cells: ``(points, places)``."""
        from scipy.interpolate import CubicSpline

        points = torch.arange(size := self.space[axis]).double()
        if not self.periodic[axis]:
            return torch.tensor(
                CubicSpline(points.numpy(), torch.eye(size).numpy())(places.numpy())
            ).T
        apart = ((places - points[:, None]) / size + 0.5) % 1 - 0.5
        kernel = torch.sinc(size * apart) / torch.sinc(apart)
        return kernel if size % 2 else kernel * (math.pi * apart).cos()


def _lines(coords: Tensor) -> list[Tensor]:
    """The evenly spaced lines whose product, in order, is ``coords``. Empty if there are none."""
    lines, block = [], len(coords)
    for column in coords.T:
        moved = (column[:block] - column[0]).abs() > 1e-6 * (column.max() - column.min())
        stride = int(moved.int().argmax())
        if not stride:
            return []
        lines.append(column[:block:stride])
        block = stride
    even = [torch.linspace(line[0], line[-1], len(line), dtype=line.dtype) for line in lines]
    if math.prod(map(len, even)) != len(coords):
        return []
    cell = torch.stack([line.diff().mean().abs() for line in even])
    apart = (torch.cartesian_prod(*even).reshape(coords.shape) - coords).abs()
    return even if (apart <= 1e-2 * cell).all() else []


def _bends(fields: Tensor, axis: int) -> Tensor:
    """The mean square fourth difference around one period: ``(frames, channels, places)``."""
    around = torch.cat([fields, fields.narrow(axis, 0, 4)], dim=axis).diff(4, axis)
    return around.square().movedim(axis, 2)[..., None].flatten(3).mean(3)


def _joins_up(fields: Tensor, axis: int) -> bool:
    """Whether most frames are smooth across the ends. In some, a front may happen to lie there."""
    bends = _bends(fields, axis)
    smooth = bends[..., -4:].amax(2) <= ROUGH * bends[..., :-4].amax(2)
    return bool((smooth.double().mean(0) > 0.5).all())


def _walls(fields: Tensor, axis: int) -> tuple[float, ...]:
    """Where the walls lie, if just one of ``WALLS`` continues the fields smoothly."""
    mirrors = (_mirror(fields, axis, *walls)[1] for walls in WALLS)
    smooth = [
        m for m in mirrors if _is_smooth(fields, m.extend(fields, axis, fields.ndim - 2), axis)
    ]
    return smooth[0][:2] if len(smooth) == 1 else ()


def _is_smooth(fields: Tensor, period: Tensor, axis: int) -> bool:
    inner, every = _bends(fields, axis)[..., :-4].mean(0), _bends(period, axis).mean(0)
    return bool((every.amax(1) <= ROUGH * inner.amax(1)).all())


def _mirror(fields: Tensor, axis: int, low: float, high: float) -> tuple[float, Mirror]:
    """How rough the period is with the better sign for each channel, and that mirror."""
    plain = (Mirror(low, high, (sign,) * fields.shape[1]) for sign in (1, -1))
    even, odd = (
        _bends(one.extend(fields, axis, fields.ndim - 2), axis).sum((0, 2)) for one in plain
    )
    signs = tuple(torch.where(odd < even, -1, 1).tolist())
    return float(even.minimum(odd).log().sum()), Mirror(low, high, signs)

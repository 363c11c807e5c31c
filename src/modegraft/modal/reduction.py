"""Scale frames, and find the few directions in which they vary."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.data.grid import Grid
from modegraft.data.rows import Rows
from modegraft.modal.basis import Basis

ALWAYS_KEPT = 8
LONG_RECORD = 128
NOISE_FRAMES = 256
MANY_SENSORS = 1024
FIRST_SKETCH = 24
SPARE = 6
MAX_ROUNDS = 3


def principal_basis(
    rows: Rows,
    frame: tuple[int, ...],
    grid: Grid,
    weights: Tensor,
    scale: Tensor,
    most: int,
    tolerance: float,
) -> tuple[Basis, Tensor]:
    """The leading directions under the weights, without the trailing ones that are noise.

    Args:
        rows: The frames.
        frame: The shape of a frame.
        grid: Its points.
        weights: ``(entries,)``.
        scale: ``(entries,)``.
        most: A limit on the rank.
        tolerance: Directions weaker than this share of the strongest are dropped.

    Returns:
        The basis, and the frames' coefficients ``(frames, rank)``.
    """
    weights, limit = weights / weights.sum(), min(most + 8, *rows.shape)
    size = limit if rows.small else min(FIRST_SKETCH, limit)
    exact = rows.small and min(rows.shape) <= 2 * size
    courses = _exact(rows, weights.sqrt() / scale) if exact else _sketch(rows, weights, scale, size)
    rounds = 0
    while True:
        table = _orthonormal(rows.back(courses).div_(scale[:, None]), weights, tolerance / 10)
        coefficients = rows.times(table * (weights / scale)[:, None])
        tried = courses.shape[1]
        courses, strength, turn = torch.linalg.svd(coefficients, full_matrices=False)
        signal, tail = (
            _signal(strength, courses, tried, rows.shape[1] > 10 * len(rows), tolerance),
            strength[-SPARE:],
        )
        rounds += 1
        # Noise has a flat spectrum, so a tail that still falls holds more signal.
        if len(strength) == size < limit and (signal[-SPARE:].any() or tail[-1] < 0.8 * tail[0]):
            size, rounds = min(3 * size, limit), 0
            courses = _sketch(rows, weights, scale, size)
        elif (
            exact
            or len(strength) < tried
            or rounds == MAX_ROUNDS
            or (strength[signal] > 5 * tail[-1]).all()
        ):
            break
    # Among far more entries than frames, noise's strongest directions are loud and hide nothing.
    kept = 1 if rows.shape[1] > 2 * len(rows) >= 2 * LONG_RECORD else ALWAYS_KEPT
    signal[:kept] = strength[:kept] > tolerance * strength[0]
    rank = min(int(signal.nonzero().max()) + 1, most)
    mean, typical = rows.moments.mean.to(rows.dtype), strength[:rank] / len(rows) ** 0.5
    basis = Basis(frame, grid, mean, scale, weights, table @ turn[:rank].T, typical)
    return basis, coefficients @ turn[:rank].T


def channel_scale(rows: Rows, weights: Tensor, layout: tuple[int, int, int]) -> Tensor:
    """Each channel's standard deviation in time, as one value per entry."""
    weights = weights.reshape(layout) / weights.reshape(layout).sum(1, keepdim=True).clamp(1e-300)
    spread = (rows.moments.spread.reshape(layout).square() * weights).sum(1, keepdim=True).sqrt()
    level = rows.head(1).abs().reshape(layout).amax(1, keepdim=True)
    return _unless_constant(spread, spread, level, rows.dtype).expand(layout).flatten()


def sensor_scale(rows: Rows, unbroken: int) -> Tensor:
    """Each sensor's noise level, which weighs sensors rightly whatever their units.

    Args:
        rows: The frames.
        unbroken: How many of the first frames follow one another evenly, with nothing filled in.
    """
    spread, few = rows.moments.spread, NOISE_FRAMES // 4
    # Without a long run the spectrum's floor is signal, and shows only gross differences.
    frames, ratio = (unbroken, 3) if unbroken >= few else (NOISE_FRAMES, 100)
    opening = rows.head(min(frames, few if len(spread) > MANY_SENSORS else NOISE_FRAMES))
    unit = spread.where(spread > 0, 1)
    standard = ((opening - opening.mean(0)) / unit.to(rows.dtype)).float().T
    window = torch.hann_window(len(opening) + 2, periodic=False)[1:-1]
    spectrum = torch.fft.rfft(standard * (window / window.norm()))
    noise = (spectrum.real.square() + spectrum.imag.square()).median(1).values.sqrt().clamp(
        1e-3, 1
    ) * spread
    # Sensors of one kind have one noise level, and what differs is sampling error.
    usual = noise[noise > 0].median()
    noise = noise.where((noise > ratio * usual) | (noise < usual / ratio), usual)
    scale = _unless_constant(noise, spread, opening[0].abs(), rows.dtype)
    return scale * (spread / scale).square().mean().sqrt()


def _exact(rows: Rows, factors: Tensor) -> Tensor:
    """The left singular vectors of the centred rows times ``factors``."""
    weighted = (rows.parts[0].double() - rows.moments.mean) * factors
    return torch.linalg.svd(weighted, full_matrices=False).U


def _sketch(rows: Rows, weights: Tensor, scale: Tensor, size: int) -> Tensor:
    """Orthonormal time courses ``(frames, size)`` that hold the strongest ones."""
    # The frames themselves are a better first guess than noise. Early ones hold what dies soon.
    places = torch.linspace(0, 1, min(size, *rows.shape)).square()
    index = (places * (len(rows) - len(places))).long() + torch.arange(len(places))
    guess = (rows.take(index) - rows.moments.mean).mul_(weights / scale.square())
    return torch.linalg.qr(rows.times(guess.T)).Q


def _orthonormal(table: Tensor, weights: Tensor, tolerance: float) -> Tensor:
    """The same span. Built from the frames, it has values also where the weight is 0."""
    power, turn = torch.linalg.eigh(table.T @ (table * weights[:, None]))
    kept = power > tolerance**2 * power[-1]
    return table @ (turn[:, kept] / power[kept].sqrt())


def _signal(strength: Tensor, courses: Tensor, size: int, wide: bool, tolerance: float) -> Tensor:
    """Signal is strong, or else resembles itself one or two frames later, which noise does not.

    Where frames are ``wide`` for their number, all of noise's directions are about as strong.
    """
    memory = torch.stack([(courses[lag:] * courses[:-lag]).sum(0) for lag in (1, 2)]).abs().amax(0)
    usual = pad(strength, (0, size - len(strength))).quantile(
        0.1 if wide else 0.5, interpolation="lower"
    )
    signal = (strength > 3 * usual) | (memory > max(4 / len(courses) ** 0.5, 0.1))
    return signal & (strength > tolerance * strength[0])


def _unless_constant(scale: Tensor, spread: Tensor, level: Tensor, dtype: torch.dtype) -> Tensor:
    """``scale``, except where it would blow up a ``spread`` that is rounding error."""
    varies = spread > (4 * torch.finfo(dtype).eps * level).clamp(min=1e-15 * float(spread.max()))
    if not varies.any():
        varies = spread > 0
    return scale.where(varies, torch.maximum(level.double(), spread.max()))

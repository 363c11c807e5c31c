"""Scale frames, and find the few directions in which they vary."""

import torch
from torch import Tensor

from modegraft.data.grid import Grid
from modegraft.modal.basis import Basis

ALWAYS_KEPT = 8
NOISE_FRAMES = 256


def principal_basis(
    rows: Tensor,
    frame: tuple[int, ...],
    grid: Grid,
    weights: Tensor,
    scale: Tensor,
    most: int,
    tolerance: float,
) -> Basis:
    """The leading directions under the weights, without the trailing ones that are noise.

    Args:
        rows: Complete, flattened frames, ``(frames, entries)``.
        frame: The shape of a frame.
        grid: Its points.
        weights: ``(entries,)``.
        scale: ``(entries,)``.
        most: A limit on the rank.
        tolerance: Directions weaker than this share of the strongest are dropped.
    """
    mean, weights = rows.mean(0), (weights / weights.sum()).to(rows.dtype)
    rows = (rows - mean) / scale.to(rows.dtype)
    weighted = rows * weights.sqrt()
    if min(rows.shape) > 2 * most:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            sketch = torch.svd_lowrank(weighted, q=most + 8, niter=2)[0]
        table = (rows.T @ sketch).double()
    else:
        sketch = torch.linalg.svd(weighted.double(), full_matrices=False).U
        table = rows.double().T @ sketch
    # Built from the frames, the table has values also where the weight is 0.
    _, strength, turn = torch.linalg.svd(table * weights.sqrt()[:, None], full_matrices=False)
    courses = sketch.double() @ turn.T
    # Signal is strong, or else resembles itself one or two frames later, which noise does not.
    memory = torch.stack([(courses[lag:] * courses[:-lag]).sum(0) for lag in (1, 2)]).abs().amax(0)
    signal = (strength > 3 * strength.median()) | (memory > max(4 / len(rows) ** 0.5, 0.1))
    signal[:ALWAYS_KEPT] = True
    signal &= strength > tolerance * strength[0]
    rank = min(int(signal.nonzero().max()) + 1, most)
    table = table @ turn[:rank].T / strength[:rank]
    return Basis(frame, grid, mean, scale, weights, table, strength[:rank] / len(rows) ** 0.5)


def channel_scale(rows: Tensor, weights: Tensor, layout: tuple[int, int, int]) -> Tensor:
    """Each channel's standard deviation in time, as one value per entry."""
    weights = weights.reshape(layout) / weights.reshape(layout).sum(1, keepdim=True).clamp(1e-300)
    spread = (_spread(rows).reshape(layout).square() * weights).sum(1, keepdim=True).sqrt()
    level = rows[0].abs().reshape(layout).amax(1, keepdim=True)
    return _unless_constant(spread, spread, level, rows.dtype).expand(layout).flatten()


def sensor_scale(rows: Tensor, unbroken: int) -> Tensor:
    """Each sensor's noise level, which weighs sensors rightly whatever their units.

    Args:
        rows: ``(frames, entries)``.
        unbroken: How many of the first frames follow one another evenly, with nothing filled in.
    """
    spread = _spread(rows)
    # Without a long run the spectrum's floor is signal, and shows only gross differences.
    frames, ratio = (unbroken, 3) if unbroken >= NOISE_FRAMES // 4 else (NOISE_FRAMES, 100)
    opening = rows[: min(frames, NOISE_FRAMES)].double()
    window = torch.hann_window(len(opening) + 2, periodic=False, dtype=torch.float64)[1:-1, None]
    spectrum = torch.fft.rfft((opening - opening.mean(0)) * window / window.norm(), dim=0)
    noise = spectrum.abs().median(0).values.clamp(1e-3 * spread, spread)
    # Sensors of one kind have one noise level, and what differs is sampling error.
    usual = noise[noise > 0].median()
    noise = noise.where((noise > ratio * usual) | (noise < usual / ratio), usual)
    scale = _unless_constant(noise, spread, rows[0].abs(), rows.dtype)
    return scale * (spread / scale).square().mean().sqrt()


def _spread(rows: Tensor) -> Tensor:
    """Standard deviations in float64, safe from underflow in tiny units."""
    size = (rows.amax(0) - rows.amin(0)).clamp(min=torch.finfo(rows.dtype).tiny)
    return ((rows - rows[0]) / size).std(0).double() * size


def _unless_constant(scale: Tensor, spread: Tensor, level: Tensor, dtype: torch.dtype) -> Tensor:
    """``scale``, except where it would blow up a ``spread`` that is rounding error."""
    varies = spread > (4 * torch.finfo(dtype).eps * level).clamp(min=1e-15 * float(spread.max()))
    if not varies.any():
        varies = spread > 0
    return scale.where(varies, torch.maximum(level.double(), spread.max()))

"""The reference form: the latent's own modes at a few states, and their geometry."""

from collections.abc import Sequence

from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.geometry import STARTS, special_points
from modegraft.observability.koopman import Modes
from modegraft.observability.penalties import separation
from modegraft.observability.replay import at_one_lag
from modegraft.observability.sampling import Run, Sampler, successive

WEIGHT = 1e-2
MODES = 4


def live_modes(modes: Modes, passes: Sequence[Latents], sampler: Sampler) -> Modes:
    """Modes of this step's own pairs, which unlike stored ones carry a gradient. Else ``modes``."""
    table = sampler.pairs(successive(passes, step=False))
    pairs = at_one_lag(table) if len(table) else None
    return Modes.fit(modes.dictionary, pairs, modes.anchors, differentiable=True) or modes


def separation_term(
    modes: Modes, count: int | None, runs: Sequence[Run], samples: int | None, sampler: Sampler
) -> list[Tensor]:
    """The weighted term on A, for ``samples`` states or one for each channel."""
    coefficients = modes.unit_channels(count)
    states = sampler.rows(runs, samples or coefficients.shape[1])
    if not len(states):
        return []
    return [WEIGHT * separation(modes.features(states) @ coefficients.to(states.device))]


def geometric_terms(
    modes: Modes, count: int | None, runs: Sequence[Run], reach: float, sampler: Sampler
) -> list[Tensor]:
    """The weighted terms at the zero levels and critical points of the real modes."""
    found = special_points(modes, count or MODES, sampler.rows(runs, STARTS), reach)
    return [WEIGHT * points.penalty() for points in found.values()]

"""Metrics of a latent state, and what they mean in plain words."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.expansion import expansion
from modegraft.observability.geometry import STARTS, special_points
from modegraft.observability.koopman import DUPLICATE_GAP, NOISY_RESIDUAL, STABLE, Modes
from modegraft.observability.penalties import singular_values
from modegraft.observability.reduction import covariance
from modegraft.observability.replay import ReplayBuffer

MAX_DIRECTIONS = 32
LEADING = 4
UNUSED = 0.01
VARIANCE_KEYS = (
    "sigma_min",
    "sigma_min_scale_free",
    "effective_rank",
    "latent_scale",
    "directions",
    "directions_used",
)
MODE_KEYS = (
    "modes",
    "mode_sigma_min",
    "mode_sigma_min_scale_free",
    "eigenvalue_gap",
    "residual",
    "stability",
    "zero_level_gradient",
    "critical_curvature",
)


def variance_metrics(states: Tensor) -> dict[str, float]:
    """Figures of the principal variances of ``(rows, dim)``. All are 0 without rows."""
    if not len(states):
        return dict.fromkeys(VARIANCE_KEYS, 0.0)
    resolved = max(min(MAX_DIRECTIONS, len(states) // 2), 1)
    variances = torch.linalg.eigvalsh(covariance(states))[-resolved:].clamp(min=0)
    # What rounding leaves of a constant is not variance.
    variances = variances * (variances > 1e-26 * states.square().mean())
    shares = variances / variances.sum().clamp(min=1e-300)
    figures = (
        variances[0].sqrt(),
        (shares[0] * len(shares)).sqrt(),
        torch.special.entr(shares).sum().exp() * (shares[-1] > 0),
        variances.mean().sqrt(),
        len(variances),
        (variances > UNUSED**2 * variances[-1]).sum(),
    )
    return dict(zip(VARIANCE_KEYS, map(float, figures), strict=True))


def smallest_singular_values(values: Tensor) -> tuple[float, float]:
    """σ_min(A) / √M for A ``(states, channels)``: as it is, and with each channel of unit RMS."""
    unit = values / values.square().mean(0).sqrt().clamp(min=1e-150)
    raw, scale_free = (float(singular_values(a)[0] / len(a)) ** 0.5 for a in (values, unit))
    return raw, scale_free


def mode_metrics(modes: Modes | None, buffer: ReplayBuffer, count: int | None) -> dict[str, float]:
    """The worst figures among the leading modes. All are 0 without modes."""
    figures = dict.fromkeys(MODE_KEYS, 0.0)
    if modes is None or (pairs := buffer.pairs()) is None:
        return figures
    count = count or LEADING
    values = modes.features(pairs.now) @ modes.unit_channels(count)
    raw, scale_free = smallest_singular_values(values)
    starts = pairs.now[:: max(len(pairs.now) // STARTS, 1)][:STARTS]
    points = special_points(modes, count, starts, buffer.spread)
    return (
        figures
        | {name: found.smallest() for name, found in points.items()}
        | {
            "modes": float(len(modes.spectrum.eigenvalues)),
            "mode_sigma_min": raw,
            "mode_sigma_min_scale_free": scale_free,
            "eigenvalue_gap": float(modes.gaps()[:count].min()),
            "residual": float(modes.residuals(pairs, count).max()),
            "stability": float(modes.stability(pairs, count).min()),
        }
    )


def expansion_metrics(passes: Sequence[Latents]) -> dict[str, float]:
    """Both expansion estimates, or nothing if no pass has a transition."""
    for one in reversed(passes):
        if one.transition is not None:
            # A field's transition is costly, and holds only for the frame that it was recorded on.
            effort = {"steps": 1, "directions": 4} if one.field else {}
            states = one.states.detach()
            with torch.random.fork_rng(devices=[states.device] if states.is_cuda else []):
                found = expansion(one.transition, states[:, 0], states.flatten(0, 1), **effort)
            return dict(zip(("expansion", "expansion_along_data"), found, strict=True))
    return {}


def diagnose(history: Sequence[Mapping[str, float]]) -> list[str]:
    """What is wrong with the latent state, a sentence for each fault, from metrics over time."""
    last, peak = history[-1], max(record["latent_scale"] for record in history)
    scale, used, directions = last["latent_scale"], last["directions_used"], last["directions"]
    faults = []
    if not used:
        return ["The latent state has collapsed: it is the same for every input, or not finite."]
    if scale < 0.05 * min(peak, 1.0):
        faults.append(
            f"The latent state has collapsed: its spread fell from {peak:.2g} to {scale:.2g}."
        )
    if (kept := last.get("feed_spread_kept", 1.0)) < 0.05:
        faults.append(
            f"The encoder in front of the recurrent layer has collapsed, to {kept:.1%} of its "
            "greatest spread."
        )
    if used < min(directions, LEADING):
        faults.append(
            f"The latent state has collapsed onto {used:.0f} of {directions:.0f} directions: its "
            "other coordinates are constant, or duplicates of these."
        )
    if last["observed"] < 0.5 and last["data_modes"]:
        faults.append(
            "The latent state misses a mode of its input: a linear readout recovers "
            f"{last['observed']:.0%} of it."
        )
    if last["modes"] > 1 and (
        last["eigenvalue_gap"] < DUPLICATE_GAP or last["mode_sigma_min_scale_free"] < 0.05
    ):
        faults.append("Modes are duplicated: two leading ones share an eigenvalue or a shape.")
    if last["residual"] > NOISY_RESIDUAL:
        faults.append(
            f"A leading mode is mostly unpredictable (residual {last['residual']:.2f}): it may be "
            "noise, or driven by an input."
        )
    elif last["modes"] and last["stability"] < STABLE:
        faults.append("A leading mode changes when the states are resampled, so do not read it.")
    if not last["pairs"]:
        faults.append(
            "The modes could not be checked, since no successive states were seen. Have the site "
            "return (batch, time, *latent), or attach with transition=."
        )
    return faults

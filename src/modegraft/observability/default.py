"""The variance terms of the default form, which depend on what kind of state the latent is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.koopman import Modes
from modegraft.observability.penalties import FLOOR, collapse, spread
from modegraft.observability.reduction import (
    covariance,
    leading_variances,
    resolved,
    rows,
    trajectories,
)

SPREAD_WEIGHT = 1e-2
COLLAPSE_WEIGHT = 1e-3
PINNED_WEIGHT = 1e-6
ENCODED_DIRECTIONS = 16
HIDDEN_DIRECTIONS = 4
MIN_STARTS = 8


def variance_terms(
    passes: Sequence[Latents], early: float, modes: Modes | None, count: int | None
) -> Tensor | None:
    """``spread``, weighted by ``early``, and ``collapse``. ``None`` where neither applies.

    Args:
        passes: The latents of one step.
        early: Falls from 1 to 0 over the first third of training.
        modes: With ``count``, the terms act on an orthonormal basis of these modes' subspace.
        count: How many modes. Without it they act on the leading principal axes.
    """

    def variances(blocks: list[Tensor], cap: int) -> Tensor | None:
        if not blocks or not len(table := rows(blocks)):
            return None
        cap = count or cap
        if modes is not None and count is not None:
            basis = torch.linalg.qr(modes.spectrum.channels(count)[0]).Q
            table, cap = modes.features(table) @ basis.to(table), basis.shape[1]
        return leading_variances(covariance(table), resolved(table, cap))

    pinned = [one for one in passes if one.solved or one.physical or one.field]
    free = [one for one in passes if not (one.solved or one.physical or one.field)]
    blocks = [trajectories(one) for one in free]
    if not free:
        # Spreading a whole rollout would reward a flow that grows, so only its start is spread.
        starts = [one for one in passes if one.solved and not one.physical]
        blocks = [trajectories(one, one.states[:, :1]) for one in starts]
        blocks = blocks if sum(map(len, blocks)) >= MIN_STARTS else []

    terms = []
    hidden = any(one.recurrent for one in free)
    found = variances(blocks, HIDDEN_DIRECTIONS if hidden else ENCODED_DIRECTIONS)
    if found is not None:
        terms.append(COLLAPSE_WEIGHT * collapse(found))
        if early:
            # A recurrent layer saturates if it is spread as far as an encoder's output can be.
            terms.append(early * SPREAD_WEIGHT * spread(found, FLOOR**2 if hidden else 1.0))
    if early and not free:
        # The task's own loss holds these states apart, and a firmer push only biases it.
        found = variances([trajectories(one) for one in pinned], HIDDEN_DIRECTIONS)
        if found is not None:
            terms.append(early * PINNED_WEIGHT * _pinned_spread(found, pinned))
    return sum(terms[1:], terms[0]) if terms else None


def _pinned_spread(variances: Tensor, passes: Sequence[Latents]) -> Tensor:
    """``spread`` in the data's units, and no larger than a squared error in small ones."""
    if not all(one.physical for one in passes):
        return spread(variances, FLOOR**2)
    starts = rows([trajectories(one, one.states[:, :1].detach()) for one in passes])
    size = float(starts.square().mean().nan_to_num()) or 1.0
    return min(size, 1.0) * spread(variances / size, 1.0)

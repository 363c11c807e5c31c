"""The terms of the default form, which depend on what kind of state the latent is."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.data_modes import DataModes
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
LIGHT_WEIGHT = 1e-6
DIRECTIONS = 16
LIGHT_DIRECTIONS = 4
MIN_BATCH = 8
GRACE = 0.85
SMALL = 0.3


def default_terms(
    passes: Sequence[Latents], early: float, data: DataModes, modes: Modes | None, count: int | None
) -> Iterator[Tensor]:
    """The weighted terms that apply to one step's latents.

    Args:
        passes: The latents.
        early: Falls from 1 to 0 over the first third of training.
        data: The modes of the input.
        modes: With ``count``, variances are taken in an orthonormal basis of these modes' subspace.
        count: How many modes. Without it, variances are those of the leading principal axes.
    """

    def variances(blocks: list[Tensor]) -> Tensor | None:
        if not blocks or not len(table := rows(blocks)):
            return None
        cap = count or DIRECTIONS
        if modes is not None and count is not None:
            basis = torch.linalg.qr(modes.spectrum.channels(count)[0]).Q
            table, cap = modes.features(table) @ basis.to(table), basis.shape[1]
        return leading_variances(covariance(table), resolved(table, cap))

    free = [one for one in passes if not (one.solved or one.physical or one.field)]
    encoded = bool(free) and not any(one.recurrent for one in free)
    found = variances([trajectories(one) for one in free] or _starts(passes))
    # A decoder soon makes a recurrent state or an ODE's start large, and then it needs no help.
    watched = bool(free) or early < GRACE
    if found is not None and (encoded or (watched and found[-1] < SMALL**2)):
        yield COLLAPSE_WEIGHT * collapse(found)
        if (unexplained := data.unexplained(passes)) is not None:
            # Where the input is predictable the task itself wants its modes, so this lets go.
            yield (max(early, data.noise) if encoded else 1.0) * data.shortfall(unexplained)
    if early and found is not None and encoded:
        yield early * SPREAD_WEIGHT * spread(found, 1.0)
    elif early:
        # The task's own loss shapes these states, and a firmer push only biases it.
        found = found if free else variances([trajectories(one) for one in passes])
        if found is not None:
            yield early * LIGHT_WEIGHT * _light_spread(found[-LIGHT_DIRECTIONS:], passes)


def _starts(passes: Sequence[Latents]) -> list[Tensor]:
    """The learned first states of solves. A floor under the rest would reward a flow that grows."""
    learned = [one for one in passes if one.solved and not one.physical]
    starts = [trajectories(one, one.states[:, :1]) for one in learned]
    return starts if sum(map(len, starts)) >= MIN_BATCH else []


def _light_spread(variances: Tensor, passes: Sequence[Latents]) -> Tensor:
    """``spread`` in the data's units, and no larger than a squared error in small ones."""
    if not all(one.physical for one in passes):
        return spread(variances, FLOOR**2)
    starts = rows([trajectories(one, one.states[:, :1].detach()) for one in passes])
    size = float(starts.square().mean().nan_to_num()) or 1.0
    return min(size, 1.0) * spread(variances / size, 1.0)

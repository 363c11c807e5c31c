"""The default form, whose terms depend on what kind of state the latent is."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.data_modes import DataModes
from modegraft.observability.koopman import Modes
from modegraft.observability.penalties import FLOOR, collapse, spread
from modegraft.observability.ranks import Ranks
from modegraft.observability.readout import read_out
from modegraft.observability.reduction import narrow, principal_axes, stacked
from modegraft.observability.sampling import Run, Sampler
from modegraft.observability.schedule import Schedule

SPREAD_WEIGHT = 1e-2
COLLAPSE_WEIGHT = 1e-3
SPARE_WEIGHT = 1e-4
DATA_WEIGHT = 0.2
LIGHT_WEIGHT = 1e-6
DIRECTIONS = 16
LIGHT_DIRECTIONS = 4
MAX_AXES = 32
MIN_BATCH = 8
GRACE = 0.85
SMALL = 0.3
QUIET_REVIEWS = 2


@dataclass
class DefaultForm:
    """What the latest review found. Between reviews the terms follow from it without a branch.

    Attributes:
        axes: ``(features, axes)``, the latent's principal axes by falling variance.
        guarded: Whether the latent could collapse, and so has a floor.
        size: The mean square of the states of a physical system, else 0.
        slack: Whether the floor and the input's modes were met with room to spare.
        quiet: For how many reviews in a row that was so, before the present step.
    """

    axes: Tensor | None = None
    guarded: bool = False
    size: float = 0.0
    slack: bool = False
    quiet: int = 0

    def review(
        self, passes: Sequence[Latents], early: float, subspace: Subspace, sampler: Sampler
    ) -> None:
        """Decide which terms apply until the next review, and along which axes."""
        self.quiet, self.slack = (self.quiet + 1) * self.slack, False
        self.guarded = encoded = _encoded(passes)
        # A decoder soon makes a recurrent state or an ODE's start large, and then it needs no help.
        if _free(passes) or (early < GRACE and _exposed(passes)):
            count, largest = self._find_axes(_exposed(passes), subspace, sampler)
            enough = bool(_free(passes)) or count >= MIN_BATCH
            self.guarded = encoded or (enough and largest < SMALL**2)
        if early and not (self.guarded or _free(passes)):
            self._find_axes([Run.of(one) for one in passes], subspace, sampler)
        self.size = 0.0
        if early and all(one.physical for one in passes):
            starts = sampler.rows([Run.of(one, one.states[:, :1]) for one in passes])
            self.size = float(starts.square().mean().nan_to_num()) or 1.0

    def idles(self, schedule: Schedule) -> bool:
        """Whether no term applies at this step, so that ``loss`` need not be asked."""
        rests = self.slack and self.quiet + 1 >= QUIET_REVIEWS
        return not schedule.reviews and (rests or not self.guarded)

    def loss(
        self,
        passes: Sequence[Latents],
        schedule: Schedule,
        data: DataModes,
        subspace: Subspace,
        ranks: Ranks,
    ) -> Tensor | None:
        """The weighted sum of the terms that apply to this step, if any does."""
        early, reviewed, encoded = schedule.early, schedule.reviews, _encoded(passes)
        runs = _exposed(passes) if self.guarded else []
        floored = bool(runs)
        if not floored and early and reviewed:
            runs = _exposed(passes) if _free(passes) else [Run.of(one) for one in passes]
        if self.axes is None or not runs:
            return None
        if self.axes.device != runs[0].vectors.device:
            self.axes = self.axes.to(runs[0].vectors.device)
        targets = data.channels(_free(passes), self.axes.shape[1]) if floored else None
        width = max(DIRECTIONS, 0 if targets is None else targets.shape[1])
        axes = self.axes if subspace.modes else self.axes[:, :width]
        table = subspace.features(stacked([narrow(run.vectors) for run in runs])) @ axes
        table = table if targets is None else torch.cat([table, targets], dim=1)
        every, unexplained = read_out(table, axes.shape[1], data.blur, ranks)
        every = every if subspace.modes else every[:DIRECTIONS]
        variances = every[: max(ranks.size * len(table) // 2, 1)]

        terms = []
        if floored:
            needed = len(variances) if targets is None else targets.shape[1]
            terms.append(COLLAPSE_WEIGHT * collapse(variances[:needed]))
            if needed < len(variances):
                # A firm floor under more directions than the input has modes is met with noise.
                terms[0] = terms[0] + SPARE_WEIGHT * collapse(variances[needed:])
            if targets is not None:
                # Where the input is predictable the task itself wants its modes, so this lets go.
                weight = DATA_WEIGHT * max(early, data.noise) if encoded else 1.0
                terms.append(weight * data.shortfall(unexplained))
            if reviewed and not early:
                self.slack = bool(every.min() > 2 * FLOOR**2) and not any(terms[1:])
        if early and encoded:
            terms.append(early * SPREAD_WEIGHT * spread(variances, 1.0))
        elif early and reviewed:
            # The task's own loss shapes these states, and a firmer push only biases it.
            terms.append(early * LIGHT_WEIGHT * self._light(variances))
        return sum(terms[1:], terms[0])

    def _light(self, variances: Tensor) -> Tensor:
        """``spread`` in the data's units, and no larger than a squared error in small ones."""
        variances = variances[:LIGHT_DIRECTIONS]
        if not self.size:
            return spread(variances, FLOOR**2)
        return min(self.size, 1.0) * spread(variances / self.size, 1.0)

    def _find_axes(
        self, runs: Sequence[Run], subspace: Subspace, sampler: Sampler
    ) -> tuple[int, float]:
        """Returns how many states were drawn, and their largest principal variance."""
        table = subspace.features(sampler.rows(runs))
        basis = subspace.basis(table)
        variances, axes = principal_axes(table if basis is None else table @ basis)
        self.axes = axes[:, :MAX_AXES] if basis is None else basis @ axes
        return len(table), float(variances[0])


@dataclass(frozen=True)
class Subspace:
    """Where variances are taken: among the leading ``count`` modes, or without any, everywhere."""

    modes: Modes | None = None
    count: int | None = None

    def features(self, states: Tensor) -> Tensor:
        """The coordinates of ``(rows, dim)``. A row that is not finite stays so."""
        if self.modes is None:
            return states
        return self.modes.features(states.nan_to_num(0, 0, 0)) + 0 * states.detach().sum(1, True)

    def basis(self, features: Tensor) -> Tensor | None:
        """An orthonormal basis ``(features, channels)`` of the modes."""
        if self.modes is None:
            return None
        return torch.linalg.qr(self.modes.spectrum.channels(self.count)[0]).Q.to(features)


def _free(passes: Sequence[Latents]) -> list[Latents]:
    """The passes whose states a network is free to choose: of those, any that show their data."""
    free = [one for one in passes if not (one.solved or one.physical or one.field)]
    return [one for one in free if one.inputs is not None] or free


def _encoded(passes: Sequence[Latents]) -> bool:
    free = _free(passes)
    return bool(free) and not any(one.recurrent for one in free)


def _exposed(passes: Sequence[Latents]) -> list[Run]:
    """The states that could collapse. A floor under a whole solve would reward growth."""
    learned = (one for one in passes if one.solved and not one.physical)
    return [Run.of(one) for one in _free(passes)] or [
        Run.of(one, one.states[:, :1]) for one in learned
    ]

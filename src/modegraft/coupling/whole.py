"""Choose a polynomial step for features that show the whole state."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import normalize

from modegraft.coupling.marquardt import FLOOR, octaves
from modegraft.coupling.polynomial import PolynomialMap, is_product, monomials, terms
from modegraft.coupling.shooting import WORK, Prior, misses, refined, refined_terms
from modegraft.data.windows import Batch, Windows

DEGREES = 2, 3, 5, 7
MAX_TERMS = 500
PAIRS = 6000
EVIDENCE_ROUNDS = 5
# Neighbouring steps miss in the same way, so they are worth less than independent ones.
REDUNDANCY = 3
JITTERS = 0, *(10 ** (half / 2) for half in range(-12, -2))
DAMPED = 0.9
HORIZON = 64
NUDGE = 1e-2
LONG_RUN = 300
# These are in the logarithm of the mean square error.
ESCAPE_COST = 10
CLEAR_GAIN = 0.1
CLOSE = 0.75
MARGIN_COST = 1


@dataclass(frozen=True)
class Candidate:
    """A step, its held-out ``error``, and the ``prior`` and rollout ``length`` of its fit."""

    step: PolynomialMap
    error: float
    prior: Prior
    length: int = 0


class Judge:
    """Scores steps of the whole state on held-out rollouts."""

    def __init__(self, held_out: Windows) -> None:
        self.batch = held_out.spread(64, HORIZON + 1)
        first, length = self.batch.frames[:, 0], self.batch.frames.shape[1]
        self.horizons = octaves(length - 1)
        nudges = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
        self.nudged = (first + NUDGE * nudges.minimum(first.std(0) / NUDGE))[::2]
        self.repeated = self.batch.inputs[::2, torch.arange(LONG_RUN) % length]

    def accuracy(self, step: PolynomialMap) -> float:
        """The mean, over horizons, of the logarithm of the mean square error."""
        states = step.states(self.batch.frames[:, 0], self.batch.inputs)
        squares = misses(states, self.batch.frames)[0][:, self.horizons] + FLOOR
        return float(squares.log().nanmean() + squares.nanmean(0).log().nanmean()) / 2

    def escapes(self, step: PolynomialMap) -> float:
        """A charge for long runs from nudged starts that end far outside the data.

        Short held-out rollouts stay on the data, and so miss a step that is unstable beside it.
        """
        norms = step.states(self.nudged, self.repeated).norm(dim=2).amax(1)
        return ESCAPE_COST * float((norms > 1.5).double().mean().sqrt())


def fit_whole(train: Windows, held_out: Windows, every: Windows) -> PolynomialMap | None:
    """The best step for features within the unit ball, unless it is no better than a linear one.

    ``every`` joins the other two, for a last fit once all choices are made.
    """
    pairs, judge = train.spread(PAIRS, 2), Judge(held_out)
    size, channels = pairs.frames.shape[2], pairs.inputs.shape[2]
    linear = next(_regressions(monomials(size, channels, 0, 1), pairs))[0]
    limit = judge.accuracy(linear) - CLEAR_GAIN
    found: list[Candidate] = []
    for factors in _libraries(size, channels, len(pairs.frames)):
        found.append(_regressed(factors, pairs, judge, limit))
        # A symmetry may rule out the squares, so it is the cubes that show if more would help.
        if len(found) > 1 and found[-1].error > min(limit, found[-2].error):
            break
    if not (found := [one for one in found if judge.accuracy(one.step) < limit]):
        return None
    # A regression understates what more terms gain on rollouts, so a close second is refined too.
    first, *others = sorted(found, key=_merit)
    close = [one for one in others[:1] if _merit(one) < _merit(first) + CLOSE]
    best = min((_polished(one, train, judge) for one in (first, *close)), key=_merit)
    # The terms that rollouts cannot refine would never learn from the held-out part.
    if refined_terms(best.step) < len(best.step.factors):
        anew = _regressed(best.step.factors, every.spread(PAIRS, 2), judge, limit)
        best = min(replace(anew, length=best.length), best, key=lambda one: judge.escapes(one.step))
    if not best.length:
        return best.step
    steps = refined(best.step, _rollouts(every, best.step, best.length), best.prior)
    last = [best.step, *islice(steps, 3)][-1]
    return min(last, best.step, key=judge.escapes)


def _error(candidate: Candidate) -> float:
    return candidate.error


def _merit(candidate: Candidate) -> float:
    """More terms extrapolate worse, so they must earn their place. Less is better."""
    return candidate.error + math.log(len(candidate.step.factors)) / 2


def _libraries(size: int, channels: int, samples: int) -> Iterator[Tensor]:
    """For each degree, the products of as many leading features as the samples can support."""
    most = min(MAX_TERMS, samples // 3)
    for degree in DEGREES:
        fitting = [
            n for n in range(1, size + 1) if math.comb(n + channels + degree, degree) <= most
        ]
        if fitting and fitting[-1] >= min(size, 3 if degree <= 3 else 6):
            yield monomials(size, channels, fitting[-1], degree)


def _regressions(factors: Tensor, pairs: Batch) -> Iterator[tuple[PolynomialMap, Prior]]:
    """Robust least squares on single steps, with its prior, for each of ``JITTERS``.

    Each degree's ridge is the one that the evidence supports. Jitter on the state pulls the step's
    slope towards a damped linear one, so that it contracts where the data never goes.
    """
    now, later, inputs = pairs.frames[:, 0], pairs.frames[:, 1:], pairs.inputs[:, 0]
    values, shares = terms(factors, now, inputs), torch.full_like(now[:, 0], 1 / len(now))
    degrees = (factors > 0).sum(1)
    ridge = 1e-9 * is_product(factors) + 1e-15
    for _ in range(EVIDENCE_ROUNDS):
        gram, right, used = (values.T * shares) @ values, (values.T * shares) @ later[:, 0], ridge
        inverse = torch.linalg.inv(gram + ridge.diag())
        weights = inverse @ right
        squares, floor = misses((values @ weights)[:, None], later)
        noise = REDUNDANCY * float(shares @ squares[:, 0]) / len(now)
        determined = degrees.bincount((1 - ridge * inverse.diagonal()).clamp(min=1e-3))
        power = degrees.bincount(weights.square().mean(1))
        ridge = (noise * determined / power)[degrees].clamp(1e-15, 1e3).where(degrees > 1, 1e-15)
        shares = normalize(1 / (squares[:, 0] + floor), p=1, dim=0)
    shifts = 1e-6 * torch.randn(now.shape, generator=torch.Generator().manual_seed(0))
    slopes = (terms(factors, now + shifts, inputs) - values) / 1e-6
    steepness = slopes.T @ slopes / len(now)
    linear, centre = int((degrees < 2).sum()), torch.zeros_like(weights)
    centre[:linear] = DAMPED * torch.linalg.solve(
        (gram + used.diag())[:linear, :linear], right[:linear]
    )
    for jitter in JITTERS:
        form = jitter**2 * steepness + used.diag()
        weights = torch.linalg.solve(gram + form, right + form @ centre)
        yield PolynomialMap(factors, weights), Prior(form, centre)


def _regressed(factors: Tensor, pairs: Batch, judge: Judge, limit: float) -> Candidate:
    """The best regression, with little more jitter than it needs."""
    found: list[Candidate] = []
    regressions = _regressions(factors, pairs)
    for step, prior in regressions:
        accuracy, escapes = judge.accuracy(step), judge.escapes(step)
        found.append(Candidate(step, accuracy + escapes, prior))
        if not escapes or accuracy > limit:
            break
    best = min(found, key=_error)
    # A step that only just stays on the data still magnifies its own errors.
    for step, prior in islice(regressions, len(found) > 1 and not escapes):
        if (error := judge.accuracy(step) + judge.escapes(step)) < best.error + MARGIN_COST:
            best = Candidate(step, error, prior)
    return best


def _polished(best: Candidate, train: Windows, judge: Judge) -> Candidate:
    """Refine on ever longer rollouts, for as long as that helps on the held-out ones."""
    # Without all the linear terms among the unknowns, little could be gained.
    if refined_terms(best.step) <= 2 * best.step.weights.shape[1]:
        return best
    for length in sorted({min(n, train.longest - 1) for n in (8, HORIZON)}):
        idle = 0
        for step in refined(best.step, _rollouts(train, best.step, length), best.prior):
            error = judge.accuracy(step)
            error += judge.escapes(step) if error < best.error else 0
            idle = 0 if error < best.error - 0.01 else idle + 1
            best = min(best, replace(best, step=step, error=error, length=length), key=_error)
            if idle == 2:
                break
    return best


def _rollouts(windows: Windows, step: PolynomialMap, length: int) -> Batch:
    rows = len(octaves(length)) * step.weights.shape[1]
    count = min(
        max(int(WORK / rows / (refined_terms(step) * step.weights.shape[1]) ** 2), 32), 1500
    )
    return windows.spread(count, length + 1)

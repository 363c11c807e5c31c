"""Find a state that the features show only in part, and a polynomial step for it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.coupling.marquardt import misfit
from modegraft.coupling.polynomial import PolynomialMap, is_product, monomials, terms
from modegraft.coupling.shooting import MAX_UNKNOWNS, WORK, encode, refined_with_starts
from modegraft.data.windows import Batch, Windows

CONTEXT = 32
HORIZON = 128
MAX_SIZE = 8
MAX_FEATURES = 16
SIZES_TRIED = 3
# In the logarithm of the mean square error.
CLEAR_GAIN = 0.2
WHITE = 0.25
# The share of what a linear forecast could still gain that cubic terms must explain.
NONLINEAR = 0.35


@dataclass(frozen=True)
class Hidden:
    """A step with a readout.

    Attributes:
        step: The step.
        precision: For ``encode``.
        error: The logarithm of the mean square error of held-out rollouts.
        memory: How much of a frame's misfit is there in the next. Noise has none.
    """

    step: PolynomialMap
    precision: Tensor
    error: float = math.inf
    memory: float = 1.0

    def states(self, batch: Batch, known: int = CONTEXT) -> Tensor:
        """The states ``(batch, time, size)`` that follow from the first ``known`` frames."""
        opening = batch.frames[:, :known], batch.inputs[:, :known]
        return self.step.states(encode(self.step, *opening, self.precision), batch.inputs)


def fit_hidden(train: Windows, held_out: Windows) -> Hidden | None:
    """The best step for features within the unit ball, if they show any nonlinearity."""
    lag = _lag(train)
    if min(train.longest, held_out.longest) < 2 * lag + 2 or lag < 2:
        return None
    fitted, other = (w.spread(8000, 2 * lag + 1, least=2 * lag + 1) for w in (train, held_out))
    if fitted.frames.shape[2] > MAX_FEATURES or len(fitted.frames) < 4 * fitted.frames[0].numel():
        return None
    estimate, sizes = _subspace(fitted, lag)
    if not sizes or not _is_nonlinear(fitted, other, estimate, lag):
        return None
    check, best = held_out.spread(32, CONTEXT + HORIZON), None
    for size in sizes:
        if (found := _guessed(fitted, estimate[:, :size], lag)) is None:
            break
        found = _polished(found, train, check, 2 * lag)
        for length in sorted({min(count * lag, train.longest) for count in (6, 16)}):
            found = min(found, _polished(found, train, check, length), key=lambda one: one.error)
        if best is None or found.error < best.error - CLEAR_GAIN:
            best = found
        if best.memory < WHITE:
            break
    if best is not None and best.memory >= WHITE and (higher := _raised(best, fitted, 5)):
        higher = _polished(higher, train, check, min(16 * lag, train.longest))
        best = higher if higher.error < best.error - CLEAR_GAIN else best
    return best


def _lag(train: Windows) -> int:
    """About a third of the main period: long enough to see through noise, and still near linear."""
    frames = train.spread(512, 25).frames
    frames = frames - frames.nanmean((0, 1))
    memory = (frames * frames[:, :1]).nanmean((0, 2))
    return min(max(2 * int((memory > 0.5 * memory[0]).cumprod(0).sum()), 4), 16, train.longest // 4)


def _past(batch: Batch, lag: int, first: int = 0) -> Tensor:
    known = torch.cat([batch.frames, batch.inputs], dim=2)[:, first : first + lag]
    return pad(known.flatten(1), (1, 0), value=1.0)


def _least_squares(known: Tensor, wanted: Tensor, ridge: Tensor | float = 0.0) -> Tensor:
    gram = known.T @ known / len(known)
    gram.diagonal().add_(ridge + 1e-10 * gram.diagonal().mean())
    return torch.linalg.solve(gram, known.T @ wanted / len(known))


def _subspace(batch: Batch, lag: int) -> tuple[Tensor, list[int]]:
    """The map from ``lag`` past frames to states that predict the next ones, and sizes to try."""
    past, future = _past(batch, lag), batch.frames[:, lag:].flatten(1)
    known = torch.cat([past, batch.inputs[:, lag:].flatten(1)], dim=1)
    slopes = _least_squares(known, future)
    missed, slopes = (future - known @ slopes).square().sum(), slopes[: past.shape[1]]
    slopes[0] -= (past @ slopes).mean(0)
    _, strength, axes = torch.linalg.svd(past @ slopes, full_matrices=False)
    count = int((strength > 1e-6 * strength[0]).sum())
    estimate = slopes @ axes[:count].T
    # A state that leaves out more than a linear model misses cannot do better than that model.
    sizes = [n for n in range(2, min(count, MAX_SIZE) + 1) if strength[n:].square().sum() < missed]
    return estimate / (past @ estimate).abs().amax(0), sizes[:SIZES_TRIED]


def _is_nonlinear(fitted: Batch, other: Batch, estimate: Tensor, lag: int) -> bool:
    """Whether cubic terms of the leading states improve a linear forecast of the next frames."""
    size = min(estimate.shape[1], 4)
    factors, errors = monomials(size, 0, size, 3)[size + 1 :], []

    def known(batch: Batch, nonlinear: bool) -> Tensor:
        past = _past(batch, lag)
        products = terms(factors, past @ estimate[:, :size], past[:, :0])
        return torch.cat([past, batch.inputs[:, lag:].flatten(1), products * nonlinear], dim=1)

    for nonlinear in False, True:
        slopes = _least_squares(known(fitted, nonlinear), fitted.frames[:, lag:].flatten(1))
        for batch in fitted, other:
            miss = batch.frames[:, lag:].flatten(1) - known(batch, nonlinear) @ slopes
            errors.append(miss.square().mean(0).reshape(lag + 1, -1).mean(1))
    # What a model misses of the very next frame is mostly noise, which none can explain.
    linear, cubic = torch.stack(errors).chunk(2)
    open_ = linear.mean(1) - cubic[:, 0]
    gains = (linear - cubic).mean(1)
    return bool(((gains > NONLINEAR * open_) & (gains > 0.02 * linear.mean(1) + 1e-12)).all())


def _guessed(fitted: Batch, estimate: Tensor, lag: int) -> Hidden | None:
    """A cubic step or, for a large state, a quadratic one, regressed on the estimated states."""
    now, later = (_past(fitted, lag, first) @ estimate for first in (0, 1))
    inputs, size, frames = fitted.inputs[:, lag], estimate.shape[1], fitted.frames[:, lag]
    libraries = (monomials(size, inputs.shape[1], size, degree) for degree in (3, 2))
    if (factors := next((f for f in libraries if len(f) * size <= MAX_UNKNOWNS), None)) is None:
        return None
    variables = pad(torch.cat([now, inputs], dim=1), (1, 0), value=1.0)
    readout = _least_squares(variables, frames)
    weights = _least_squares(terms(factors, now, inputs), later, 1e-5 * is_product(factors))
    noise = float((variables @ readout - frames).square().mean()) + 1e-12
    prior = torch.linalg.inv(now.T @ now / len(now) + 1e-9 * torch.eye(size))
    return Hidden(PolynomialMap(factors, weights, readout), noise * prior)


def _polished(found: Hidden, train: Windows, check: Batch, length: int) -> Hidden:
    """Refined on windows of ``length`` frames, and judged on ``check``."""
    step, features = found.step, check.frames.shape[2]
    samples = min(WORK / (step.weights.numel() + 20) ** 2 / features, 2 * len(train.frames), 6000)
    batch = train.spread(max(int(samples / length), 4), length)
    ridge = 1e-6 * float(found.precision.diagonal().min())
    better = refined_with_starts(step, batch, found.states(batch)[:, 0], ridge)
    found, known = (
        replace(found, step=[step, *better][-1]),
        min(CONTEXT, check.frames.shape[1] // 3),
    )
    forecast = found.step.observe(found.states(check, known), check.inputs)
    miss, errors = misfit(forecast[:, known:], check.frames[:, known:])
    memory = float((miss[:, 1:] * miss[:, :-1]).sum() / miss.square().sum().clamp(min=1e-300))
    return replace(found, error=float(errors.mean().log()), memory=memory)


def _raised(found: Hidden, fitted: Batch, degree: int) -> Hidden | None:
    """The same step among the terms of a higher degree, if they are few enough."""
    step, size = found.step, len(found.precision)
    factors = monomials(size, fitted.inputs.shape[2], size, degree)
    if len(factors) * size > MAX_UNKNOWNS:
        return None
    same = (factors[:, None] == pad(step.factors, (degree - step.factors.shape[1], 0))).all(2)
    return replace(found, step=replace(step, factors=factors, weights=same.double() @ step.weights))

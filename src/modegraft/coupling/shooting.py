"""Fit a polynomial step to whole rollouts, by Gauss-Newton with exact sensitivities."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.coupling.marquardt import FLOOR, Solver, damped, descend, misfit, octaves
from modegraft.coupling.polynomial import OVERFLOW, PolynomialMap, is_product, terms
from modegraft.data.windows import Batch

MAX_UNKNOWNS = 700
# Multiplications in one set of normal equations.
WORK = 6e9
HEAVY_TAIL = 2.0


class Prior(NamedTuple):
    """A quadratic form ``(terms, terms)`` in the weights less ``centre``.

    It is in units of the variance of a single step's error.
    """

    form: Tensor
    centre: Tensor


def refined_terms(step: PolynomialMap) -> int:
    """How many terms, from the simplest on, have weights that ``refined`` can afford to move."""
    return min(len(step.weights), MAX_UNKNOWNS // step.weights.shape[1])


def refined(step: PolynomialMap, batch: Batch, prior: Prior) -> Iterator[PolynomialMap]:
    """Ever better steps for rollouts from the first frames, which are the whole state.

    The cost is the mean logarithm of ``misses``.
    """
    horizons, count = octaves(batch.frames.shape[1] - 1), refined_terms(step)
    first, target, size = batch.frames[:, 0], batch.frames[:, horizons], step.weights.shape[1]
    seen = ~target[..., 0].isnan()
    floor = misses(step.states(first, batch.inputs)[:, horizons], target)[1]
    form = prior.form * HEAVY_TAIL / (1 + HEAVY_TAIL) / (floor[0] * size * len(horizons))

    def moved(unknowns: Tensor) -> PolynomialMap:
        return replace(step, weights=torch.cat([unknowns.view(-1, size), step.weights[count:]]))

    def cost(unknowns: Tensor) -> float:
        trial = moved(unknowns)
        squares = misses(trial.states(first, batch.inputs)[:, horizons], target)[0]
        away = trial.weights - prior.centre
        return float((squares + floor).log().nanmean() + (away * (form @ away)).sum())

    def linearise(unknowns: Tensor) -> Solver:
        states = (trial := moved(unknowns)).states(first, batch.inputs)
        miss = misfit(states[:, horizons], target)[0]
        shares = (seen / (miss.square().mean(2) + floor) / (seen.sum() * size)).sqrt()[..., None]
        matrix = torch.kron(form[:count, :count].contiguous(), torch.eye(size))
        pull = (form[:count] @ (prior.centre - trial.weights)).flatten()
        wanted = {horizon: index for index, horizon in enumerate(horizons.tolist())}
        for tick, slopes in enumerate(_sensitivities(trial, states, batch.inputs, count)):
            if (index := wanted.get(tick)) is not None:
                rows = (slopes[..., size:] * shares[:, index, None]).flatten(0, 1)
                matrix.addmm_(rows.T, rows)
                pull.addmv_(rows.T, (miss * shares)[:, index].flatten())
        return lambda damping: damped(matrix, pull, damping)

    return map(moved, descend(step.weights[:count].flatten(), cost, linearise, 8, tolerance=0.02))


def misses(forecast: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The mean square miss of each frame ``(batch, time)``, and a floor ``(time,)`` for its log.

    The logarithm keeps a few wild stretches of the data from deciding the fit.
    """
    squares = misfit(forecast, target)[0].square().mean(2).where(~target[..., 0].isnan(), torch.nan)
    return squares, HEAVY_TAIL * squares.nanmean(0).nan_to_num() + FLOOR


def refined_with_starts(
    step: PolynomialMap, batch: Batch, first: Tensor, ridge: float
) -> Iterator[PolynomialMap]:
    """Ever better steps and readouts, each window's first state being an unknown too."""
    assert step.readout is not None
    target, inputs, size = batch.frames, batch.inputs, first.shape[1]
    parts = step.weights, step.readout, first
    seen = ~target.isnan()
    prior = pad(is_product(step.factors).repeat_interleave(size), (0, step.readout.numel()))
    prior = prior * ridge * seen.sum()

    def moved(unknowns: Tensor) -> tuple[PolynomialMap, Tensor]:
        pieces = unknowns.split([part.numel() for part in parts])
        weights, readout, first = (x.view_as(part) for x, part in zip(pieces, parts, strict=True))
        return PolynomialMap(step.factors, weights, readout), first

    def cost(unknowns: Tensor) -> float:
        step, first = moved(unknowns)
        miss = misfit(step.observe(step.states(first, inputs), inputs), target)[0]
        return float((miss.square().sum() + prior @ unknowns[: len(prior)].square()).log())

    def linearise(unknowns: Tensor) -> Solver:
        step, first = moved(unknowns)
        assert step.readout is not None
        states = step.states(first, inputs)
        miss = misfit(step.observe(states, inputs), target)[0].flatten(1)[..., None]
        outputs = step.readout[1 : size + 1].T
        through = torch.stack(
            [outputs @ s for s in _sensitivities(step, states, inputs, len(step.weights))], dim=1
        )
        variables = pad(torch.cat([states, inputs], dim=2), (1, 0), value=1.0)
        direct = variables[:, :, None, :, None] * torch.eye(len(outputs))[:, None]
        rows = (torch.cat([through, direct.flatten(3)], dim=3) * seen[..., None]).flatten(1, 2)
        own, shared = rows[..., :size], rows[..., size:]
        # Each window's start is solved for, which leaves the part that it cannot explain.
        gram = own.mT @ own
        gram = gram + 1e-6 * gram.diagonal(dim1=1, dim2=2).mean() * torch.eye(size)
        passed, alone = (torch.linalg.solve(gram, own.mT @ x) for x in (shared, miss))
        left = (shared - own @ passed).flatten(0, 1)
        matrix = left.T @ left + prior.diag()
        pull = left.T @ miss.flatten() - prior * unknowns[: len(prior)]

        def solve(damping: float) -> Tensor:
            change = damped(matrix, pull, damping)
            return torch.cat([change, (alone[..., 0] / (1 + damping) - passed @ change).flatten()])

        return solve

    unknowns = torch.cat([part.flatten() for part in parts])
    return (moved(better)[0] for better in descend(unknowns, cost, linearise, 15, tolerance=0.005))


def encode(step: PolynomialMap, start: Tensor, inputs: Tensor, precision: Tensor) -> Tensor:
    """The most probable first state ``(batch, size)`` behind features ``(batch, k, features)``.

    NaN is not observed, and ``precision`` ``(size, size)`` is the prior's, in units of the noise.
    The frames are taken in a few at a time, which keeps the search near the right state.
    """
    assert step.readout is not None
    size = len(precision)
    first, outputs = start.new_zeros(start.shape[0], size), step.readout[1 : size + 1].T
    lengths = [length for length in (4, 10, 24) if length < start.shape[1]] + [start.shape[1]]
    for length in lengths:
        target, held = start[:, :length], inputs[:, :length]
        for _ in range(3):
            states = step.states(first, held)
            miss = misfit(step.observe(states, held), target)[0].flatten(1)
            slopes = torch.stack(list(_sensitivities(step, states, held, 0)), dim=1)
            rows = (outputs @ slopes * ~target.isnan()[..., None]).flatten(1, 2)
            pull = rows.mT @ miss[..., None] - (first @ precision)[..., None]
            change = torch.linalg.solve_ex(rows.mT @ rows + precision, pull).result[..., 0]
            first = (first + change.nan_to_num().clamp(-1, 1)).clamp(-OVERFLOW, OVERFLOW)
    return first


def _sensitivities(
    step: PolynomialMap, states: Tensor, inputs: Tensor, count: int
) -> Iterator[Tensor]:
    """A state's derivative ``(batch, size, any)`` by the first and by ``count`` terms' weights."""
    values, size = terms(step.factors, states, inputs), states.shape[2]
    slopes = step.slopes(values) * (states.abs().amax(2) < OVERFLOW)[..., None, None]
    current = torch.eye(size, size + count * size).to(states)
    current = current.expand(states.shape[0], -1, -1)
    for tick in range(states.shape[1]):
        yield current
        current = slopes[:, tick] @ current
        if count:
            by_weight = current[..., size:].unflatten(2, (-1, size)).diagonal(dim1=1, dim2=3)
            by_weight += values[:, tick, :count, None]

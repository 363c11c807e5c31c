"""Fit a polynomial step to whole rollouts, by Gauss-Newton with exact sensitivities."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.coupling.marquardt import FLOOR, Solver, damped, descend, misfit, octaves
from modegraft.coupling.polynomial import OVERFLOW, PolynomialMap, is_product, terms
from modegraft.data.windows import Batch

MAX_UNKNOWNS = 1400
# Multiplications in one set of normal equations.
WORK = 6e9
HEAVY_TAIL = 2.0


def refined(step: PolynomialMap, batch: Batch, penalty: Tensor) -> Iterator[PolynomialMap]:
    """Ever better steps for rollouts from the first frames, which are the whole state.

    The cost is the mean logarithm of ``misses``. ``penalty`` ``(terms, terms)`` is a
    quadratic form in the weights, in units of the variance of a single step's error.
    """
    horizons = octaves(batch.frames.shape[1] - 1)
    first, target, size = batch.frames[:, 0], batch.frames[:, horizons], step.weights.shape[1]
    seen = ~target[..., 0].isnan()
    floor = misses(step.states(first, batch.inputs)[:, horizons], target)[1]
    single = (1 / floor[0] * HEAVY_TAIL / (1 + HEAVY_TAIL)) / (size * len(horizons))
    prior = torch.kron(penalty, torch.eye(size)) * single

    def moved(unknowns: Tensor) -> PolynomialMap:
        return replace(step, weights=unknowns.reshape(-1, size))

    def cost(unknowns: Tensor) -> float:
        squares = misses(moved(unknowns).states(first, batch.inputs)[:, horizons], target)[0]
        return float((squares + floor).log().nanmean() + unknowns @ prior @ unknowns)

    def linearise(unknowns: Tensor) -> Solver:
        states = moved(unknowns).states(first, batch.inputs)
        miss = misfit(states[:, horizons], target)[0]
        shares = (seen / (miss.square().mean(2) + floor) / (seen.sum() * size)).sqrt()[..., None]
        matrix, pull = prior.clone(), -prior @ unknowns
        wanted = {horizon: index for index, horizon in enumerate(horizons.tolist())}
        for tick, slopes in enumerate(_sensitivities(moved(unknowns), states, batch.inputs)):
            if (index := wanted.get(tick)) is not None:
                rows = (slopes[..., size:] * shares[:, index, None]).flatten(0, 1)
                matrix.addmm_(rows.T, rows)
                pull.addmv_(rows.T, (miss * shares)[:, index].flatten())
        return lambda damping: damped(matrix, pull, damping)

    return map(moved, descend(step.weights.flatten(), cost, linearise, 8, tolerance=0.02))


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
        through = torch.stack([outputs @ s for s in _sensitivities(step, states, inputs)], dim=1)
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
            slopes = torch.stack(list(_sensitivities(step, states, held, weights=False)), dim=1)
            rows = (outputs @ slopes * ~target.isnan()[..., None]).flatten(1, 2)
            pull = rows.mT @ miss[..., None] - (first @ precision)[..., None]
            change = torch.linalg.solve_ex(rows.mT @ rows + precision, pull).result[..., 0]
            first = (first + change.nan_to_num().clamp(-1, 1)).clamp(-OVERFLOW, OVERFLOW)
    return first


def _sensitivities(
    step: PolynomialMap, states: Tensor, inputs: Tensor, weights: bool = True
) -> Iterator[Tensor]:
    """Each state's derivative by the first state and by the weights, ``(batch, size, any)``."""
    values, size = terms(step.factors, states, inputs), states.shape[2]
    slopes = step.slopes(values) * (states.abs().amax(2) < OVERFLOW)[..., None, None]
    current = torch.eye(size, size + weights * step.weights.numel()).to(states)
    current = current.expand(states.shape[0], -1, -1)
    for tick in range(states.shape[1]):
        yield current
        current = slopes[:, tick] @ current
        if weights:
            by_weight = current[..., size:].unflatten(2, (-1, size)).diagonal(dim1=1, dim2=3)
            by_weight += values[:, tick, :, None]

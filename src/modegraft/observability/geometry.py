"""Whether real modes are generic: steep where they vanish, and curved where they are flat."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from modegraft.observability.koopman import Modes

type Function = Callable[[Tensor], Tensor]
"""Maps points ``(points, dim)``, or several copies of them in turn, to a value for each row."""

THRESHOLD = 0.1
STARTS = 8
ITERATIONS = 6
MAX_HESSIAN = 16
SETTLED = 1e-7
TINY = 1e-24


@dataclass(frozen=True)
class Points:
    """A measure ``(points,)`` at special points, and how near ``(points,)`` each lies to its start.

    Nearness is 1 for a start that is on its point, and 0 where no point was found.
    """

    measure: Tensor
    nearness: Tensor

    def penalty(self) -> Tensor:
        """The mean of softplus(ε - measure)², weighted by nearness."""
        return (softplus(THRESHOLD - self.measure).square() * self.nearness).mean()

    def smallest(self) -> float:
        """The least measure among the points near the data, or 0 if there are none."""
        near = self.measure.detach()[self.nearness > 0.1]
        return float(near.min()) if len(near) else 0.0


def zero_level(function: Function, starts: Tensor, reach: float) -> Points:
    """‖∇f‖ where f = 0, reached from ``starts`` by the projection z ← z - f ∇f / ‖∇f‖²."""
    points = starts if starts.requires_grad else starts.detach().requires_grad_()
    allowed, found = reach * torch.ones_like(starts[:, 0]), torch.ones_like(starts[:, 0]).bool()
    for _ in range(ITERATIONS):
        value = function(points)
        slope = _gradient(value, points)
        move = slope * (value / (slope.square().sum(1) + TINY))[:, None]
        found = found & (value.abs() <= reach * slope.norm(dim=1))
        # Unless each move is half the last, where a point ends up depends wildly on its start.
        length = move.detach().norm(dim=1)
        found, allowed = found & (length <= allowed), length / 2 + 1e-6 * reach
        points = points - move * found[:, None]
        if (length * found).max() < SETTLED * reach:
            break
    steepness = (_gradient(function(points), points).square().sum(1) + TINY).sqrt()
    return Points(steepness, _nearness(points - starts, reach) * found)


def critical(function: Function, starts: Tensor, reach: float) -> Points:
    """|det ∇²f|^(1/dim) where ∇f = 0, reached from ``starts`` by damped Newton steps."""
    points = starts
    for _ in range(ITERATIONS):
        # Only the last step keeps its graph, which is all that a fixed point's gradient needs.
        points = points.detach().requires_grad_()
        slope, bend = _derivatives(function, points)
        normal = bend @ bend
        damping = 1e-9 * normal.detach().diagonal(dim1=1, dim2=2).sum(1) + TINY
        normal = normal + damping[:, None, None] * torch.eye(starts.shape[1]).to(starts)
        move = _limited(torch.linalg.solve(normal, bend @ slope[..., None])[..., 0], reach)
        points = points - move
        if move.detach().abs().max() < SETTLED * reach:
            break
    slope, bend = _derivatives(function, points)
    found = slope.norm(dim=1) <= 1e-4 * reach * bend.flatten(1).norm(dim=1)
    return Points(root_determinant(bend), _nearness(points - starts, reach) * found)


def root_determinant(matrices: Tensor) -> Tensor:
    """|det|^(1/dim) of symmetric ``(..., dim, dim)``, through logarithms so it cannot underflow."""
    return ((torch.linalg.eigvalsh(matrices).square() + TINY).log().mean(-1) / 2).exp()


@torch.enable_grad()
def special_points(
    modes: Modes, count: int | None, starts: Tensor, reach: float
) -> dict[str, Points]:
    """``zero_level`` and ``critical`` points of the leading real modes, found from ``starts``.

    ``reach``, the spread of the states, says how far from its start a point may lie.
    """
    real = modes.spectrum.eigenvalues[:count].imag == 0
    if not (real.any() and len(starts) and reach > 0):
        return {}
    # Each mode gets its own copy of the starts, so that one backward pass serves them all.
    coefficients = modes.spectrum.functions[:, :count][:, real].real.T.to(starts)
    coefficients = coefficients.repeat_interleave(len(starts), dim=0)
    starts = starts.repeat(int(real.sum()), 1)

    def function(points: Tensor) -> Tensor:
        return (
            (modes.features(points).unflatten(0, (-1, len(starts))) * coefficients).sum(2).flatten()
        )

    found = {"zero_level_gradient": zero_level(function, starts, reach)}
    if modes.dictionary != "linear" and starts.shape[1] <= MAX_HESSIAN:
        found["critical_curvature"] = critical(function, starts, reach)
    return found


def _gradient(values: Tensor, points: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(values.sum(), points, create_graph=True, materialize_grads=True)[0]


def _derivatives(function: Function, points: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient and the Hessian. A copy of the points for each of its rows saves a loop."""
    dim = points.shape[1]
    copies = points.repeat(dim, 1)
    slopes = _gradient(function(copies), copies).unflatten(0, (dim, -1))
    bend = _gradient(slopes.diagonal(dim1=0, dim2=2), copies)
    return slopes[0], bend.unflatten(0, (dim, -1)).transpose(0, 1)


def _limited(move: Tensor, reach: float) -> Tensor:
    return move / ((move.square().sum(1, keepdim=True) + TINY).sqrt() / reach).clamp(min=1)


def _nearness(offset: Tensor, reach: float) -> Tensor:
    return (-offset.square().sum(1) / (2 * reach**2)).exp()

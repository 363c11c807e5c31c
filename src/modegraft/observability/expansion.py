"""How much a transition stretches, from the singular values of DTⁿ."""

import torch
from torch import Tensor

from modegraft.errors import InputError
from modegraft.latents import Transition

MAX_STATES = 16
NEIGHBOURS = 8
TANGENT_SHARE = 0.4


def advance(transition: Transition, states: Tensor) -> Tensor:
    """T(z), checked to have the shape of z."""
    later = transition(states)
    if not isinstance(later, Tensor) or later.shape != states.shape:
        got = tuple(later.shape) if isinstance(later, Tensor) else type(later).__name__
        raise InputError(
            f"transition maps shape {tuple(states.shape)} to {got}. "
            "It must return the next latent state, in the same shape."
        )
    return later


def expansion(
    transition: Transition, states: Tensor, cloud: Tensor, steps: int = 3, directions: int = 16
) -> tuple[float, float]:
    """The median of σ_min(DTⁿ)^(1/n), over all directions and along the data.

    A latent that lies on a curve contracts towards it, so the first figure is below 1 even where
    the dynamics expand. The second uses only the tangent space, found from nearest neighbours.
    Both are 0 for a transition that has no derivative.

    Args:
        transition: z to T(z). It must treat the rows of a batch independently.
        states: ``(batch, *latent)``. The batch stays whole, since some transitions need that.
        cloud: ``(points, *latent)``, states that trace out the data.
        steps: n.
        directions: A wider latent is measured in this many principal axes of ``cloud``.
    """
    usable = _flat(states).isfinite().all(1).nonzero()[:MAX_STATES, 0]
    cloud = _flat(cloud)[_flat(cloud).isfinite().all(1)]
    if not len(usable):
        return 0.0, 0.0
    axes = torch.eye(min(cloud.shape[1], directions + 1)).to(cloud)
    if cloud.shape[1] > directions:
        sample = cloud[:: max(len(cloud) // (4 * directions), 1)]
        axes = torch.linalg.svd(sample - sample.mean(0), full_matrices=False).Vh[:directions]
    jacobians = _jacobians(transition, states, steps, axes)
    if jacobians is None or not (jacobians := jacobians[usable]).isfinite().all():
        return 0.0, 0.0
    cloud, here = cloud @ axes.T, _flat(states)[usable] @ axes.T
    nearest = torch.cdist(here, cloud).argsort(1)[:, : NEIGHBOURS + 1]
    _, extents, frames = torch.linalg.svd(cloud[nearest] - here[:, None], full_matrices=False)
    along = [
        torch.linalg.svdvals(jacobian @ frame[extent >= TANGENT_SHARE * extent[0]].T)[-1]
        for jacobian, extent, frame in zip(jacobians, extents, frames, strict=True)
    ]
    smallest = torch.linalg.svdvals(jacobians)[:, -1], torch.stack(along)
    return float(smallest[0].median() ** (1 / steps)), float(smallest[1].median() ** (1 / steps))


@torch.enable_grad()
def _jacobians(transition: Transition, states: Tensor, steps: int, axes: Tensor) -> Tensor | None:
    """DTⁿ ``(batch, axes, axes)``, by a plain backward pass per axis, which any host allows."""
    end = start = states.detach().requires_grad_()
    # cuDNN's recurrent layers have no backward pass in evaluation mode.
    with torch.backends.cudnn.flags(enabled=False):
        for _ in range(steps):
            end = advance(transition, end.clone())
    if not end.requires_grad:
        return None
    pulled = [
        torch.autograd.grad(part.sum(), start, retain_graph=True, materialize_grads=True)[0]
        for part in (_real(end) @ axes.T).unbind(1)
    ]
    return torch.stack([_flat(row) @ axes.T for row in pulled], dim=1)


def _real(states: Tensor) -> Tensor:
    return (torch.view_as_real(states) if states.is_complex() else states).flatten(1).double()


def _flat(states: Tensor) -> Tensor:
    return _real(states.detach().resolve_conj())

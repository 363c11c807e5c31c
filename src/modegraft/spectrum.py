"""The spectrum of the best affine step between pairs of states (EDMD)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from modegraft.data.arrays import as_tensor
from modegraft.errors import InputError, check_size

RANK_TOLERANCE = 1e-5
GAP_BROADENING = 1e-3
MAX_FEATURES = 20_000


@dataclass(frozen=True)
class Eigenfunctions:
    """Modes by falling modulus. A conjugate pair is one mode; the constant is set aside.

    Attributes:
        eigenvalues: Complex, ``(modes,)``, with imaginary part of at least 0.
        functions: Complex, ``(features, modes)``. The eigenfunctions are
            ``f(x) = (x - mean) @ functions``, of unit mean square.
        mean: ``(features,)``.
    """

    eigenvalues: Tensor
    functions: Tensor
    mean: Tensor

    def channels(self, count: int | None = None) -> tuple[Tensor, Tensor]:
        """The first ``count`` modes as real functions: one for a real mode, two for a pair.

        Returns:
            Their coefficients ``(features, channels)``, and the mode ``(channels,)`` of each.
        """
        paired = self.eigenvalues[:count].imag > 0
        used = torch.stack([torch.ones_like(paired), paired], dim=1)
        return torch.view_as_real(self.functions[:, :count])[:, used], used.nonzero()[:, 0]


@dataclass(frozen=True)
class Spectrum(Eigenfunctions):
    """``eigenvalues``, ``functions`` and ``mean``, with the modes' shapes and how well they fit.

    Attributes:
        shapes: Complex, ``(features, modes)``, such that ``x = mean + Re(shapes @ f(x))``.
        drift: Complex, ``(modes,)``, the constant in ``f(y) = eigenvalue f(x) + drift``.
        residuals: ``(modes,)``, the root mean square of what that equation misses. This is
            the residual of ResDMD: near 0 for a true mode, and near 1 for one made of noise.
        errors: ``(modes,)``, the standard error of each eigenvalue.
    """

    shapes: Tensor
    drift: Tensor
    residuals: Tensor
    errors: Tensor

    @property
    def poles(self) -> Tensor:
        """Logarithms of the eigenvalues, per step."""
        return torch.complex(self.eigenvalues.abs().clamp(min=1e-8).log(), self.eigenvalues.angle())

    @property
    def pole_errors(self) -> Tensor:
        """Complex: the standard errors of the poles' real and imaginary parts, per step."""
        errors = self.errors / self.eigenvalues.abs().clamp(min=1e-8)
        return torch.complex(errors, errors * (self.poles.imag > 0))

    @property
    def energy(self) -> Tensor:
        """The mean square ``(modes,)`` that each mode adds to the features."""
        return self.shapes.abs().square().sum(0) / (1 + (self.eigenvalues.imag > 0))


def eigenfunctions(mean: Tensor, gram: Tensor, lagged: Tensor) -> Eigenfunctions:
    """The eigenpairs of G⁺H, from the features' mean, covariance G and lagged covariance H."""
    whiten = whitening(mean, gram)
    eigenvalues, vectors = torch.linalg.eig(whiten.T @ lagged @ whiten)
    order = _order(eigenvalues)
    return Eigenfunctions(eigenvalues[order], whiten.to(torch.cdouble) @ vectors[:, order], mean)


def edmd(x: Tensor, y: Tensor, *, stable: bool = False, differentiable: bool = False) -> Spectrum:
    """Extended dynamic mode decomposition: the eigenpairs of G⁺H, in float64.

    G is the covariance of the features and H their covariance with the features one step later.
    Directions in which the features do not vary are left out.

    Args:
        x: Features of states, ``(pairs, features)``.
        y: Features of the states one step later, the same shape.
        stable: Whether to reflect eigenvalues outside the unit circle into it.
        differentiable: Whether ``eigenvalues``, ``functions`` and ``mean`` pass gradients to ``x``
            and ``y``. They stay finite where eigenvalues coincide.
    """
    if stable and differentiable:
        raise InputError("Reflected eigenvalues have no gradient. Pass stable or differentiable.")
    live = _features("x", x), _features("y", y)
    x, y = live[0].detach(), live[1].detach()
    if x.ndim != 2 or x.shape != y.shape or len(x) < 2 or not x.numel():
        raise InputError(
            f"x has shape {tuple(x.shape)} and y has {tuple(y.shape)}. "
            "Pass both as (pairs, features), with at least 2 pairs."
        )
    fix = "Pass (pairs, features), reduced first if need be."
    check_size("The covariance", x.shape[1] ** 2, fix, MAX_FEATURES**2)
    if not (x.isfinite().all() and y.isfinite().all()):
        raise InputError("x or y holds NaN or infinity. Leave out those pairs.")
    count, mean, shift = len(x), x.mean(0), y.mean(0) - x.mean(0)
    x, y = x - mean, y - mean - shift
    whiten = whitening(mean, x.T @ x / count)
    now, later = x @ whiten, y @ whiten
    step = now.T @ later / count
    eigenvalues, vectors = torch.linalg.eig(_reflected(step) if stable else step)
    duals = torch.linalg.pinv(vectors)
    every = eigenvalues, vectors, duals

    order = _order(eigenvalues)
    eigenvalues, vectors, duals = eigenvalues[order], vectors[:, order], duals[order]
    miss = later - now @ step
    power = (vectors.conj() * ((miss.T @ miss / count).to(torch.cdouble) @ vectors)).sum(0).real
    residuals = power.clamp(min=0).sqrt()
    sampling = residuals * duals.norm(dim=1) / max(count - len(vectors) - 1, 1e-12) ** 0.5
    functions = whiten.to(torch.cdouble) @ vectors
    spectrum = Spectrum(
        eigenvalues=eigenvalues,
        functions=functions,
        shapes=(x.T @ now / count).to(torch.cdouble) @ duals.T * (1 + (eigenvalues.imag > 0)),
        mean=mean,
        drift=shift.to(torch.cdouble) @ functions,
        residuals=residuals,
        # Noise on x shrinks an eigenvalue by about half its squared residual.
        errors=torch.hypot(sampling, residuals.square() / 2),
    )
    if not differentiable:
        return spectrum
    eigenvalues, vectors = _perturbed(live[0] @ whiten, live[1] @ whiten, *every)
    return replace(
        spectrum,
        eigenvalues=eigenvalues[order],
        functions=whiten.to(torch.cdouble) @ vectors[:, order],
        mean=live[0].mean(0),
    )


def _features(name: str, given: object) -> Tensor:
    """In float64. A real tensor keeps its device and its graph."""
    if isinstance(given, Tensor) and not given.is_complex():
        return given.double()
    return as_tensor(name, given, torch.float64).double()


def whitening(mean: Tensor, gram: Tensor) -> Tensor:
    """W ``(features, rank)`` with WᵀGW = I, which leaves out the directions that do not vary."""
    # Standardising first keeps a feature in small units from being taken for rounding error.
    scale = gram.diagonal().sqrt()
    scale = scale.where(scale > 1e-6 * mean.abs(), torch.inf)[:, None]
    variance, axes = torch.linalg.eigh(gram / scale / scale.T)
    first = int((variance <= RANK_TOLERANCE**2 * variance[-1]).sum())
    return axes[:, first:] / variance[first:].sqrt() / scale


def _order(eigenvalues: Tensor) -> Tensor:
    """Indices by falling modulus, with one of each conjugate pair."""
    order = eigenvalues.abs().argsort(descending=True, stable=True)
    return order[eigenvalues[order].imag >= 0]


def _perturbed(
    now: Tensor, later: Tensor, eigenvalues: Tensor, vectors: Tensor, duals: Tensor
) -> tuple[Tensor, Tensor]:
    """The same eigenpairs, with the gradient that first-order perturbation theory gives them."""
    now = now - now.mean(0)
    gram = now.T @ now / len(now)
    step = torch.linalg.solve(gram, now.T @ later / len(now))
    change = duals @ (step - step.detach()).to(torch.cdouble) @ vectors
    gaps = eigenvalues - eigenvalues[:, None]
    vectors = vectors + vectors @ (change * gaps.conj() / (gaps.abs() ** 2 + GAP_BROADENING**2))
    power = (vectors.conj() * (gram.to(torch.cdouble) @ vectors)).sum(0).real
    return eigenvalues + change.diagonal(), vectors / power.sqrt()


def _reflected(step: Tensor) -> Tensor:
    """A nearby stable matrix. Its eigenvectors move too: they may be nearly parallel."""
    from scipy.linalg import schur

    triangle, frame = (torch.from_numpy(part) for part in schur(step.numpy()))
    first = 0
    while first < len(triangle):
        size = 1 + int(first + 1 < len(triangle) and triangle[first + 1, first] != 0)
        block = triangle[first : first + size, first : first + size]
        block /= block.det().abs().pow(2 / size).clamp(min=1)
        first += size
    return frame @ triangle @ frame.T

"""Least-squares amplitudes of known modes. Real vectors hold all real parts, then imaginary."""

import torch
from einops import einsum
from torch import Tensor


def to_real(amplitudes: Tensor) -> Tensor:
    """Complex ``(..., modes)`` as ``(..., 2 modes)``."""
    return torch.cat([amplitudes.real, amplitudes.imag], dim=-1)


def to_complex(parts: Tensor) -> Tensor:
    """The inverse of ``to_real``."""
    return torch.complex(*parts.chunk(2, dim=-1))


def normal_equations(
    mixing: Tensor, decays: Tensor, observed: Tensor, overlap: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The system whose solution q minimises ‖observed - Re(mixing (q decays))‖².

    Args:
        mixing: Complex, ``(features, modes)``.
        decays: Complex, ``(batch, time, modes)``, and 0 for frames that do not count.
        observed: ``(batch, time, features)``.
        overlap: ``(batch, time, features, features)``, the Gram matrix of the features over the
            sensors present in each frame. By default the identity.

    Returns:
        The matrix ``(batch, 2 modes, 2 modes)`` and the right-hand side ``(batch, 2 modes)``.
    """
    if overlap is None:
        plain = (mixing.T @ mixing) * (decays.mT @ decays)
        mixed = (mixing.mH @ mixing) * (decays.mH @ decays)
    else:
        response = mixing * decays[:, :, None]
        weighted = overlap.to(torch.cdouble) @ response
        plain = einsum(response, weighted, "b t f m, b t f n -> b m n")
        mixed = einsum(response.conj(), weighted, "b t f m, b t f n -> b m n")
    upper = to_real((mixed + plain).conj())
    lower = to_real(1j * (mixed - plain).conj())
    right = (decays * (observed.to(torch.cdouble) @ mixing)).sum(1).conj()
    return torch.cat([upper, lower], dim=-2) / 2, to_real(right)

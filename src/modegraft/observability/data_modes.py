"""The Koopman modes of a model's input, which its latent state should be able to observe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.dictionaries import lift
from modegraft.observability.reduction import covariance, narrow, rows, trajectories
from modegraft.observability.replay import ReplayBuffer, pair_rows
from modegraft.spectrum import edmd

MIN_MODULUS = 0.5
MAX_MODES = 16
MAX_PARENTS = 4
PERSISTENCE = 8
GOAL = 0.9
READOUT_NOISE = 0.03
EXTRA_NOISE = 0.12
EARLY_FITS = 1, 4, 15, 64
REFIT_EVERY = 256
SAMPLE_EVERY = 16


class DataModes:
    """Linear functions of the input frames that persist from one frame to the next.

    They are found in closed form and scaled to unit variance, so a faint mode counts as much as a
    strong one, and noise does not count however loud it is.

    Attributes:
        functions: ``(inputs, channels)``, giving uncorrelated channels, the most important first.
        moduli: ``(channels,)``, the size of each channel's eigenvalue, at most 1.
        noise: The share of the input's variance that no linear step predicts.
    """

    def __init__(self, count: int | None) -> None:
        self.count = count
        self.buffer = ReplayBuffer()
        self.functions, self.moduli, self.noise = torch.empty(0, 0), torch.empty(0), 0.0

    def update(self, passes: Sequence[Latents], step: int, generator: torch.Generator) -> None:
        """Sample the inputs and refit: often at first, then rarely, since data does not drift."""
        given = next((one for one in passes if one.inputs is not None), None)
        if given is None or given.inputs is None:
            return
        if step < SAMPLE_EVERY or step % SAMPLE_EVERY == 0:
            table = pair_rows(narrow(given.inputs.flatten(2)), given.times, generator)
            if self.buffer.chunks and self.buffer.chunks[0].shape[1] != table.shape[1]:
                return
            self.buffer.add(table)
        if (step in EARLY_FITS or step % REFIT_EVERY == 0) and (pairs := self.buffer.pairs()):
            self._fit(pairs.now, pairs.later)

    def unexplained(self, passes: Sequence[Latents]) -> Tensor | None:
        """The variance ``(channels,)`` of each mode that a linear readout of the latent misses.

        The readout sees the latent through a little noise, so shrinking it hides the modes too.
        Noisier input adds more, which keeps the modes well above what leaks into the latent.
        A latent of d dimensions is asked for the leading d channels only.
        """
        blocks = []
        for one in passes if len(self.moduli) else ():
            frames = None if one.inputs is None else narrow(one.inputs.flatten(2))
            if frames is not None and frames.shape[2] == len(self.functions):
                states = trajectories(one)
                width = states.shape[2]
                modes = frames @ self.functions[:, :width].to(frames)
                blocks.append(torch.cat([states, modes], dim=2))
        if not blocks or len(table := rows(blocks)) < 2:
            return None
        joint = covariance(table)
        own, shared = joint[:width].split([width, len(joint) - width], dim=1)
        blur = (READOUT_NOISE + EXTRA_NOISE * self.noise) ** 2 + 1e-12 * float(own.detach().trace())
        readout = torch.linalg.solve(own + blur * torch.eye(width).to(own), shared)
        return joint.diagonal()[width:] - (shared * readout).sum(0)

    def shortfall(self, unexplained: Tensor) -> Tensor:
        """Σ |λ|⁴ relu(goal |λ| - R²)². The noise in a mode, about 1 - |λ|, need not be kept.

        The goal is 0.9 for clean input. It nears 1 for noisy input, or noise would fill the rest.
        """
        moduli = self.moduli[: len(unexplained)].to(unexplained)
        goal = GOAL + (1 - GOAL) * self.noise
        return (unexplained - (1 - goal * moduli)).relu().square() @ moduli**4

    def observed(self, unexplained: Tensor) -> float:
        """The least share of a mode's predictable variance that the readout recovers."""
        moduli = self.moduli[: len(unexplained)].to(unexplained)
        return float(((1 - unexplained) / moduli).min().clamp(0, 1))

    def state_dict(self) -> dict[str, Any]:
        fit = self.functions, self.moduli, self.noise
        return {"pairs": list(self.buffer.chunks), "fit": list(fit)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.chunks = list(state["pairs"])
        self.functions, self.moduli, self.noise = state["fit"]

    def _fit(self, now: Tensor, later: Tensor) -> None:
        spectrum = edmd(now, later)
        now, later = now - now.mean(0), later - later.mean(0)
        functions, owners = spectrum.channels()
        moduli = spectrum.eigenvalues.abs().clamp(max=1)
        # The eigenvalues of white noise fill a disc of radius √(inputs / pairs).
        threshold = max(MIN_MODULUS, 3 * (now.shape[1] / len(now)) ** 0.5)
        persistent = moduli[owners] > threshold
        functions, owners = functions[:, persistent], owners[persistent]
        values = now @ functions
        chosen = _choose(now, values, owners, moduli, min(self.count or MAX_MODES, MAX_MODES))
        # Orthonormal channels in this order span the same invariant subspaces, as in a Schur form.
        triangle = torch.linalg.qr(values[:, chosen] / len(now) ** 0.5).R
        self.functions = functions[:, chosen] @ torch.linalg.pinv(triangle)
        self.moduli = moduli[owners[chosen]]
        self.noise = 1 - _share_fitted(later, now) if len(chosen) else 0.0


def _choose(
    frames: Tensor, values: Tensor, owners: Tensor, moduli: Tensor, count: int
) -> list[int]:
    """The channels of up to ``count`` modes, each the one that adds most to what is explained.

    Args:
        frames: Centred, ``(rows, inputs)``.
        values: The candidate channels at those frames, ``(rows, channels)``.
        owners: The mode ``(channels,)`` that each belongs to.
        moduli: ``(modes,)``.
    """
    unit = values / values.norm(dim=0).clamp(min=1e-150)
    waiting: list[int] = owners.unique().tolist()
    chosen: list[int] = []
    while waiting and len(owners[chosen].unique()) < count:
        energy = torch.zeros_like(moduli).index_add(0, owners, (frames.T @ unit).square().sum(0))
        mode = waiting.pop(int((energy * moduli**PERSISTENCE)[waiting].argmax()))
        own = (owners == mode).nonzero()[:, 0].tolist()
        if chosen:
            # A harmonic, a polynomial in stronger modes, says nothing new about the state.
            cubics = lift("polynomial", unit[:, chosen[:MAX_PARENTS]] * len(unit) ** 0.5, unit)
            if _share_fitted(unit[:, own], cubics - cubics.mean(0)) > moduli[mode] / 2:
                continue
        chosen += own
        basis = torch.linalg.qr(unit[:, own]).Q
        frames = frames - basis @ (basis.T @ frames)
    return chosen


def _share_fitted(targets: Tensor, features: Tensor) -> float:
    """R² of the least-squares fit of centred targets to centred features."""
    shared = features.T @ targets
    fitted = (shared * (torch.linalg.pinv(features.T @ features, hermitian=True) @ shared)).sum()
    return float((fitted / targets.square().sum().clamp(min=1e-300)).clamp(0, 1))

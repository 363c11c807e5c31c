"""The Koopman modes of a model's input, which its latent state should be able to observe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from modegraft.latents import Latents
from modegraft.observability.dictionaries import lift
from modegraft.observability.koopman import Modes
from modegraft.observability.ranks import Ranks
from modegraft.observability.readout import read_out
from modegraft.observability.reduction import narrow, stacked
from modegraft.observability.replay import MAX_CHUNKS, Pairs, ReplayBuffer
from modegraft.observability.sampling import Run, Sampler
from modegraft.spectrum import whitening

MIN_MODULUS = 0.5
MAX_MODES = 16
MAX_PARENTS = 4
PERSISTENCE = 8
GOAL = 0.9
READOUT_NOISE = 0.03
EXTRA_NOISE = 0.25
EARLY_FITS = 3, 15, 64, 256
REFIT_EVERY = 1024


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
        self.buffer = ReplayBuffer(fresh=MAX_CHUNKS)
        self.functions, self.moduli, self.noise = torch.empty(0, 0), torch.empty(0), 0.0

    @property
    def blur(self) -> float:
        """The variance of the noise through which a readout sees the latent.

        With it, shrinking the latent hides the modes too. Noisier input adds more, which keeps
        the modes well above what leaks into the latent.
        """
        return (READOUT_NOISE + EXTRA_NOISE * self.noise) ** 2

    def update(self, passes: Sequence[Latents], step: int, sampler: Sampler) -> None:
        """Sample the inputs and refit: often at first, then rarely, since data does not drift."""
        given = next((one for one in passes if one.inputs is not None), None)
        if given is None or given.inputs is None:
            return
        table = sampler.pairs([Run(given.inputs.flatten(2), len(given.inputs), given.times)])
        if self.buffer.chunks and self.buffer.chunks[0].table.shape[1] != table.shape[1]:
            return
        self.buffer.add(table)
        if (step in EARLY_FITS or step % REFIT_EVERY == 0) and (pairs := self.buffer.pairs()):
            self._fit(pairs)

    def channels(self, passes: Sequence[Latents], limit: int) -> Tensor | None:
        """The first ``limit`` channels at every frame of ``passes``, if each shows such frames."""
        if not len(self.moduli) or not passes or any(one.inputs is None for one in passes):
            return None
        frames = [narrow(one.inputs.flatten(2)) for one in passes if one.inputs is not None]
        if any(block.shape[2] != len(self.functions) for block in frames):
            return None
        if self.functions.device != frames[0].device:
            self.functions, self.moduli = (x.to(frames[0]) for x in (self.functions, self.moduli))
        return stacked(frames) @ self.functions[:, :limit]

    def shortfall(self, unexplained: Tensor) -> Tensor:
        """Σ |λ|⁴ relu(goal |λ| - R²)². The noise in a mode, about 1 - |λ|, need not be kept.

        The goal is 0.9 for clean input. It nears 1 for noisy input, or noise would fill the rest.
        """
        moduli = self.moduli[: len(unexplained)]
        goal = GOAL + (1 - GOAL) * self.noise
        return (unexplained + (goal * moduli - 1)).relu().square() @ moduli**4

    def metrics(self, passes: Sequence[Latents]) -> dict[str, float]:
        """How many channels are asked for, and the least share of one that a readout recovers."""
        shown = [one for one in passes if one.inputs is not None and not one.field]
        blocks = [narrow(one.vectors(one.states)) for one in shown]
        width = blocks[0].shape[2] if blocks else 0
        if (targets := self.channels(shown, width)) is None:
            return {"data_modes": 0.0, "observed": 0.0}
        table = torch.cat([stacked(blocks), targets], dim=1)
        shares = (1 - read_out(table, width, self.blur, Ranks())[1]) / self.moduli[:width]
        return {"data_modes": float(len(shares)), "observed": float(shares.min().clamp(0, 1))}

    def state_dict(self) -> dict[str, Any]:
        return {"pairs": self.buffer.tables(), "fit": [self.functions, self.moduli, self.noise]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.restore(state["pairs"])
        self.functions, self.moduli, self.noise = state["fit"]

    def _fit(self, pairs: Pairs) -> None:
        if (modes := Modes.fit("linear", pairs)) is None:
            return
        now, later = (frames - frames.mean(0) for frames in pairs[:2])
        functions, owners = modes.spectrum.channels()
        moduli = modes.spectrum.eigenvalues.abs().clamp(max=1)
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
    cubics = unit[:, :0]
    while waiting and len(owners[chosen].unique()) < count:
        energy = torch.zeros_like(moduli).index_add(0, owners, (frames.T @ unit).square().sum(0))
        mode = waiting.pop(int((energy * moduli**PERSISTENCE)[waiting].argmax()))
        own = (owners == mode).nonzero()[:, 0].tolist()
        # A harmonic, a polynomial in stronger modes, says nothing new about the state.
        if (cubics.T @ unit[:, own]).square().sum() > len(own) * moduli[mode] / 2:
            continue
        if len(chosen) < MAX_PARENTS and waiting:
            parents = unit[:, (chosen + own)[:MAX_PARENTS]] * len(unit) ** 0.5
            cubics = _orthonormal(lift("polynomial", parents, parents))
        chosen += own
        basis = torch.linalg.qr(unit[:, own]).Q
        frames = frames - basis @ (basis.T @ frames)
    return chosen


def _orthonormal(features: Tensor) -> Tensor:
    """An orthonormal basis ``(rows, rank)`` of the centred features."""
    mean = features.mean(0)
    features = features - mean
    return features @ (
        whitening(mean, features.T @ features / len(features)) / len(features) ** 0.5
    )


def _share_fitted(targets: Tensor, features: Tensor) -> float:
    """R² of the least-squares fit of centred targets to centred features."""
    fitted = (_orthonormal(features).T @ targets).square().sum()
    return float((fitted / targets.square().sum().clamp(min=1e-300)).clamp(0, 1))

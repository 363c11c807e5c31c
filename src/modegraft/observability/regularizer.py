"""The default form of the observability regularizer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from modegraft.errors import InputError, check_count
from modegraft.latents import Latents
from modegraft.observability.penalties import collapse, mode_variances, separation, whitening
from modegraft.observability.replay import ReplayBuffer
from modegraft.spectrum import edmd
from modegraft.table import modal_table

if TYPE_CHECKING:
    from pandas import DataFrame

SEPARATION_WEIGHT = 1e-2
COLLAPSE_WEIGHT = 1e-3
MAX_MODES = 32
MAX_WIDTH = 128
PAIRS_PER_STEP = 256
CAPACITY = 4096
REFRESH_EVERY = 20


class ObservabilityRegularizer:
    """Keeps the leading Koopman modes of a latent state distinguishable.

    The loss is ``separation``, with a weight that falls to 0 a third of the way through training,
    plus ``collapse``, which stays. Both act on an orthonormal basis of the modes' subspace.

    Args:
        modes: How many modes to keep apart, a conjugate pair counting as one. By default, every
            direction that the batch resolves, up to 32.
        total_steps: The length of training, in calls.
        weight: Multiplies the whole penalty.
    """

    def __init__(
        self, *, modes: int | None = None, total_steps: int = 1000, weight: float = 1.0
    ) -> None:
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise InputError(f"weight is {weight!r}. Pass a finite number of at least 0.")
        self.count = None if modes is None else check_count("modes", modes)
        self.total_steps = check_count("total_steps", total_steps)
        self.weight = float(weight)
        self.steps = 0
        self.buffer = ReplayBuffer(CAPACITY)
        self._generator = torch.Generator().manual_seed(0)
        self._width: int | None = None
        self._sketch: Tensor | None = None
        self._basis: Tensor | None = None
        self._cuts: list[int] = []
        self._latest: tuple[Tensor, Tensor] | None = None

    def __call__(self, states: Tensor, t: Tensor | None = None) -> Tensor:
        """Take a step, and return the 0-d penalty for ``(batch, time, *latent)`` at times ``t``."""
        if states.ndim < 3 or not states.numel() or (t is not None and len(t) != states.shape[1]):
            raise InputError(
                f"states has shape {tuple(states.shape)}. "
                "Pass (batch, time, *latent), with one entry of t for each time."
            )
        passes = [Latents(states, None if t is None else torch.as_tensor(t))]
        self.update(passes)
        return self.loss(passes)

    @torch.no_grad()
    def update(self, passes: Sequence[Latents]) -> None:
        """Feed the replay buffer, refresh the modes when that is due, and count the step."""
        refresh = self.steps % REFRESH_EVERY == 0
        pairs = [pair for latents in passes for pair in self._pairs(latents)]
        if refresh and not pairs:
            pairs = list(self._stepped(passes[-1]))
        if pairs:
            now, later, lags = (torch.cat(part) for part in zip(*pairs, strict=True))
            chosen = torch.randperm(len(lags), generator=self._generator)[:PAIRS_PER_STEP]
            self.buffer.add(now[chosen], later[chosen], lags[chosen])
        if refresh or self._basis is None:
            states = self._states(passes)
            if self._directions(states) == states.shape[1]:
                self._basis = None
            elif len(states):
                self._refresh(states)
        self.steps += 1

    def loss(self, passes: Sequence[Latents]) -> Tensor:
        """The 0-d penalty under the present modes and weight."""
        states = self._states(passes)
        dtype = torch.promote_types(passes[0].states.real.dtype, torch.float32)
        if not len(states):
            return states.sum().to(dtype)
        basis = torch.eye(states.shape[1]) if self._basis is None else self._basis
        basis = basis[:, : None if self._basis is None else self._directions(states)].to(states)
        values = states @ basis
        if all(one.physical for one in passes):
            # Data fixes these states' units and keeps them from collapsing, so the target is
            # the data's own covariance, and the weight follows a loss in small units down.
            starts = self._states([replace(one, states=one.states[:, :1]) for one in passes])
            whiten, size = whitening(starts.detach() @ basis)
            weight = self._decaying_weight * size.clamp(max=1)
            total = weight * separation(mode_variances(values @ whiten))
        else:
            variances = mode_variances(values)
            total = self._decaying_weight * separation(variances)
            total = total + self.weight * COLLAPSE_WEIGHT * collapse(variances)
        self._latest = total.detach(), values.detach()
        return total.to(dtype)

    def metrics(self) -> dict[str, float]:
        """Figures of the latest penalty. Empty before the first."""
        if self._latest is None:
            return {}
        total, values = self._latest
        variances = mode_variances(values).clamp(min=0)
        mean = variances.mean().clamp(min=1e-300)
        figures: dict[str, Tensor | float] = {
            "penalty": total,
            "weight": self._decaying_weight,
            "sigma_min": variances[0].sqrt(),
            "sigma_min_scale_free": (variances[0] / mean).sqrt(),
            "effective_rank": torch.special.entr(variances / mean / len(variances)).sum().exp(),
            "latent_scale": variances.mean().sqrt(),
            "directions": len(variances),
            "pairs": len(self.buffer),
        }
        return {name: float(value) for name, value in figures.items()}

    def modes(self) -> DataFrame:
        """The Koopman modes of the replay buffer, by rising frequency."""
        if len(self.buffer) < 2:
            raise InputError(
                "No pairs of successive latent states have been seen. Call penalty() after a "
                "forward pass that spans two times or more, or attach with transition=."
            )
        now, later, lag = self.buffer.pairs()
        spectrum = edmd(now, later)
        kept = slice(self.count)
        energy = spectrum.shapes.abs().square().sum(0) / (1 + (spectrum.eigenvalues.imag > 0))
        return modal_table(spectrum.poles[kept] / lag, energy[kept])

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to resume, as tensors and plain numbers."""
        return {
            "steps": self.steps,
            "pairs": list(self.buffer.chunks),
            "generator": self._generator.get_state(),
            "basis": self._basis,
            "cuts": self._cuts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from ``state_dict``."""
        self.steps, self._basis, self._cuts = state["steps"], state["basis"], state["cuts"]
        self.buffer.chunks = list(state["pairs"])
        self._generator.set_state(state["generator"].cpu())

    @property
    def _decaying_weight(self) -> float:
        progress = max(self.steps - 1, 0) / self.total_steps
        return self.weight * SEPARATION_WEIGHT * max(1 - 3 * progress, 0)

    def _vectors(self, latents: Latents, states: Tensor) -> Tensor:
        """``(samples, time, dim)`` in float64, on a fixed random subspace if very wide."""
        vectors = latents.vectors(states).double()
        width = vectors.shape[-1]
        if self._width not in (None, width):
            raise InputError(
                f"The latent state had {self._width} dimensions and now has {width}. "
                "Attach at a site whose output is (batch, time, *latent) with a fixed latent size."
            )
        self._width = width
        if width <= MAX_WIDTH:
            return vectors
        if self._sketch is None:
            draw = torch.randn(width, MAX_WIDTH, generator=torch.Generator().manual_seed(0))
            self._sketch = torch.linalg.qr(draw.double()).Q
        return vectors @ self._sketch.to(vectors.device)

    def _states(self, passes: Sequence[Latents]) -> Tensor:
        states = torch.cat([self._vectors(one, one.states).flatten(0, 1) for one in passes])
        return states[states.isfinite().all(1)]

    def _pairs(self, latents: Latents) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Successive states within each trajectory, earlier first, and their lags."""
        states = self._vectors(latents, latents.states)
        if latents.before is not None:
            before = self._vectors(latents, latents.before[:, None])[:, 0]
            yield before, states[:, 0], states.new_ones(len(states))
        if states.shape[1] > 1:
            times = torch.arange(states.shape[1]) if latents.times is None else latents.times
            lags = times.to(states).diff()
            if lags[0] < 0:
                states, lags = states.flip(1), -lags.flip(0)
            yield (
                states[:, :-1].flatten(0, 1),
                states[:, 1:].flatten(0, 1),
                lags.repeat(len(states)),
            )

    def _stepped(self, latents: Latents) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Pairs for a pass of a single step, made by applying its transition."""
        if latents.transition is not None:
            now = latents.states[:, -1]
            later = latents.transition(now)
            if later.shape != now.shape:
                raise InputError(
                    f"transition maps shape {tuple(now.shape)} to {tuple(later.shape)}. "
                    "It must return the next latent state, in the same shape."
                )
            yield from self._pairs(Latents(torch.stack([now, later], 1), field=latents.field))

    def _directions(self, states: Tensor) -> int:
        """How many directions to penalise: no more than the batch resolves, in whole modes."""
        limit = min(states.shape[1], max(len(states) // 2, 1))
        if self.count is None:
            limit = min(limit, MAX_MODES)
        elif self.count <= len(self._cuts):
            limit = min(limit, self._cuts[self.count - 1])
        else:
            limit = min(limit, sum(self._cuts[-1:]) + self.count - len(self._cuts))
        splits_pair = limit not in self._cuts and limit + 1 in self._cuts
        return limit - 1 if splits_pair and limit > 1 else limit

    def _refresh(self, states: Tensor) -> None:
        """Order the latent's directions: modes by falling modulus, then principal axes."""
        centred = states - states.mean(0)
        columns = [torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)]
        self._cuts = []
        if len(self.buffer) > 1 and len((pairs := self.buffer.pairs())[0]) > 1:
            spectrum = edmd(*pairs[:2])
            used = torch.stack([spectrum.eigenvalues.imag >= 0, spectrum.eigenvalues.imag > 0], 1)
            columns.insert(0, torch.view_as_real(spectrum.functions)[:, used])
            self._cuts = used.sum(1).cumsum(0).tolist()
        self._basis = torch.linalg.qr(torch.cat(columns, dim=1)).Q

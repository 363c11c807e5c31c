"""The errors of forecasts on held-out windows, by horizon."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from modegraft.coupling.marquardt import octaves
from modegraft.data.trajectories import Trajectories
from modegraft.data.windows import Batch, Windows
from modegraft.modal.basis import Basis
from modegraft.model import ModalModel
from modegraft.motion.base import Start
from modegraft.taps import evaluating
from modegraft.verdict import Columns

HORIZON = 48
MAX_VALUES = 2_000_000
NOISE_HORIZON = 8
EXACT = 1e-5


def start_of(batch: Batch, known: int) -> Start:
    """A batch's first frames, on one clock if they all keep to whole steps."""
    ticks = torch.arange(batch.ticks.shape[1]).to(batch.ticks)
    even = ((batch.ticks - ticks.minimum(batch.ticks[:, -1:])).abs() < 1e-3).all()
    inputs = batch.inputs if batch.inputs.numel() else None
    return Start(batch.frames[:, :known], ticks[None] if even else batch.ticks, inputs)


def mean_score(trials: Sequence[Trial], model: ModalModel) -> float:
    """The geometric mean of the trials' scores."""
    return math.prod(trial.score(model) for trial in trials) ** (1 / len(trials))


@dataclass(frozen=True)
class Trial:
    """Forecasts of held-out ``data`` from ``context`` frames, in the units of ``basis``."""

    data: Trajectories
    basis: Basis
    context: int = 1
    horizon: int = HORIZON
    exact: bool = False
    values: int = MAX_VALUES

    @cached_property
    def known(self) -> int:
        """How many first frames are given: unless ``exact``, no more than a third of a window."""
        third = max(max(map(len, self.data.times)) // 3, 1)
        return self.context if self.exact else min(self.context, third)

    @cached_property
    def batch(self) -> Batch:
        """The windows."""
        windows = Windows(self.data)
        length = min(self.known + self.horizon, windows.longest)
        count = min(max(self.values // length // len(self.basis.mean), 2), 128)
        return windows.spread(count, length, least=max(self.known + 1, (self.known + length) // 2))

    def errors(self, model: ModalModel) -> Tensor:
        """Relative to the data's variation, at each later frame: ``(horizon,)``."""
        device = model.energy.device

        def forecast(batch: Batch) -> Tensor:
            features = model.rollout(start_of(batch.to(device), self.known))[:, self.known :]
            return model.basis.restore(model.motion.standard(model.basis, features))

        with evaluating(model):
            return self._relative(forecast)

    def score(self, model: ModalModel) -> float:
        """The geometric mean of the errors, with as many horizons in each doubling."""
        errors = self.errors(model)
        return float(errors[octaves(len(errors)) - 1].log().nanmean().exp())

    def is_noise(self, model: ModalModel) -> bool:
        """Whether what the model misses does not build up, as anything but noise would."""
        errors = self.errors(model)[:NOISE_HORIZON]
        return bool(errors.max() < EXACT or (errors.max() < 1.15 * errors[0] and errors[0] < 0.5))

    def columns(self, **models: ModalModel) -> Columns:
        """The errors of each model and of the last known frame repeated, with their horizons."""
        ticks = self.batch.ticks
        ahead = ticks[:, self.known :] - ticks[:, self.known - 1, None]
        ahead = ahead.where(ticks.diff()[:, self.known - 1 :] > 0, torch.nan).nanmedian(0).values
        columns = {"horizon": ahead * self.data.step}
        columns |= {name: self.errors(model) for name, model in models.items()}
        columns["persistence"] = self._relative(lambda batch: batch.frames[:, self.known - 1, None])
        measured = torch.stack([*columns.values()]).isfinite().all(0)
        return {name: column[measured].tolist() for name, column in columns.items()}

    def _relative(self, forecast: Callable[[Batch], Tensor]) -> Tensor:
        basis, sums = self.basis, torch.zeros(2, 1, dtype=torch.float64)
        size = max(MAX_VALUES // self.batch.frames[0].numel(), 1)
        for batch in map(Batch, *(part.split(size) for part in self.batch), strict=True):
            target = basis.standardize(batch.frames[:, self.known :].to(basis.mean.device))
            miss = basis.standardize(forecast(batch).to(target.device)) - target
            both = miss, target.masked_fill_(miss.isnan(), 0)
            sums = (
                sums
                + torch.stack([x.nan_to_num_().square_() @ basis.weights for x in both])
                .sum(1)
                .cpu()
            )
        return (sums[0] / sums[1]).sqrt().clamp(min=1e-12)

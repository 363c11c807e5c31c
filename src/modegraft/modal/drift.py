"""What the modes leave over, where that wanders slowly enough to be worth forecasting."""

import math
from itertools import product

import torch
from torch import Tensor, nn

from modegraft.modal.poles import scan
from modegraft.modal.series import Series, padded
from modegraft.modal.subspace import successive

MIN_GAIN = 0.1
MIN_MEMORY = 0.3


class Drift(nn.Module):
    """Damped exponential smoothing of the misfit. It is off unless ``fit`` finds that it helps.

    The misfit is averaged over the last ``window`` steps, and fades over ``lifetime`` steps.
    """

    window: Tensor
    lifetime: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.ones(()).double())
        self.register_buffer("lifetime", torch.zeros(()).double())

    def forward(self, misfit: Tensor, seen: Tensor, ticks: Tensor) -> Tensor:
        """The drift at ``ticks`` ``(batch, time)``, from ``(batch, k, features)`` at ``seen``."""
        weights = ((seen - seen[:, -1:]) / self.window).softmax(1)
        level = (weights[..., None] * misfit).sum(1, keepdim=True)
        ahead = (ticks - seen[:, -1:])[..., None]
        return level * (-ahead.abs() / self.lifetime).exp() * (ahead > 0)

    def fit(self, series: Series, misfit: Tensor) -> None:
        """Choose the setting that best forecasts ``(frames, features)`` within the record."""
        if noise_memory(series, misfit) < MIN_MEMORY:
            return
        values, length = padded(misfit, series.valid), series.valid.shape[1]
        leads = {max(length // parts, 1) for parts in (length, 20, 8, 4)}
        windows = [w for w in (0.3, 1.0, 2.0, 4.0, 10.0, 30.0) if w < max(series.span / 4, 1)]
        levels = {window: _smoothed(values, series.ticks, window) for window in windows}

        def error(window: float, lifetime: float) -> float:
            total = 0.0
            for lead in leads:
                fade = (-(series.ticks[:, lead:] - series.ticks[:, :-lead]) / lifetime).exp()
                miss = values[:, lead:] - levels[window][:, :-lead] * fade[..., None]
                total += float(miss[series.valid[:, lead:]].square().sum())
            return total

        lifetimes = [math.inf, *(series.span / 4**power for power in range(4))]
        best = min(product(windows, lifetimes), key=lambda setting: error(*setting))
        if error(*best) < (1 - MIN_GAIN) * error(windows[0], 1e-9):
            self.window.fill_(best[0])
            self.lifetime.fill_(best[1])


def noise_memory(series: Series, misfit: Tensor) -> float:
    """The share of ``(frames, features)`` that is still there a frame later, from 0 to below 1."""
    now, later = successive(padded(misfit, series.valid), series.valid)
    memory = float((now * later).sum() / now.square().sum().clamp(min=1e-300))
    # Least squares falls short by about this much in a short sequence.
    return min(max(memory + (1 + 3 * memory) / series.valid.shape[1], 0), 1 - 0.1 / series.span)


def _smoothed(values: Tensor, ticks: Tensor, window: float) -> Tensor:
    """The exponentially weighted mean up to and including each frame."""
    stacked = torch.cat([values, torch.ones_like(values[..., :1])], dim=2)
    sums = scan((-ticks.diff(prepend=ticks[:, :1]) / window).exp()[..., None], stacked)
    return sums[..., :-1] / sums[..., -1:]

"""What the modal bottleneck is compared with: a GRU and an unconstrained state-space model."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

CONTEXT = 8


class Forecaster(nn.Module):
    """Continues ``(batch, CONTEXT, points)`` to ``(batch, length, points)``."""

    def recurrence(self) -> Tensor:
        """The square matrix that acts on the state at every step."""
        raise NotImplementedError


class Recurrent(Forecaster):
    """A GRU that reads the first frames and then runs on its own."""

    def __init__(self, points: int, size: int) -> None:
        super().__init__()
        self.gru, self.decoder = nn.GRU(points, size, batch_first=True), nn.Linear(size, points)

    def forward(self, start: Tensor, length: int) -> Tensor:
        return self.decoder(self.gru(pad(start, (0, 0, 0, length - start.shape[1])))[0])

    def recurrence(self) -> Tensor:
        return self.gru.get_parameter("weight_hh_l0").chunk(3)[2]


class StateSpace(Forecaster):
    """z' = zA with any A, between a linear encoder and a linear decoder."""

    def __init__(self, points: int, size: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(CONTEXT * points, size, bias=False)
        self.decoder = nn.Linear(size, points, bias=False)
        skew = 0.1 * torch.randn(size, size)
        self.step = nn.Parameter(0.99 * torch.matrix_exp(skew - skew.T))

    @classmethod
    def from_data(cls, values: Tensor, size: int) -> Self:
        """By subspace identification on ``(batch, time, points)``."""
        points, delays = values.shape[2], values.shape[1] // 5
        windows = values.double().unfold(1, delays, 1).transpose(2, 3).flatten(2)
        axes = torch.svd_lowrank(windows.flatten(0, 1), q=size + 10, niter=4)[2][:, :size]
        states = windows @ axes
        step = torch.linalg.lstsq(states[:, :-1].flatten(0, 1), states[:, 1:].flatten(0, 1))[0]
        self = cls(points, size)
        self.step.data, self.decoder.weight.data = step.float(), axes[:points].float()
        self.encoder.weight.data = torch.linalg.pinv(axes[: CONTEXT * points]).float()
        return self

    def forward(self, start: Tensor, length: int) -> Tensor:
        states, power = self.encoder(start.flatten(1))[:, None], self.step + 0
        while states.shape[1] < length:
            states, power = torch.cat([states, states @ power], dim=1), power @ power
        return self.decoder(states[:, :length])

    def recurrence(self) -> Tensor:
        return self.step


def of_size(make: Callable[[int], Forecaster], parameters: int) -> Forecaster:
    """The model whose parameter count is nearest to ``parameters``."""
    return min(map(make, range(2, 64)), key=lambda model: abs(count_parameters(model) - parameters))


def count_parameters(model: nn.Module) -> int:
    """The number of trained values."""
    return sum(p.numel() for p in model.parameters() if p.requires_grad)

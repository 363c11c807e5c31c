"""A learned encoder: the first frames to amplitudes and to slowly varying forcing."""

import torch
from torch import Tensor, nn

from modegraft.errors import InputError, check_count
from modegraft.modal.amplitudes import to_complex

KNOTS = 4


class LearnedEncoder(nn.Module):
    """A linear map plus an MLP, from the first ``frames`` evenly spaced frames.

    Args:
        features: The size of a frame.
        modes: The number of amplitudes.
        frames: How many of the first frames to read.
        forcing: Channels of forcing to infer. Each is piecewise linear through four values over
            ``horizon`` steps, and constant after them, so it is bounded.
        horizon: See ``forcing``.
        width: Of the MLP's hidden layer.
    """

    def __init__(
        self,
        features: int,
        modes: int,
        *,
        frames: int = 8,
        forcing: int = 0,
        horizon: int = 100,
        width: int = 32,
    ) -> None:
        super().__init__()
        self.frames, self.horizon = check_count("frames", frames), check_count("horizon", horizon)
        self.modes, self.forcing = modes, check_count("forcing", forcing, minimum=0)
        size, outputs = 2 * frames * features, 2 * modes + KNOTS * forcing
        self.linear = nn.Linear(frames * features, outputs, bias=False)
        self.mlp = nn.Sequential(nn.Linear(size, width), nn.Tanh(), nn.Linear(width, outputs))
        self.double()

    def forward(self, start: Tensor, ticks: Tensor) -> tuple[Tensor, Tensor]:
        """Amplitudes ``(batch, modes)`` and forcing ``(batch, time, channels)``.

        Args:
            start: ``(batch, k, features)``. NaN means not observed.
            ticks: ``(batch, time)``, the steps at which the forcing is wanted.
        """
        if start.shape[1] < self.frames:
            raise InputError(
                f"start has {start.shape[1]} frames. This encoder reads {self.frames}."
            )
        start = start[:, : self.frames].double()
        values, missing = start.nan_to_num().flatten(1), start.isnan().flatten(1).double()
        output = self.linear(values) + self.mlp(torch.cat([values, missing], dim=1))
        knots = output[:, 2 * self.modes :].reshape(len(start), KNOTS, self.forcing)
        place = (ticks / self.horizon).clamp(max=1) * (KNOTS - 1)
        hats = (1 - (place[..., None] - torch.arange(KNOTS, device=place.device)).abs()).relu()
        return to_complex(output[:, : 2 * self.modes]), hats.double() @ knots

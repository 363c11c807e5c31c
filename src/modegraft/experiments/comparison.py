"""What the experiments share: a plain training loop, and errors along a forecast."""

import math
import time
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm


def by_steps(steps: int) -> Iterator[float]:
    """The progress, from 0 to 1, at each of ``steps`` steps."""
    return (step / steps for step in range(steps))


def by_time(seconds: float) -> Iterator[float]:
    """The progress, from 0 to 1, for as many steps as fit into ``seconds``."""
    began = time.perf_counter()
    while (progress := (time.perf_counter() - began) / seconds) < 1:
        yield progress


def train(
    name: str,
    model: nn.Module,
    loss: Callable[[float], Tensor],
    schedule: Iterable[float],
    rate: float = 1e-2,
) -> None:
    """Minimise ``loss(progress)`` by Adam, with a short warm-up and a cosine decay."""
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), eps=1e-16)
    for progress in tqdm(schedule, desc=name, leave=False, disable=None):
        factor = min(100 * progress + 0.05, 1) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = rate * factor
        optimizer.zero_grad()
        loss(progress).backward()
        optimizer.step()


def random_windows(values: Tensor, count: int, length: int) -> Tensor:
    """``count`` runs of ``length`` frames from ``(batch, time, *frame)``."""
    frames = torch.randint(values.shape[1] - length + 1, (count, 1)) + torch.arange(length)
    return values[torch.randint(len(values), (count, 1)), frames]


def error_by_step(forecast: Tensor, truth: Tensor) -> Tensor:
    """The relative L2 error over all trajectories ``(batch, time, *frame)``, at each time."""
    miss, size = (x.transpose(0, 1).flatten(1).norm(dim=1) for x in (forecast - truth, truth))
    return miss / size


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    """Two hidden layers of 32 tanh units."""
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs)
    )

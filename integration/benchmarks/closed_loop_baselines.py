"""What a host's users would do without modegraft. Each baseline gives a rollout function."""

import time
import warnings

import numpy as np
import torch
from torch import nn

from modegraft.experiments.comparison import random_windows, train

HOSTS = "host", "residual host", "rollout-trained host"
RATES = 1e-3, 3e-3, 1e-2, 3e-2
ODE_STEP = 0.1


def by_cpu_time(seconds):
    began = time.process_time()
    while (progress := (time.process_time() - began) / seconds) < 1:
        yield progress


class Residual(nn.Module):
    """A vector field with a linear path around it."""

    def __init__(self, field, size):
        super().__init__()
        self.field, self.linear = field, nn.Linear(size, size)

    def forward(self, t, x, args=None):
        return self.linear(x) + 0.3 * self.field(t, x)


def trained_host(system, kind, seconds, rate):
    """The host on standardized data.

    The residual FNO is u + 0.1 FNO(u), and the residual ODE has a linear path around its MLP. The
    rollout-trained host is the residual one, on rollouts that grow to 8 steps, or 32 for an ODE.
    """
    host, values = system.host(), system.train
    is_ode = values.ndim == 3
    axes = (0, 1) if is_ode else None
    mean, spread = values.mean(axes), values.std(axes)
    values = (values - mean) / spread
    if is_ode and kind != "host":
        host.vf.vf = Residual(host.vf.vf, values.shape[2])

    def roll(frame, count):
        if is_ode:
            return host(frame, ODE_STEP * torch.arange(count + 1)).transpose(0, 1)
        frames = [frame]
        for _ in range(count):
            frames.append(
                host(frames[-1]) if kind == "host" else frames[-1] + host(frames[-1]) / 10
            )
        return torch.stack(frames, dim=1)

    def loss(progress):
        doublings = (5 if is_ode else 3) if kind == "rollout-trained host" else 0
        count = 2 ** int(progress * (doublings + 1))
        batch = system.batch if is_ode else max(system.batch // max(count // 2, 1), 4)
        target = random_windows(values, batch, count + 1)
        return (roll(target[:, 0], count) - target).square().mean().log()

    train(kind, host, loss, by_cpu_time(seconds), rate)
    return torch.no_grad()(
        lambda start, count: mean + spread * roll((start - mean) / spread, count)
    )


def bopdmd(system):
    """Stable BOPDMD on all trajectories side by side, at the rank that best fits held-out ones."""
    from pydmd import BOPDMD

    values = system.train.flatten(2).double().numpy()
    fitted, held_out = values[: -len(values) // 8][:32], values[-len(values) // 8 :]
    ticks, forecasters = np.arange(values.shape[1]), []
    for rank in {min(rank, values.shape[2], len(ticks) - 1) for rank in (4, 8, 12, 16)}:
        dmd = BOPDMD(svd_rank=rank, eig_constraints={"stable", "conjugate_pairs"})
        with warnings.catch_warnings(action="ignore"):
            dmd.fit(fitted.transpose(0, 2, 1).reshape(-1, len(ticks)), ticks)
        # Each trajectory has its own copy of a mode's shape. They share the leading direction.
        copies = dmd.modes.T.reshape(len(dmd.eigs), len(fitted), -1)
        shapes = np.linalg.svd(copies, full_matrices=False).Vh[:, 0]

        def forecast(start, count, shapes=shapes, poles=dmd.eigs):
            amplitudes = np.asarray(start).reshape(len(start), -1) @ np.linalg.pinv(shapes, 1e-3)
            courses = amplitudes[:, None] * np.exp(np.arange(count + 1)[:, None] * poles)
            return torch.tensor((courses @ shapes).real).reshape(len(start), -1, *start.shape[1:])

        forecasters.append(forecast)
    return min(
        forecasters, key=lambda f: np.linalg.norm(f(held_out[:, 0], ticks[-1]).numpy() - held_out)
    )

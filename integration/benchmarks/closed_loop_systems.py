"""The systems of the closed-loop benchmark, each with a host that its users might pick.

The PDEs are solved on a finer grid and with a finer step than the data has. Their training data
has 1% noise, and their test data has none.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fft, nn

from modegraft.experiments.systems import with_noise


@dataclass(frozen=True)
class System:
    """``train`` and ``test`` are (trajectory, time, *frame), at one time ``step``."""

    train: Tensor
    test: Tensor
    step: float
    host: Callable[[], nn.Module]
    batch: int = 32


def fno(modes, width=16):
    from neuralop.models import FNO

    return FNO(n_modes=modes, in_channels=1, out_channels=1, hidden_channels=width, n_layers=3)


def node(size):
    from torchdyn.core import NeuralODE

    class Field(nn.Sequential):
        def forward(self, t, x, args=None):
            return super().forward(x)

    layers = nn.Linear(size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, size)
    return NeuralODE(Field(*layers), solver="rk4", return_t_eval=False)


def solve(state, linear, rest, step, substeps, length, frame):
    """Frames of d(state)/dt = linear state + rest(state), by integrating-factor Runge-Kutta."""
    h = step / substeps
    half, frames = (linear * h / 2).exp(), [frame(state)]
    for index in range(1, (length - 1) * substeps + 1):
        a = rest(state)
        b = rest(half * (state + h / 2 * a))
        c = rest(half * state + h / 2 * b)
        d = rest(half * (half * state + h * c))
        state = half * (half * (state + h / 6 * a) + h / 3 * (b + c)) + h / 6 * d
        if index % substeps == 0:
            frames.append(frame(state))
    return torch.stack(frames, dim=1)[:, :, None].float()


def waves(count, generator, points=128):
    """Spectra of six random Fourier modes, of mean square 1/4."""
    spectrum = torch.zeros(count, points // 2 + 1, dtype=torch.cdouble)
    spectrum[:, 1:7] = torch.randn(count, 6, dtype=torch.cdouble, generator=generator)
    return spectrum * points / 48**0.5


def line(linear, rest, generator):
    """128 trajectories of 20 steps and 16 of 200, at every other of 128 points."""
    train, test = (
        solve(waves(count, generator), linear, rest, 0.02, 10, n, lambda s: fft.irfft(s)[:, ::2])
        for count, n in ((128, 21), (16, 201))
    )
    return System(with_noise(train, 0.01, generator), test, 0.02, partial(fno, (32,)))


def advection(generator):
    """u_t + (1 + sin(2πx) / 2) u_x = 0.0002 u_xx."""
    ik = math.tau * 1j * torch.arange(65).double()
    speed = torch.sin(math.tau * torch.arange(128).double() / 128) / 2
    return line(2e-4 * ik**2 - ik, lambda s: -fft.rfft(speed * fft.irfft(ik * s)), generator)


def burgers(generator):
    """u_t + (u + 0.15 u²)_x = 0.004 u_xx."""
    ik = math.tau * 1j * torch.arange(65).double()
    return line(4e-3 * ik**2 - ik, lambda s: -0.15 * ik * fft.rfft(fft.irfft(s) ** 2), generator)


def navier_stokes(generator):
    """Decaying vorticity on a 2π square at viscosity 0.02, at 32 x 32 of 64 x 64 points."""
    kx, ky = fft.fftfreq(64, 1 / 64)[:, None], fft.rfftfreq(64, 1 / 64)[None]
    square = kx**2 + ky**2
    stream = 1 / square.where(square > 0, torch.inf)
    lifts = 1j * torch.stack(torch.broadcast_tensors(ky * stream, -kx * stream, kx, ky))[:, None]

    def rest(spectrum):
        u, v, wx, wy = fft.irfft2(lifts * spectrum)
        return -fft.rfft2(u * wx + v * wy) * (square < 24**2)

    def run(count, length):
        start = fft.rfft2(torch.randn(count, 64, 64, generator=generator))
        start = start * ((square > 0) & (square <= 16))
        start = start / fft.irfft2(start).std()
        return solve(
            start, -0.02 * square, rest, 0.1, 1, length, lambda s: fft.irfft2(s)[:, ::2, ::2]
        )

    train = with_noise(run(64, 21), 0.01, generator)
    return System(train, run(8, 201), 0.1, partial(fno, (16, 16)), batch=8)


def kuramoto(generator):
    """u_t + u u_x + u_xx + u_xxxx = 0 on a length of 36, on its attractor."""
    ik = math.tau * 1j * torch.arange(65).double() / 36

    def run(count, length):
        def rest(spectrum):
            return -ik * fft.rfft(fft.irfft(spectrum) ** 2) / 2

        start, linear = waves(count, generator), -(ik**2) - ik**4
        return solve(start, linear, rest, 0.5, 5, 200 + length, lambda s: fft.irfft(s)[:, ::2])

    train = with_noise(run(64, 41)[:, 200:], 0.01, generator)
    return System(train, run(16, 601)[:, 200:], 0.5, partial(fno, (32,)))


def public(*path):
    return Path(os.environ["MODEGRAFT_DATA"], *path)


def coarse_burgers(generator):
    """neuraloperator's Burgers set: 16 points, which barely resolve the fronts, and 16 steps."""
    data = np.load(public("burgers", "burgers.npz"))
    train, test = (torch.tensor(data[split])[:, :, None] for split in ("train", "test"))
    return System(train, test, 1 / 16, partial(fno, (16,), 32))


def pieces(record, generator):
    """A record cut into trajectories of 50 steps, from a random offset."""
    return record[int(torch.randint(50, (), generator=generator)) :].unfold(0, 51, 50).mT


def double_pendulum(generator):
    """Trained on 20 to 60 s of the swing, and tested on 10 s forecasts from 60 s on."""
    from scipy.io import loadmat

    data = loadmat(public("double_pendulum", "DoublePendulumDataForParameterEstimation.mat"))
    swing = np.concatenate([*data["Y_id"].flat, *data["Y_vad"].flat], axis=1).T[::20]
    swing = torch.tensor(swing - [np.pi, np.pi, 0, 0], dtype=torch.float32)
    swing = swing / swing[1000:3000].std(0)
    test = swing[3000:].unfold(0, 501, 25).mT
    return System(pieces(swing[1000:3000], generator), test, 0.02, partial(node, 4), batch=128)


def cylinder_wake(generator):
    """The record is one run, so the test is its mirror image: the wake that sheds the other way.

    Forecasts start from t = 40 to 100, while it grows, and run into saturation.
    """
    from scipy.spatial import KDTree

    data = np.load(public("cylinder_wake", "cylinder_wake.npz"))
    xy, modes, record = data["xy"], data["modes"], torch.tensor(data["a"]).float()
    mirrored = modes[:, KDTree(xy).query(xy * [1, -1])[1]] * [1, -1]
    mirror = np.tensordot(modes * data["weights"][:, None], mirrored, [(1, 2), (1, 2)])
    test = (record @ torch.tensor(mirror).float().T)[400:1501].unfold(0, 501, 40).mT
    return System(pieces(record, generator), test, 0.1, partial(node, 9), batch=128)


GENERATED = advection, burgers, navier_stokes, kuramoto
PUBLIC = coarse_burgers, double_pendulum, cylinder_wake
SYSTEMS = {make.__name__: make for make in GENERATED + PUBLIC}

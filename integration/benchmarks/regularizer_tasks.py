"""The tasks of the regularizer's benchmark. Each is a model, its data, a loss and an error."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
from neuralop.models import FNO
from scipy.io import loadmat
from torch import nn
from torchdyn.core import NeuralODE

from modegraft.experiments.comparison import mlp, random_windows
from modegraft.experiments.demo import Field
from modegraft.experiments.systems import pendulum, sense, two_tone_states, with_noise

TRAIN, TEST, LENGTH, HORIZON = 256, 256, 30, 20


def rollout(step, state, count):
    states = [state]
    for _ in range(count):
        states.append(step(states[-1]))
    return torch.stack(states, dim=1)


def relative(forecast, truth):
    return float((forecast - truth).norm() / truth.norm())


def observe(states, clean, generator, distractors):
    """True states, clean sensors, and frames.

    A frame is the noisy sensors and then, if ``distractors`` is not 0, 12 channels of white noise
    that many times as loud as a sensor.
    """
    shape = *clean.shape[:2], 12 if distractors else 0
    noise = distractors * clean.std() * torch.randn(shape, generator=generator)
    return states, clean, torch.cat([with_noise(clean, 0.05, generator), noise], dim=2)


def faint_mode(generator, distractors=0):
    """A strong and a faint oscillation, through 12 sensors."""
    states = two_tone_states(TRAIN + TEST, LENGTH, generator)
    return observe(states, sense(states, generator), generator, distractors)


def swing(generator, distractors=0):
    """A pendulum, through four delays of its angle."""
    states = pendulum(TRAIN + TEST, LENGTH + 3, generator)
    return observe(states[:, 3:], states[..., 0].unfold(1, 4, 1), generator, distractors)


class Latent(nn.Module):
    """Encoder, latent dynamics and perhaps a decoder, trained on rollouts of four steps.

    With a decoder, the error is that of the clean sensors. Without one it is that of the true
    state, read from the forecast latent by a ridge probe, each coordinate in units of its spread.
    """

    def __init__(self, generator, *, system, size, dynamics, decoder, site):
        super().__init__()
        self.states, self.clean, self.frames = system(generator)
        self.site, channels = site, self.frames.shape[2]
        self.encoder = mlp(channels, size)
        self.decoder = mlp(size, channels) if decoder else None
        if dynamics == "ode":
            self.node = NeuralODE(Field(size), solver="rk4", return_t_eval=False)
        elif dynamics == "gru":
            self.node = nn.GRUCell(size, size)
        else:
            self.node = mlp(size, size) if dynamics == "mlp" else nn.Linear(size, size)
            list(self.node.parameters())[-2].data *= 0.1
            list(self.node.parameters())[-1].data *= 0.1

    def advance(self, state, count):
        if isinstance(self.node, NeuralODE):
            return self.node(state, torch.arange(count + 1.0)).transpose(0, 1)
        if isinstance(self.node, nn.GRUCell):
            return rollout(lambda z: self.node(z, z), state, count)
        return rollout(lambda z: z + self.node(z), state, count)

    def loss(self):
        window = random_windows(self.frames[:TRAIN], 128, 5)
        encoded = self.encoder(window)
        forecast = self.advance(encoded[:, 0], 4)
        loss = (forecast - encoded).square().mean()
        return loss + (self.decoder(forecast) - window).square().mean() if self.decoder else loss

    def error(self):
        encoded = self.encoder(self.frames)
        forecast = self.advance(encoded[TRAIN:, 5], HORIZON)[:, -1]
        if self.decoder:
            truth = self.clean[TRAIN:, 5 + HORIZON]
            return relative(self.decoder(forecast)[:, : truth.shape[1]], truth)
        read = probe(encoded[:TRAIN, 5:].flatten(0, 1), self.states[:TRAIN, 5:].flatten(0, 1))
        truth = self.states[TRAIN:, 5 + HORIZON]
        return float(((read(forecast) - truth) / truth.std(0)).square().mean().sqrt())


def probe(latents, states):
    """Ridge regression on the whitened latent and 64 Fourier features of it."""
    mean = latents.double().mean(0)
    power, axes = torch.linalg.eigh(latents.double().T.cov())
    whiten = axes / (power.clamp(min=0) + 1e-4 * power[-1] + 1e-30).sqrt()
    waves = torch.randn(len(mean), 32, generator=torch.Generator().manual_seed(0)).double()

    def features(z):
        white = (z - mean) @ whiten
        phase = 0.5 * white @ waves / len(mean) ** 0.5
        return torch.cat([white, phase.cos(), phase.sin(), torch.ones(len(z), 1)], dim=1)

    x = features(latents)
    gram = x.T @ x / len(x) + 1e-3 * torch.eye(x.shape[1])
    weights = torch.linalg.solve(gram, x.T @ states.double() / len(x))
    return lambda z: features(z) @ weights


class Forecaster(nn.Module):
    """A wide GRU that predicts the next frame, and then runs on its own output."""

    site = None

    def __init__(self, generator):
        super().__init__()
        _, self.clean, self.frames = faint_mode(generator)
        self.gru, self.head = nn.GRU(12, 64, batch_first=True), nn.Linear(64, 12)

    def loss(self):
        window = random_windows(self.frames[:TRAIN], 32, 11)
        return (self.head(self.gru(window[:, :-1])[0]) - window[:, 1:]).square().mean()

    def error(self):
        frames, hidden = self.frames[TRAIN:, :6], None
        for _ in range(HORIZON):
            output, hidden = self.gru(frames, hidden)
            frames = self.head(output[:, -1:])
        return relative(frames[:, 0], self.clean[TRAIN:, 5 + HORIZON])


class Burgers(nn.Module):
    """A residual FNO trained on single steps, and judged at step 16."""

    site = None

    def __init__(self, generator):
        super().__init__()
        data = np.load(Path(os.environ["MODEGRAFT_DATA"], "burgers", "burgers.npz"))
        self.seen, self.unseen = (
            torch.tensor(data[part] / data["train"].std())[:, :, None] for part in ("train", "test")
        )
        self.fno = FNO(n_modes=(16,), in_channels=1, out_channels=1, hidden_channels=16, n_layers=2)

    def forward(self, u):
        return u + 0.3 * self.fno(u)

    def loss(self):
        window = random_windows(self.seen, 32, 2)
        return (self(window[:, 0]) - window[:, 1]).square().mean()

    def error(self):
        return relative(rollout(self, self.unseen[:, 0], 16)[:, -1], self.unseen[:, -1])


class PendulumField(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))

    def forward(self, t, x, args=None):
        return 5 * self.linear(x) + self.mlp(x)


class DoublePendulum(nn.Module):
    """A neural ODE on the measured state from 40 to 70 s, and 5 s forecasts after that."""

    site = None

    def __init__(self, generator):
        super().__init__()
        folder = Path(os.environ["MODEGRAFT_DATA"], "double_pendulum")
        data = loadmat(folder / "DoublePendulumDataForParameterEstimation.mat")
        record = np.hstack([*data["Y_id"].flat, *data["Y_vad"].flat]).T[40000::20]
        record = torch.tensor(record - [np.pi, np.pi, 0, 0]).float()
        self.seen, self.unseen = (record / record[:1500].std(0)).tensor_split([1500])
        self.node = NeuralODE(PendulumField(), solver="rk4", return_t_eval=False)

    def forecast(self, window):
        return self.node(window[:, 0], 0.02 * torch.arange(window.shape[1])).transpose(0, 1)

    def loss(self):
        window = random_windows(self.seen[None], 128, 6)
        return (self.forecast(window) - window).square().mean()

    def error(self):
        windows = self.unseen.unfold(0, 251, 25).transpose(1, 2)
        return relative(self.forecast(windows), windows)


def latent(system, distractors, size, dynamics, decoder, site="encoder"):
    system = partial(system, distractors=distractors)
    return partial(Latent, system=system, size=size, dynamics=dynamics, decoder=decoder, site=site)


TASKS = {
    "ode": (latent(faint_mode, 0, 4, "ode", decoder=True, site=None), 800),
    "faint": (latent(faint_mode, 0, 4, "linear", decoder=True), 800),
    "faint, long": (latent(faint_mode, 0, 4, "linear", decoder=True), 4000),
    "distractors": (latent(faint_mode, 1, 4, "linear", decoder=True), 800),
    "loud distractors": (latent(faint_mode, 3, 4, "linear", decoder=True), 800),
    "loud pendulum": (latent(swing, 3, 4, "mlp", decoder=True), 800),
    "bare distractors": (latent(faint_mode, 1, 8, "linear", decoder=False), 800),
    "bare wide": (latent(swing, 1, 64, "mlp", decoder=False), 600),
    "bare gru": (latent(swing, 0, 16, "gru", decoder=False), 600),
    "wide gru": (Forecaster, 600),
    "burgers": (Burgers, 600),
    "double pendulum": (DoublePendulum, 1000),
}
"""Each task's model, which takes a generator for its data, and its number of steps."""

NEED_DATA = {"burgers", "double pendulum"}

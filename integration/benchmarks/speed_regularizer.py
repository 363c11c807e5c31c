"""What the regularizer costs: in a training step, and in memory.

A step's time is the mean over a whole run, so its warm-up, surveys and refreshes all count.
"""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier, Lock

import pytorch_lightning as pl
import torch
from neuralop.models import FNO
from timing import in_turns, row
from torch import nn
from torchdyn.core import NeuralODE

import modegraft as mg
from modegraft.experiments.comparison import mlp, random_windows
from modegraft.experiments.systems import two_tone

STEPS = 600
FORMS = {
    "Training step, default regularizer": ({}, "at most 1.05x"),
    "Training step, every reference term": ({"form": "reference"}, "at most 1.3x"),
}


class Learner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("series", two_tone(256, 80, torch.Generator().manual_seed(0)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


class Recurrent(Learner):
    def __init__(self, width, batch, length):
        super().__init__()
        self.shape = batch, length + 1
        self.gru, self.head = nn.GRU(12, width, batch_first=True), nn.Linear(width, 12)

    def training_step(self, _):
        window = random_windows(self.series, *self.shape)
        return (self.head(self.gru(window[:, :-1])[0]) - window[:, 1:]).square().mean()


class Field(nn.Sequential):
    def forward(self, t, x, args=None):
        return super().forward(x)


class Flow(Learner):
    """A neural ODE on the sensors or, with ``latent``, between an encoder and a decoder."""

    def __init__(self, width, batch, length, latent=None):
        super().__init__()
        self.shape, size = (batch, length), latent or 12
        field = Field(nn.Linear(size, width), nn.Tanh(), nn.Linear(width, size))
        self.node = NeuralODE(field, solver="rk4", return_t_eval=False)
        self.encoder, self.decoder = (mlp(12, size), mlp(size, 12)) if latent else (None, None)

    def training_step(self, _):
        window, times = random_windows(self.series, *self.shape), torch.arange(self.shape[1]) / 4
        states = self.encoder(window) if self.encoder else window
        forecast = self.node(states[:, 0], times.to(states)).transpose(0, 1)
        loss = (forecast - states).square().mean()
        return loss + (self.decoder(forecast) - window).square().mean() if self.decoder else loss


class Operator(Learner):
    def __init__(self, width, batch, grid):
        super().__init__()
        self.batch = batch
        self.register_buffer("fields", torch.randn(64, 1, *grid).cumsum(2) / grid[0] ** 0.5)
        self.fno = FNO((12,) * len(grid), in_channels=1, out_channels=1, hidden_channels=width)

    def training_step(self, _):
        frames = self.fields[torch.randint(64, (self.batch,))]
        return (self.fno(frames) - frames.roll(1, 2)).square().mean()


SMALL = {
    "neural ODE, 64 wide, 64 x 8 states": partial(Flow, 64, 64, 8),
    "latent neural ODE, 64 wide, 64 x 8 states": partial(Flow, 64, 64, 8, latent=4),
    "FNO, 16 wide, 16 x 64 points": partial(Operator, 16, 16, (64,)),
    "GRU, 32 wide, 32 x 16 states": partial(Recurrent, 32, 32, 16),
}
LARGE = {
    "neural ODE, 256 wide, 128 x 16 states": partial(Flow, 256, 128, 16),
    "FNO, 16 wide, 8 x 32 x 32 points": partial(Operator, 16, 8, (32, 32)),
    "GRU, 128 wide, 64 x 32 states": partial(Recurrent, 128, 64, 32),
}


def stepper(make, options=None, penalised=True):
    """A function that takes one training step of a new model, grafted if there are options."""
    model = make()
    graft = None if options is None else mg.attach(model, **{"total_steps": STEPS} | options)
    optimizer = model.configure_optimizers()

    def step():
        optimizer.zero_grad()
        loss = model.training_step(None)
        (loss + graft.penalty() if graft and penalised else loss).backward()
        optimizer.step()

    return step


def step_rows(size, make):
    steppers = [stepper(make), *(stepper(make, options) for options, _ in FORMS.values())]
    plain, *grafted = (sum(each) / STEPS for each in in_turns(steppers, STEPS))
    for (work, (_, target)), ours in zip(FORMS.items(), grafted, strict=True):
        yield row(work, size, "the step without it", ours, plain, target)


class Turns(pl.Callback):
    """Times the batches of a trainer that takes turns with another, in another thread."""

    def __init__(self, together, alone):
        self.together, self.alone, self.seconds = together, alone, 0.0

    def on_train_batch_start(self, *_):
        self.together.wait(timeout=60)
        self.alone.acquire()
        self.began = time.thread_time()

    def on_train_batch_end(self, *_):
        self.seconds += time.thread_time() - self.began
        self.alone.release()


def callback_row(size, make):
    def fit(model, *callbacks):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=list(callbacks), **quiet,
            enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(model, range(STEPS))
        return callbacks[0].seconds / STEPS

    shared = Barrier(2), Lock()
    logging.disable(logging.INFO)
    with ThreadPoolExecutor(2) as pool:
        ours = pool.submit(fit, make(), Turns(*shared), mg.GraftCallback())
        theirs = pool.submit(fit, make(), Turns(*shared))
    logging.disable(logging.NOTSET)
    work, peer = "Lightning step, default regularizer", "the step without the callback"
    return row(work, size, peer, ours.result(), theirs.result(), "at most 1.05x")


def rows():
    """Each measurement, with ``ours`` and ``theirs`` in seconds of one thread."""
    torch.set_num_threads(1)
    for size, make in (SMALL | LARGE).items():
        yield from step_rows(size, make)
    for size, make in SMALL.items():
        yield callback_row(size, make)


def memory():
    """The resident MB at steps 1,000 and 10,000, on Linux. One of two grafts is never asked."""
    make, resident = partial(Recurrent, 32, 32, 2), []
    steps = stepper(make, {"total_steps": 10_000}), stepper(make, {}, penalised=False)
    for count in 1_000, 9_000:
        for step in steps * count:
            step()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)
    return tuple(resident)

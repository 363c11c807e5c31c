"""Train a ``ModalModel`` and its host on Lightning."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import TQDMProgressBar
from torch import Tensor

from modegraft.data.trajectories import Trajectories
from modegraft.modal.basis import NetworkBasis
from modegraft.model import ENCODER_FRAMES, ModalModel
from modegraft.taps import evaluating, restoring_modes
from modegraft.training.windows import Batch, Windows

DEFAULT_STEPS = 1500
BATCH_SIZE = 32
LEARNING_RATE = 1e-2
FLUENT_LEARNING_RATE = 3e-4
FORCED_WINDOW = 5
FREE_WINDOW = 128
VALIDATION_WINDOW = 33
VALIDATE_EVERY = 50


class Task(pl.LightningModule):
    """Minimises the error of short rollouts, and remembers the best weights on held-out ones."""

    def __init__(self, model: ModalModel, held_out: Batch, steps: int) -> None:
        super().__init__()
        self.model, self.held_out, self.steps = model, held_out, steps
        self.best_error = math.inf
        self.best_state: dict[str, Any] = {}
        if model.bottleneck.encoder is not None:
            self.contexts = [model.bottleneck.encoder.frames]
        else:
            # A host that encodes must learn to read any number of first frames.
            self.contexts = [1, 2, 4, ENCODER_FRAMES] if model.loop is None else [1]
        self.validate()

    def error(self, batch: Batch, known: int = 1) -> Tensor:
        """The standardized mean square error of rollouts from each window's first frames."""
        model, basis = self.model, self.model.basis
        frames, ticks = (part.to(basis.mean.device) for part in batch)
        coefficients = model.rollout(frames[:, :known], ticks)
        # A closed loop's first frame is the given one, noise and all.
        first = int(model.loop is not None)
        target, coefficients = basis.standardize(frames[:, first:]), coefficients[:, first:]
        seen = ~target.isnan()
        miss = (basis.expand(coefficients).reshape(target.shape) - target.nan_to_num()) * seen
        error = (miss.square() * basis.weights).sum()
        if isinstance(basis, NetworkBasis):
            complete = seen.all(2)
            error = (
                error + (basis.project(target[complete]) - coefficients[complete]).square().sum()
            )
        return error / (seen * basis.weights).sum()

    def validate(self) -> None:
        with evaluating(self.model):
            error = math.prod(float(self.error(self.held_out, k)) for k in self.contexts)
        error **= 1 / len(self.contexts)
        if error < self.best_error or not self.best_state:
            self.best_error = error
            state = self.model.state_dict()
            self.best_state = {name: value.clone() for name, value in state.items()}

    def training_step(self, batch: Batch, index: int) -> Tensor:
        loss = self.error(batch, self.contexts[index % len(self.contexts)]) + self.model.penalty()
        # Long windows and few first frames give far larger errors, which must not drown the rest.
        return (loss + 1e-14).log() if self.model.loop is None else loss

    def on_train_batch_end(self, outputs: Any, batch: Batch, index: int) -> None:
        if (index + 1) % VALIDATE_EVERY == 0 or index + 1 == self.steps:
            self.validate()
            self.log("held_out_error", math.sqrt(self.best_error), prog_bar=True, batch_size=1)

    def configure_optimizers(self) -> Any:
        fluent = self.model.link is not None and bool(self.model.link.fluent)
        rate = FLUENT_LEARNING_RATE if fluent else LEARNING_RATE
        # Errors can be tiny, and the default epsilon would then swallow their gradients.
        optimizer = torch.optim.Adam(self.parameters(), rate, betas=(0.9, 0.99), eps=1e-16)

        def factor(step: int) -> float:
            return min((step + 1) / 20, 1) * (1 + math.cos(math.pi * step / self.steps)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(model: ModalModel, data: Trajectories, steps: int, seed: int) -> None:
    """Train for ``steps``, and leave the model with its best weights on a held-out tenth."""
    if model.loop is None:
        # Short windows first: over long ones, a wrong frequency has no gradient towards the right.
        growth = (FREE_WINDOW - ENCODER_FRAMES) / steps**2
        lengths = [ENCODER_FRAMES + 2 + int(growth * step**2) for step in range(steps)]
        validation = FREE_WINDOW
    else:
        # Single steps are cheap and get most of the way; rollouts then teach it to recover.
        lengths = [2 if step < 0.6 * steps else FORCED_WINDOW for step in range(steps)]
        validation = VALIDATION_WINDOW
    least = 1 if model.bottleneck.encoder is None else model.bottleneck.encoder.frames
    task = Task(model, Windows(data, True, least).spread(64, validation), steps)
    device = model.basis.mean.device
    gpus = [device] if device.type == "cuda" else []
    try:
        with _quiet(), restoring_modes(model), torch.random.fork_rng(devices=gpus):
            torch.manual_seed(seed)
            trainer = pl.Trainer(
                accelerator=device.type,
                devices=1 if device.index is None else [device.index],
                max_steps=steps,
                limit_train_batches=steps,
                callbacks=[TQDMProgressBar(refresh_rate=VALIDATE_EVERY)],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
            )
            trainer.fit(task.train(), Windows(data, False, least).draws(BATCH_SIZE, lengths, seed))
    finally:
        model.to(device).load_state_dict(task.best_state)
        model.zero_grad()
        if isinstance(model.basis, NetworkBasis):
            model.remember(data)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Lightning's advice about a Trainer that the user never sees."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)

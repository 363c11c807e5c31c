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
from modegraft.model import ModalModel
from modegraft.taps import evaluating
from modegraft.training.windows import Batch, Windows

DEFAULT_STEPS = 1500
BATCH_SIZE = 32
LEARNING_RATE = 1e-2
FLUENT_LEARNING_RATE = 3e-4
FORCED_WINDOW = 5
FREE_WINDOW = 64
VALIDATION_WINDOW = 33
VALIDATE_EVERY = 50


class Task(pl.LightningModule):
    """Minimises the error of short rollouts, and remembers the best weights on held-out ones."""

    def __init__(self, model: ModalModel, held_out: Batch, steps: int) -> None:
        super().__init__()
        self.model, self.held_out, self.steps = model, held_out, steps
        self.best_error = math.inf
        self.best_state: dict[str, Any] = {}
        self.validate()

    def error(self, batch: Batch) -> Tensor:
        """The mean square error of the rollout from each window's first frame, standardized."""
        frames, ticks = (part.to(self.model.clock.device) for part in batch)
        basis = self.model.basis
        forecast = basis.expand(self.model.rollout(frames[:, :1], ticks)[:, 1:])
        target = basis.standardize(frames[:, 1:])
        seen = ~target.isnan() * basis.weights
        return (
            (forecast.reshape(target.shape) - target.nan_to_num()).square() * seen
        ).sum() / seen.sum()

    def validate(self) -> None:
        with evaluating(self.model):
            error = float(self.error(self.held_out))
        if error < self.best_error or not self.best_state:
            self.best_error = error
            state = self.model.state_dict()
            self.best_state = {name: value.clone() for name, value in state.items()}

    def training_step(self, batch: Batch, index: int) -> Tensor:
        return self.error(batch) + self.model.penalty()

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
        lengths, validation = [FREE_WINDOW] * steps, FREE_WINDOW
    else:
        # Single steps are cheap and get most of the way; rollouts then teach it to recover.
        lengths = [2 if step < 0.6 * steps else FORCED_WINDOW for step in range(steps)]
        validation = VALIDATION_WINDOW
    task = Task(model, Windows(data, held_out=True).spread(64, validation), steps)
    device = model.clock.device
    flags = {part: part.training for part in model.modules()}
    try:
        with _quiet(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            trainer = pl.Trainer(
                accelerator=device.type,
                devices=1 if device.index is None else [device.index],
                max_steps=steps,
                limit_train_batches=steps,
                callbacks=[TQDMProgressBar(refresh_rate=10)],
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
            )
            trainer.fit(
                task.train(), Windows(data, held_out=False).draws(BATCH_SIZE, lengths, seed)
            )
    finally:
        model.to(device).load_state_dict(task.best_state)
        model.zero_grad()
        for part, flag in flags.items():
            part.training = flag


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

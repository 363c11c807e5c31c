"""Train a ``ModalModel`` and its host on Lightning."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import TQDMProgressBar
from torch import Tensor

from modegraft.building.linear import remeasure
from modegraft.data.trajectories import Trajectories
from modegraft.data.windows import Batch, Windows, split
from modegraft.errors import InputError
from modegraft.graft import Graft
from modegraft.modal.basis import NetworkBasis
from modegraft.model import ModalModel
from modegraft.motion.free import ENCODER_FRAMES
from modegraft.motion.site import SiteLoop
from modegraft.signatures import signature_of
from modegraft.taps import evaluating, restoring_modes
from modegraft.training.errors import HORIZON, Trial, mean_score, start_of
from modegraft.training.symmetry import Symmetry, with_images

CYCLE_STEPS = 2000
BATCH_SIZE = 32
BATCH_VALUES = 8192
MAX_RANKED_VALUES = 2_000_000
LEARNING_RATE = 1e-2
FLUENT_LEARNING_RATE = 3e-4
FORCED_WINDOW = 5
FREE_WINDOW = 128
VALIDATE_EVERY = 200
VALIDATION_VALUES = 200_000
# A cycle must bring the error below this share for another to follow.
PROGRESS = 0.95


class Task(pl.LightningModule):
    """Minimises the error of rollouts in ``cycles``, and keeps the best held-out weights."""

    def __init__(self, model: ModalModel, trials: list[Trial], cycles: list[int]) -> None:
        super().__init__()
        self.model, self.trials, self.cycles = model, trials, cycles
        self.grafts = Graft.on(model)
        self.best_error = math.inf
        self.best_state: dict[str, Any] = {}
        self.validate()
        self.earlier = self.best_error

    def validate(self) -> None:
        error = mean_score(self.trials, self.model)
        if error < self.best_error or not self.best_state:
            self.best_error = error
            self.best_state = {name: x.clone() for name, x in self.model.state_dict().items()}

    def training_step(self, drawn: tuple[Batch, Tensor], index: int) -> Tensor:
        own = slice(self.global_rank, None, self.trainer.world_size)
        batch, weights = Batch(*(part[own] for part in drawn[0])), drawn[1][own]
        errors, seen = _errors(self.model, batch, self.trials[index % len(self.trials)].known)
        loss = (weights * errors).sum() / self._mean(seen.sum()) + self.model.penalty()
        loss = loss + sum(graft.penalty() for graft in self.grafts)
        # This is the gradient of the logarithm, so that small errors are not drowned by large ones.
        return loss / (self._mean(loss.detach()) + 1e-14)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters(), 100.0)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        done, length = self._place(index)
        if (length - done - 1) % min(VALIDATE_EVERY, max(length // 2, 1)) == 0:
            self.validate()
            self.log("held_out_error", self.best_error, prog_bar=True, batch_size=1)
        if done + 1 == length:
            self.trainer.should_stop = self.best_error > PROGRESS * self.earlier
            self.earlier = self.best_error

    def on_train_end(self) -> None:
        self.model.load_state_dict(self.best_state)

    def configure_optimizers(self) -> Any:
        fluent = self.model.link is not None and bool(self.model.link.fluent)
        rate = FLUENT_LEARNING_RATE if fluent else LEARNING_RATE
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(trained, rate, betas=(0.9, 0.99), eps=1e-16, foreach=True)

        def factor(step: int) -> float:
            done, length = self._place(step)
            return min((done + 1) / 20, 1) * (1 + math.cos(math.pi * done / length)) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def _place(self, step: int) -> tuple[int, int]:
        """How many steps of its cycle lie before ``step``, and that cycle's length."""
        ends = zip(accumulate(self.cycles), self.cycles, strict=True)
        return next(((step - end + n, n) for end, n in ends if step < end), (0, 1))

    def _mean(self, value: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(value.clone())


def train(
    model: ModalModel,
    data: Trajectories,
    steps: int,
    seed: int,
    options: Mapping[str, Any],
    single: float,
    symmetry: Symmetry | None = None,
) -> tuple[Trial, bool]:
    """Train for at most ``steps``, and leave the model with its best weights on held-out data.

    ``options`` are the Trainer's. In a closed loop, the share ``single`` of the steps is on single
    steps, which are cheap and get most of the way. Rollouts then teach it to recover. The images
    under a ``symmetry`` are trained on too.

    Returns:
        The held-out trial, and whether the user interrupted.
    """
    (most, rest), cycles = split(data), _cycles(steps)
    if model.loop is None:
        encoder = model.bottleneck.encoder
        # A host that encodes must learn to read any number of first frames.
        contexts = [1, 2, 4, ENCODER_FRAMES] if encoder is None else [encoder.frames]
        # Short windows first: over long ones, a wrong frequency has no gradient towards the right.
        growth = FREE_WINDOW - ENCODER_FRAMES
        lengths = [
            ENCODER_FRAMES + 2 + int(growth * (k / n) ** 2) for n in cycles for k in range(n)
        ]
        rest = data if max(map(len, rest.times)) <= contexts[-1] else rest
        trials = [
            Trial(rest, model.basis, k, FREE_WINDOW, exact=encoder is not None) for k in contexts
        ]
    else:
        lengths = [2 if k < single * n else FORCED_WINDOW for n in cycles for k in range(n)]
        trials = [Trial(rest, model.basis, horizon=16, values=VALIDATION_VALUES)]
    if isinstance(model.loop, SiteLoop):
        model.loop.interval.fill_(FORCED_WINDOW - 1)
    size = min(max(BATCH_VALUES // len(model.basis.mean), 8), BATCH_SIZE)
    task, device, interrupted = Task(model, trials, cycles), model.energy.device, False
    windows = Windows(with_images(most, symmetry) if symmetry else most)
    starts = windows.starts(trials[-1].known + 1)
    batches = windows.draws(starts, _odds(model, windows, starts), size, lengths, seed)
    with _quiet(), restoring_modes(model):
        trainer = _trainer(device, len(lengths), options)
        try:
            with _seeded(seed, trainer.strategy.root_device):
                trainer.fit(task.train(), batches)
        except BaseException as error:
            # Lightning answers Ctrl-C by exiting.
            if interrupted := isinstance(error.__context__ or error, KeyboardInterrupt):
                task.to(device).validate()
            model.load_state_dict(task.best_state)
            if not interrupted:
                raise
        finally:
            model.to(device).zero_grad()
    if isinstance(model.basis, NetworkBasis):
        remeasure(model, data)
    return replace(trials[-1], horizon=max(trials[-1].horizon, HORIZON)), interrupted


def check_trainer(options: Mapping[str, Any]) -> None:
    """Raise for an argument that the Trainer does not take, or that ``steps`` sets."""
    allowed = set(signature_of(pl.Trainer).parameters) - {"max_steps", "limit_train_batches"}
    if unknown := sorted(set(options) - allowed):
        raise InputError(
            f"trainer has {unknown}. Pass the Trainer's arguments, and steps= for its length."
        )


def _errors(model: ModalModel, batch: Batch, known: int) -> tuple[Tensor, Tensor]:
    """Each window's standardized square error from its first frames, and how many frames count."""
    # A closed loop's first frame is the given one, noise and all.
    basis, first = model.basis, int(model.loop is not None)
    features = model.rollout(start_of(batch, known))[:, first:]
    target = basis.standardize(batch.frames[:, first:])
    seen, target = ~target.isnan(), target.nan_to_num()
    errors = ((model.motion.standard(basis, features) - target).square() * seen) @ basis.weights
    if isinstance(basis, NetworkBasis):
        errors = errors + (basis.project(target) - features).square().sum(2) * seen.all(2)
    return errors.sum(1), (seen * basis.weights).sum((1, 2))


def _odds(model: ModalModel, windows: Windows, starts: Tensor) -> Tensor:
    """How often to draw each window. A few steps, as at fronts, hold most of the error."""
    entries = len(model.basis.mean)
    if model.loop is None or len(starts) * entries > MAX_RANKED_VALUES:
        return torch.ones(len(starts))
    with evaluating(model):
        batches = (windows.batch(some, 2) for some in starts.split(max(BATCH_VALUES // entries, 8)))
        sizes = torch.cat([_errors(model, b.to(model.energy.device), 1)[0] for b in batches]).sqrt()
    return sizes.cpu() + sizes.mean().cpu() / 4 + 1e-30


def _cycles(steps: int) -> list[int]:
    """Each cycle is longer than all before it, and the last takes what is left."""
    cycles: list[int] = []
    while (left := steps - sum(cycles)) > 0:
        length = max(CYCLE_STEPS, 2 * sum(cycles))
        cycles.append(left if left < 2 * length else length)
    return cycles


def _trainer(device: torch.device, steps: int, options: Mapping[str, Any]) -> pl.Trainer:
    bar = [TQDMProgressBar(refresh_rate=50)] if options.get("enable_progress_bar", True) else []
    stays = device.index is not None and options.get("accelerator") != "cpu"
    defaults: dict[str, Any] = {
        "accelerator": device.type,
        "devices": [device.index] if stays else 1,
        "callbacks": bar,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**defaults | dict(options), max_steps=steps, limit_train_batches=steps)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the streams that training draws from, and then give the user theirs back."""
    gpus = [device.index] * (device.type == "cuda")
    with torch.random.fork_rng(gpus):
        for stream in torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus):
            stream.manual_seed(seed)
        yield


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

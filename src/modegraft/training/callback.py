"""Add a method's penalty to ordinary Lightning training."""

import ast
import math
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from modegraft.api import attach
from modegraft.errors import InputError, ModegraftWarning
from modegraft.graft import Graft
from modegraft.registry import registry
from modegraft.signatures import signature_of
from modegraft.taps import patched

# A trainer takes a callback outside a list only if it derives from that trainer's own base.
_Twin: Any
try:
    _Twin = import_module("lightning.pytorch").Callback
except ImportError:
    _Twin = object


class GraftCallback(pl.Callback, _Twin):
    """Attaches a method for the length of ``fit``, and adds its penalty to the training loss.

    It serves the trainers of both ``pytorch_lightning`` and ``lightning.pytorch``. Its metrics are
    logged as ``<method>/<name>``, at the first step, the last of each epoch, and whenever the
    trainer writes its logs.

    Args:
        method: The method's name.
        report: Where to write the graft's HTML report when training ends.
        **options: Passed to ``attach``. ``total_steps`` defaults to the trainer's length.

    Attributes:
        graft: The latest ``Graft``, once training has begun. Its ``modes`` and ``metrics``
            stay readable afterwards.
    """

    def __init__(
        self, method: str = "observability", report: str | Path | None = None, **options: Any
    ) -> None:
        if report is not None and not Path(str(report)).parent.is_dir():
            raise InputError(f"report is {report!r}. Pass a file in a folder that exists.")
        self.method, self.report, self.options = method, report, options
        self.graft: Graft | None = None
        self._takes = set(signature_of(registry().method(method)).parameters)
        self._resumed: dict[str, Any] | None = None
        self._undo = ExitStack()
        self._logged = False

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self.method}]"

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        options = dict(self.options)
        if "total_steps" in self._takes and options.get("total_steps") is None:
            options["total_steps"] = _batches(trainer)
        if "distributed" in self._takes and options.get("distributed") is None:
            options["distributed"] = trainer.world_size > 1
        earlier, graft = self.graft, attach(pl_module, self.method, **options)
        self.graft, self._logged = graft, False
        self._undo.callback(graft.remove)
        resumed, self._resumed = self._resumed, None
        if resumed:
            graft.load_state_dict(resumed)
        elif earlier and earlier.adapter.host is graft.adapter.host and trainer.global_step:
            # A trainer that is told to fit again goes on from where it stopped.
            graft.load_state_dict(earlier.state_dict())

        # Wrapping these leaves Lightning to scale and accumulate the sum like any other loss.
        step, backward = pl_module.training_step, pl_module.manual_backward

        @wraps(step)
        def training_step(*args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            if isinstance(output, Mapping) and isinstance(output.get("loss"), Tensor):
                return {**output, "loss": self._add(output["loss"], graft, pl_module)}
            return self._add(output, graft, pl_module) if isinstance(output, Tensor) else output

        @wraps(backward)
        def manual_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            # Another optimiser's loss, such as a critic's, must leave the host's graph alone.
            if graft.passes.lead_to(loss):
                loss = self._add(loss, graft, pl_module)
            backward(loss, *args, **kwargs)

        wrapper = training_step if pl_module.automatic_optimization else manual_backward
        self._undo.enter_context(patched(pl_module, wrapper.__name__, wrapper))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._undo.close()
        if self.report is not None and self.graft and self._logged and trainer.is_global_zero:
            self.graft.report(str(self.report))
        if self.graft and not self._logged and not pl_module.automatic_optimization:
            warnings.warn(
                f"The {self.method} penalty was never added: no loss given to manual_backward "
                f"came from {type(self.graft.adapter.host).__name__} in training mode.",
                ModegraftWarning,
                stacklevel=2,
            )

    def on_exception(self, *_: Any) -> None:
        self._undo.close()

    def state_dict(self) -> dict[str, Any]:
        return self._resumed or (self.graft.state_dict() if self.graft else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict

    def on_load_checkpoint(self, _: Any, __: Any, checkpoint: dict[str, Any]) -> None:
        """A run that ``MODEGRAFT`` began may be resumed from code, and the other way round."""
        for key, state in checkpoint.get("callbacks", {}).items():
            if state and str(key).endswith(f"Callback[{self.method}]"):
                self._resumed = state

    def _add(self, loss: Tensor, graft: Graft, pl_module: pl.LightningModule) -> Tensor:
        total, trainer = loss + graft.penalty(), pl_module.trainer
        # Measuring and logging cost more than the penalty. Lightning's own monitors ask the same.
        if (
            not self._logged
            or trainer.is_last_batch
            or trainer._logger_connector.should_update_logs
        ):
            self._logged = True
            for name, value in graft.metrics().items():
                pl_module.log(f"{self.method}/{name}", value, batch_size=1)
        return total


def _batches(trainer: pl.Trainer) -> int | None:
    """How many batches the trainer will run in all, if it knows."""
    limits = (
        (trainer.max_epochs or 0) * trainer.num_training_batches,
        trainer.max_steps * trainer.accumulate_grad_batches,
    )
    return min((int(limit) for limit in limits if 0 < limit < math.inf), default=None)


class EnvironmentCallback(GraftCallback):
    """The callback that ``MODEGRAFT=method`` or ``MODEGRAFT=method:name=value,...`` adds."""

    def __init__(self, setting: str) -> None:
        method, _, listed = setting.partition(":")
        options: dict[str, Any] = {}
        for item in filter(None, listed.split(",")):
            name, equals, value = (part.strip() for part in item.partition("="))
            if not equals:
                raise InputError(
                    f"MODEGRAFT has the option {item!r}. Write it as name=value, as in "
                    "MODEGRAFT=observability:modes=4,site=encoder."
                )
            options[name] = value
            # A site is a name, even where it looks like a number, as in an nn.Sequential.
            if name != "site":
                with suppress(ValueError, SyntaxError):
                    options[name] = ast.literal_eval(value)
        super().__init__(method.strip(), **options)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        given = [c.method for c in callbacks if isinstance(c, GraftCallback) and c is not self]
        if self.method in given + [graft.name for graft in Graft.on(pl_module)]:
            self._resumed = None
        else:
            super().on_train_start(trainer, pl_module)

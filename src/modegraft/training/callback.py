"""Add a method's penalty to ordinary Lightning training."""

import ast
import inspect
import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from modegraft.api import attach
from modegraft.errors import InputError
from modegraft.graft import Graft
from modegraft.registry import registry
from modegraft.taps import patched


class GraftCallback(pl.Callback):
    """Attaches a method for the length of ``fit``, and adds its penalty to the training loss.

    Its metrics are logged as ``<method>/<name>``.

    Args:
        method: The method's name.
        **options: Passed to ``attach``. ``total_steps`` defaults to the trainer's length.

    Attributes:
        graft: The latest ``Graft``. Its ``modes`` and ``metrics`` stay readable after training.
    """

    def __init__(self, method: str = "observability", **options: Any) -> None:
        self.method, self.options = method, options
        self.graft: Graft | None = None
        self._takes = inspect.signature(registry().method(method)).parameters
        self._resumed: dict[str, Any] | None = None
        self._undo = ExitStack()
        self._stepped = False

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self.method}]"

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        options = dict(self.options)
        if "total_steps" in self._takes and options.get("total_steps") is None:
            batches = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
            options["total_steps"] = int(batches) if 0 < batches < math.inf else None
        self.graft = attach(pl_module, self.method, **options)
        self._undo.callback(self.graft.remove)
        if self._resumed:
            self.graft.regularizer.load_state_dict(self._resumed)
            self._resumed = None

        # Wrapping these leaves Lightning to scale and accumulate the sum like any other loss.
        step, backward = pl_module.training_step, pl_module.manual_backward

        @wraps(step)
        def training_step(*args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            if isinstance(output, Mapping):
                return {**output, "loss": self._add(output["loss"], pl_module)}
            return None if output is None else self._add(output, pl_module)

        @wraps(backward)
        def manual_backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            backward(self._add(loss, pl_module), *args, **kwargs)

        wrapper = training_step if pl_module.automatic_optimization else manual_backward
        self._undo.enter_context(patched(pl_module, wrapper.__name__, wrapper))

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._stepped = False

    def on_train_end(self, *_: Any) -> None:
        self._undo.close()

    def on_exception(self, *_: Any) -> None:
        self._undo.close()

    def state_dict(self) -> dict[str, Any]:
        return {} if self.graft is None else self.graft.regularizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict

    def _add(self, loss: Tensor, pl_module: pl.LightningModule) -> Tensor:
        assert self.graft is not None
        # A batch is one step, however often LBFGS evaluates it.
        first, self._stepped = not self._stepped, True
        total = loss + self.graft.penalty(update=first).to(loss.device)
        if first:
            for name, value in self.graft.metrics().items():
                pl_module.log(f"{self.method}/{name}", value, batch_size=1)
        return total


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
        others = (c for c in callbacks if isinstance(c, GraftCallback) and c is not self)
        if all(other.method != self.method for other in others):
            super().on_train_start(trainer, pl_module)

"""Koopman observability and stable modal bottlenecks for unmodified PyTorch dynamics models."""

from typing import TYPE_CHECKING, Any

from modegraft.adapter import Adapter, AdapterOptions
from modegraft.api import attach, fit, wrap
from modegraft.data.grid import Grid
from modegraft.data.quadrature import quadrature_weights
from modegraft.errors import InputError, ModegraftWarning
from modegraft.graft import Graft
from modegraft.hookspecs import hookimpl
from modegraft.latents import Latents
from modegraft.lineage import Lineage
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.encoder import LearnedEncoder
from modegraft.modal.shapes import mac
from modegraft.model import ModalModel
from modegraft.observability.regularizer import ObservabilityRegularizer
from modegraft.spectrum import edmd
from modegraft.storage.file import load
from modegraft.taps import Tap

if TYPE_CHECKING:
    from modegraft.training.callback import GraftCallback

__all__ = [
    "Adapter",
    "AdapterOptions",
    "Graft",
    "GraftCallback",
    "Grid",
    "InputError",
    "Latents",
    "LearnedEncoder",
    "Lineage",
    "ModalBottleneck",
    "ModalModel",
    "ModegraftWarning",
    "ObservabilityRegularizer",
    "Tap",
    "attach",
    "edmd",
    "fit",
    "hookimpl",
    "load",
    "mac",
    "quadrature_weights",
    "wrap",
]


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, so only those who use it pay for it.
    if name == "GraftCallback":
        from modegraft.training.callback import GraftCallback

        return GraftCallback
    raise AttributeError(f"module 'modegraft' has no attribute {name!r}")

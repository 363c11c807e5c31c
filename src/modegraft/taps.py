"""Reversible hooks on a host, through which an adapter reports latent states."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from modegraft.errors import InputError
from modegraft.latents import Latents

type Listener = Callable[[tuple[Any, ...], dict[str, Any], Any], None]

_OPEN: WeakSet[Tap] = WeakSet()


class Tap:
    """One method's hooks on one host.

    Listeners run only while the host is in training mode and gradients are enabled, so
    validation is never recorded. A copy or pickle of the host has the same hooks, switched off.
    """

    method: str
    host: nn.Module
    root: nn.Module

    def __init__(
        self,
        method: str,
        host: nn.Module,
        root: nn.Module,
        sink: Callable[[Latents], None],
        trunk: Tap | None = None,
    ) -> None:
        others = [tap for tap in _OPEN if tap.method == method]
        if any(tap.host is host or (tap.root is root and trunk is None) for tap in others):
            raise InputError(
                f"{method!r} is already attached to this {type(root).__name__}. "
                "Keep using the first graft, or call its remove() before attaching again."
            )
        self.method, self.host, self.root = method, host, root
        self._sink = sink
        self._paused = False
        self._undo = ExitStack()
        _OPEN.add(self)

    @staticmethod
    def on(host: nn.Module) -> list[Tap]:
        """The open taps on ``host``."""
        return [tap for tap in _OPEN if tap.host is host]

    @property
    def listening(self) -> bool:
        """Whether a forward pass made now is recorded."""
        return not self._paused and self.host.training and torch.is_grad_enabled()

    def branch(self, host: nn.Module, source: str) -> Tap:
        """A tap on one of several hosts. It marks what it emits, and closes with this one."""
        tap = Tap(
            self.method, host, self.root, lambda one: self._sink(replace(one, source=source)), self
        )
        self._undo.callback(tap.close)
        return tap

    def before(self, module: nn.Module, listener: Callable[[], None]) -> None:
        """Call ``listener()`` before each call of ``module``."""
        hook = _Hook(self, lambda *_: listener())
        self._undo.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)

    def after(self, module: nn.Module, listener: Listener) -> None:
        """Call ``listener(args, kwargs, output)`` after each call of ``module``."""
        handle = module.register_forward_hook(_Hook(self, listener), with_kwargs=True)
        self._undo.callback(handle.remove)

    def after_method(
        self,
        module: nn.Module,
        name: str,
        listener: Listener,
        before: Callable[[], None] | None = None,
    ) -> None:
        """The same for a method, which torch's hooks do not see. ``before()`` comes first."""
        first = _Hook(self, None if before is None else lambda *_: before())
        spy = _Spy(module, name, first, _Hook(self, listener))
        self._undo.enter_context(patched(module, name, spy))

    def emit(self, latents: Latents) -> None:
        """Hand latent states to the method."""
        if not isinstance(latents, Latents):
            raise InputError(f"emit got a {type(latents).__name__}. Pass Latents(states).")
        if self.listening:
            self._sink(latents)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Call the host without being recorded."""
        earlier, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = earlier

    def close(self) -> None:
        """Remove every hook."""
        self._paused = True
        self._undo.close()
        _OPEN.discard(self)


@contextmanager
def patched(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Shadow a method on one instance."""
    attributes = vars(owner)
    earlier = attributes.get(name)
    attributes[name] = replacement
    try:
        yield
    finally:
        # Under a later patch this one must stay, or that patch would be lost with it.
        if attributes.get(name) is replacement:
            del attributes[name]
            if earlier is not None:
                attributes[name] = earlier


@contextmanager
def restoring_modes(module: nn.Module) -> Iterator[None]:
    """Afterwards, put each part of ``module`` back in the mode it had: training or evaluation."""
    flags = {part: part.training for part in module.modules()}
    try:
        yield
    finally:
        for part, flag in flags.items():
            part.training = flag


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run ``module`` without gradients, dropout or updates to its running statistics."""
    with restoring_modes(module), torch.no_grad():
        module.eval()
        yield


class _Hook:
    def __init__(self, tap: Tap | None = None, listener: Listener | None = None) -> None:
        self.tap, self.listener = tap, listener

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> None:
        if self.tap and self.listener and self.tap.listening:
            self.listener(args, kwargs, output)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


class _Spy:
    def __init__(self, module: nn.Module, name: str, first: _Hook, hook: _Hook) -> None:
        self.module, self.first, self.hook = module, first, hook
        self.method = getattr(module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.first(self.module, args, kwargs)
        output = self.method(*args, **kwargs)
        self.hook(self.module, args, kwargs, output)
        return output

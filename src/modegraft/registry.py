"""Discover plugins, and ask them for adapters and methods."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

import pluggy
from torch import nn

from modegraft import hookspecs
from modegraft.adapter import Adapter, AdapterOptions
from modegraft.errors import InputError, ModegraftWarning
from modegraft.hookspecs import Factory
from modegraft.plain import PlainAdapter, frame_fault
from modegraft.stack import Stack

TIMES = ("calls", "channels", "axis")


@dataclass(frozen=True)
class Plugin:
    """One entry point: what it provides or, if it was skipped, its ``error``."""

    name: str
    source: str
    adapts: bool = False
    methods: tuple[str, ...] = ()
    error: str | None = None


class Registry:
    """The installed plugins. A broken one is named in a warning and skipped."""

    def __init__(self) -> None:
        self.plugins: list[Plugin] = []
        self._methods: dict[str, Factory] = {}
        self._manager = pluggy.PluginManager("modegraft")
        self._manager.add_hookspecs(hookspecs)
        for entry in sorted(entry_points(group="modegraft"), key=lambda e: (e.name, e.value)):
            # Two distributions may choose the same name.
            key = f"{entry.name} ({entry.value})"
            try:
                self._manager.register(entry.load(), key)
                self._manager.check_pending()
                self.plugins.append(Plugin(entry.name, entry.value, *self._collect(key)))
            except Exception as error:
                if self._manager.has_plugin(key):
                    self._manager.unregister(name=key)
                self.plugins.append(Plugin(entry.name, entry.value, error=_skip(key, error)))

    def _collect(self, key: str) -> tuple[bool, tuple[str, ...]]:
        """Take in one plugin's methods. Returns whether it has an adapter, and their names."""
        hooks, own = self._manager.hook, self._manager.get_plugin(key)
        others = self._manager.get_plugins() - {own}
        found = self._manager.subset_hook_caller("modegraft_methods", others)()
        methods = dict(found[0]) if found else {}
        self._methods |= methods
        adapts = any(impl.plugin is own for impl in hooks.modegraft_adapter.get_hookimpls())
        return adapts, tuple(methods)

    def method(self, name: str) -> Factory:
        """The factory of the method called ``name``."""
        if not isinstance(name, str) or name not in self._methods:
            raise InputError(f"There is no method {name!r}. {_choices('methods', *self._methods)}")
        return self._methods[name]

    def adapter(self, options: AdapterOptions) -> Adapter:
        """The adapter for the host in ``options.root``, or for the module at its site."""
        root, site = options.root, options.site
        if not isinstance(root, nn.Module):
            raise InputError(f"The model is a {type(root).__name__}. Pass a torch.nn.Module.")
        modules = dict(root.named_modules(remove_duplicate=False))
        if site is not None and (not isinstance(site, str) or site not in modules):
            raise InputError(
                f"site={site!r} is not a submodule of {type(root).__name__}. "
                f"Pass one of: {', '.join(map(repr, list(modules)[:40]))}."
            )
        if options.time not in TIMES:
            raise InputError(f"time is {options.time!r}. Pass one of {TIMES}.")
        hits = self._search(modules[site or ""], site or "", options)
        # A host that is held under two names is one host.
        found = dict({adapter.host: (name, adapter) for name, adapter in hits}.values())
        found = {name: one for name, one in found.items() if not one.secondary} or found
        adapter = next(iter(found.values())) if len(found) == 1 else self._whole(found, options)
        _check_use(adapter, options)
        return adapter

    def _whole(self, found: dict[str, Adapter], options: AdapterOptions) -> Adapter:
        """The adapter for a model that holds no host, or several."""
        root, name = options.root, type(options.root).__name__
        if options.frame is None:
            if found and all(one.stacks for one in found.values()):
                return Stack(found, options)
            advice = (
                "Pass the one you mean, or name it with site=."
                if found
                else "To attach to any other model, name the submodule that outputs its latent "
                "states with site=."
            )
        elif fault := frame_fault(root, options.frame):
            advice = (
                f"Nor is it a map from a frame to the next: {fault}. Wrap a module that is, or "
                "name a latent site with site=."
            )
        else:
            return PlainAdapter(root, options)
        if found:
            raise InputError(f"{name} holds several hosts: {', '.join(map(repr, found))}. {advice}")
        raise InputError(
            f"No adapter recognises {name} or a module inside it. "
            f"{_choices('adapters', *(p.name for p in self.plugins if p.adapts))} {advice}"
        )

    def _search(
        self, module: nn.Module, name: str, options: AdapterOptions
    ) -> Iterator[tuple[str, Adapter]]:
        if adapter := self._offer(module, options):
            yield name, adapter
            return
        for part, child in module.named_children():
            yield from self._search(child, f"{name}.{part}".lstrip("."), options)

    def _offer(self, module: nn.Module, options: AdapterOptions) -> Adapter | None:
        """Call the adapter hook one plugin at a time, so that a crash can be pinned on one."""
        for impl in reversed(self._manager.hook.modegraft_adapter.get_hookimpls()):
            others = self._manager.get_plugins() - {impl.plugin}
            hook = self._manager.subset_hook_caller("modegraft_adapter", others)
            try:
                adapter = hook(model=module, options=options)
                if not isinstance(adapter, Adapter | None):
                    raise TypeError(f"it returned a {type(adapter).__name__}, not an Adapter")
            except InputError:
                raise
            except Exception as error:
                _skip(impl.plugin_name, error)
                continue
            if adapter is not None:
                return adapter
        return None


@cache
def registry() -> Registry:
    """The process's registry, loaded on first use."""
    return Registry()


def _check_use(adapter: Adapter, options: AdapterOptions) -> None:
    """Refuse an option that the adapter would ignore."""
    name = type(adapter.host).__name__
    if options.time not in adapter.times:
        raise InputError(
            f"time={options.time!r} means nothing for a {name}: it is for operators on a grid. "
            "Leave it out."
        )
    if options.processor is not None and not adapter.takes_processor:
        raise InputError(
            f"processor= means nothing for a {name}: it is for neuraloperator's models. "
            "Leave it out, and normalise the data yourself."
        )


def _skip(plugin: str, error: Exception) -> str:
    reason = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"Skipped the modegraft plugin {plugin}: {reason}", ModegraftWarning, stacklevel=2
    )
    return reason


def _choices(kind: str, *names: str) -> str:
    if names:
        return f"Installed {kind}: {', '.join(sorted(names))}."
    return "No plugins were found: install modegraft with pip, as PYTHONPATH gives no entry points."

"""The adapter for any module that the user names with ``site=``."""

from typing import Any

from torch import Tensor, nn

from modegraft import Adapter, AdapterOptions, InputError, Latents, Lineage, Tap, hookimpl
from modegraft.latents import frames_behind


class SiteAdapter(Adapter):
    """Reads a module's output as ``(batch, time, *latent)``.

    An output of two axes is one step, ``(batch, latent)``. Calls that feed one another then form a
    trajectory, and a module that is given nothing but its last output is its own transition.
    """

    def watch(self, tap: Tap) -> None:
        lineage = Lineage()

        def step(states: Tensor) -> Tensor:
            with tap.paused():
                return self.host(states)

        def read(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            states = output[0] if isinstance(output, tuple | list) else output
            if not isinstance(states, Tensor) or states.ndim < 2:
                got = tuple(states.shape) if isinstance(states, Tensor) else type(states).__name__
                raise InputError(
                    f"The module at site={self.options.site!r} returned {got}. "
                    "Name one that returns a tensor (batch, time, *latent)."
                )
            # The next layer may work in place.
            kept, given = states.clone(), [*args, *kwargs.values()]
            if states.ndim > 2:
                tap.emit(Latents(kept, inputs=frames_behind(kept, next(iter(given), None))))
            else:
                before = lineage.record(given, states, kept)
                alone = len(args) == len(given) == 1 and output is states
                closed = alone and before is not None and _equal(args[0], before)
                tap.emit(Latents(kept[:, None], None, before, step if closed else None))

        tap.after(self.host, read)


def _equal(given: object, states: Tensor) -> bool:
    return isinstance(given, Tensor) and given.dtype == states.dtype and given.equal(states)


@hookimpl(trylast=True)
def modegraft_adapter(model: nn.Module, options: AdapterOptions) -> Adapter | None:
    return None if options.site is None else SiteAdapter(model, options)

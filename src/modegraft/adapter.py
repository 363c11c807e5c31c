"""What a plugin tells modegraft about one kind of host."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from modegraft.data.grid import Grid
from modegraft.errors import InputError
from modegraft.latents import Transition
from modegraft.taps import Tap

Role = Literal["forcing", "encoder"]


class Rollout(Protocol):
    """The wrapped model's forecast, with gradients."""

    def __call__(
        self, frame: Tensor, t: Tensor | int | None, earlier: Tensor | None = None
    ) -> Tensor:
        """``(batch, *frame)`` to ``(batch, time, *frame)``, which begins with that frame.

        Args:
            frame: The state at the first time.
            t: The times, or a number of steps ahead. ``None`` is one step.
            earlier: ``(batch, k, *frame)``, the frames one step apart before ``frame``.
        """


@dataclass(frozen=True)
class AdapterOptions:
    """What the user passed.

    Attributes:
        root: The user's model. The module offered to a plugin is this or lies inside it.
        site: The dotted name that the user gave for the offered module, if any.
        transition: The user's z to T(z), which replaces the adapter's.
        time: What time is for an operator: ``"calls"``, ``"channels"`` or ``"axis"``.
        processor: What the user's trainer applies around the model, such as normalisers.
        coords: The points that the user gave to ``wrap``, ``(points, dim)``.
        frame: The shape of one frame of the data in ``wrap`` and ``fit``. ``None`` in ``attach``.
    """

    root: nn.Module
    site: str | None = None
    transition: Transition | None = None
    time: str = "calls"
    processor: Any = None
    coords: Tensor | None = None
    frame: tuple[int, ...] | None = None


class Adapter:
    """Access to one host. ``watch`` serves ``attach``; the other methods serve ``wrap``."""

    role: Role = "forcing"
    """What a wrapped host does, unless the user says otherwise."""

    complex: bool = False
    """Whether it takes complex data. Its frames here have a last axis of the two parts."""

    times: tuple[str, ...] = ("calls",)
    """The values of ``time=`` that mean something for this host."""

    takes_processor: bool = False
    """Whether it makes use of ``processor=``."""

    stacks: bool = False
    """Whether ``attach`` takes all such hosts in a model, and need not ask which is meant."""

    secondary: bool = False
    """Whether it gives way to a host of another kind in the same model."""

    def __init__(self, host: nn.Module, options: AdapterOptions) -> None:
        self.host = host
        self.options = options

    def watch(self, tap: Tap) -> None:
        """Install listeners on ``tap`` that ``tap.emit`` the latents of each forward pass."""
        raise InputError(
            f"{type(self).__name__} cannot read the latent states of a {type(self.host).__name__}. "
            "Name the submodule that outputs them with site=."
        )

    def grid(self, frame: tuple[int, ...]) -> Grid | None:
        """Where the entries of a frame lie. Without a grid, each entry is its own channel."""
        return None

    def respond(self, frames: Tensor) -> Tensor:
        """The host's output ``(batch, ...)`` after reading frames ``(batch, time, *frame)``.

        This is how the host serves as encoder and as forcing. A host without memory reads the
        last frame.
        """
        raise InputError(
            f"{type(self).__name__} cannot call a {type(self.host).__name__} on frames, so it "
            "cannot be wrapped. Use attach, or fit without a host."
        )

    def predict(self, frame: Tensor, step: float) -> Tensor:
        """The host's own forecast from ``(batch, *frame)``, a time ``step`` later."""
        return self.respond(frame[:, None])

    def call(self, rollout: Rollout, *args: Any, **kwargs: Any) -> Any:
        """Answer a call in the host's signature. By default, a frame gives the next frame."""
        given = args[0] if args else kwargs.get("x")
        if not isinstance(given, Tensor):
            raise InputError("The call has no frames. Pass a tensor first, or as x=.")
        return rollout(given, None)[:, -1]

    def trajectory(self, rollout: Rollout, x: Tensor, t_span: Tensor) -> Tensor:
        """Answer ``trajectory``: ``(batch, *frame)`` to ``(time, batch, *frame)``."""
        return rollout(x, t_span).transpose(0, 1)

    def observe(self, frames: Tensor, t: Tensor) -> None:
        """Be told of a wrapped model's rollout ``(batch, time, *frame)`` at times ``t``."""


def comes_from(model: nn.Module, package: str) -> bool:
    """Whether the model's class or one of its bases is from ``package``, without importing it."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(model).__mro__)

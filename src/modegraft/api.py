"""The three ways in: ``attach``, ``wrap`` and ``fit``."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from modegraft.adapter import AdapterOptions, Role
from modegraft.data.arrays import as_coords
from modegraft.data.labels import Labels
from modegraft.data.trajectories import Trajectories
from modegraft.errors import InputError
from modegraft.graft import Graft
from modegraft.latents import Transition
from modegraft.model import ModalModel
from modegraft.registry import registry
from modegraft.signatures import signature_of
from modegraft.training.choose import Form


def attach(
    model: nn.Module,
    method: str = "observability",
    *,
    site: str | None = None,
    time: str = "calls",
    transition: Transition | None = None,
    processor: Any = None,
    **options: Any,
) -> Graft:
    """Attach a method to a model in place. Its outputs, class and checkpoint keys do not change.

    Args:
        model: A host, or any module with one inside it.
        method: The name of an installed method.
        site: The dotted name of the submodule to tap. A plain module's output is read as
            ``(batch, time, *latent)``.
        time: What time is for an operator: repeated ``"calls"``, frames stacked as
            ``"channels"``, or its first grid ``"axis"``.
        processor: A neuraloperator data processor, whose normalisers lie between two steps.
        transition: z to T(z) on ``(batch, *latent)``, where the adapter cannot supply it.
        **options: The method's, with ``None`` for a default. Those of ``"observability"``, such
            as ``total_steps`` and ``weight``, are the arguments of ``ObservabilityRegularizer``.
    """
    factory = registry().method(method)
    options = {name: value for name, value in options.items() if value is not None}
    signature = signature_of(factory)
    try:
        signature.bind(None, **options)
    except TypeError as error:
        known = ", ".join(
            ["site", "time", "transition", "processor", *list(signature.parameters)[1:]]
        )
        raise InputError(f"{method!r} {error}. Its options are: {known}.") from None
    if not (transition is None or callable(transition)):
        raise InputError(f"transition is {transition!r}. Pass a function from z to T(z).")
    adapter = registry().adapter(AdapterOptions(model, site, transition, time, processor))
    return factory(adapter, **options)


def wrap(
    host: nn.Module,
    values: Any,
    t: Any = None,
    *,
    coords: Any = None,
    weights: Any = None,
    inputs: Any = None,
    modes: int | str = "auto",
    role: Role | None = None,
    site: str | None = None,
    time: str = "calls",
    processor: Any = None,
    seed: int = 0,
    **unknown: Any,
) -> ModalModel:
    """Put a host inside a modal bottleneck that starts from the data.

    The result is called exactly as the host is, and shares its weights. Train it in your own
    loop, adding its ``penalty()``.

    Args:
        host: The model to wrap. It is not changed.
        values: One trajectory ``(time, *frame)`` or a list of them, each frame laid out as the
            host's input. NaN means not observed.
        t: One time per frame, or a list of such. They may be dates or durations. Leave it
            out, or give its name, if ``values`` is labelled with it.
        coords: ``(points, dim)``, for the frame's axis of that length. By default the host's grid.
        weights: Quadrature weights, ``(points,)``. By default estimated from ``coords``.
        inputs: Known forcing ``(time, channels)``, or a list of such, held over each step.
        modes: A limit on the number of modes, a conjugate pair counting as one.
        role: ``"forcing"`` calls the host at every step, and suits nonlinear dynamics.
            ``"encoder"`` calls it once, and the modes then decay freely. By default a
            recurrent layer encodes, and other hosts force.
        site: The dotted name of a submodule, to put the modes in the host's own latent: at its
            output or, if that is already a frame, at its input.
        time: See ``attach``.
        processor: See ``attach``.
        seed: For the weights that are added around the host.
    """
    _refuse(wrap, unknown)
    if host is None:
        raise InputError("wrap needs a host. To find modes without one, call fit(values, t).")
    options = {"coords": coords, "weights": weights, "modes": modes, "role": role, "site": site}
    return _modal(values, t, inputs, host, time, processor, seed=seed, steps=0, **options)


def fit(
    values: Any,
    t: Any = None,
    host: nn.Module | None = None,
    coords: Any = None,
    weights: Any = None,
    inputs: Any = None,
    modes: int | str = "auto",
    steps: int | None = None,
    seed: int = 0,
    *,
    form: Form = "default",
    role: Role | None = None,
    site: str | None = None,
    time: str = "calls",
    processor: Any = None,
    trainer: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> ModalModel:
    """Fit damped modes to data, in the cheapest form that does as well on a held-out part of it.

    The model's ``choice`` says which that was. A host that it uses is trained in place, and one
    that it does not is left as it was. Ctrl-C returns the best model so far.

    Args:
        steps: A cap on optimiser steps, 1,800 by default. Only a host and the reference form take
            any. With 0, nothing is trained or chosen.
        seed: Also decides the order of the training windows.
        form: ``"free"`` for free decay, ``"coupling"`` for modes that force one another, or
            ``"host"`` for the host in the loop. ``"reference"`` learns real shapes, an encoder and
            poles by gradient descent alone.
        role: With this or ``site``, the host is used as in ``wrap``, and nothing is chosen.
        trainer: Arguments for Lightning's ``Trainer``, such as ``devices``, ``strategy`` and
            ``enable_progress_bar``.

    The other arguments are those of ``wrap``.
    """
    _refuse(fit, unknown)
    options = {"coords": coords, "weights": weights, "modes": modes, "role": role, "site": site}
    options |= {"form": form, "steps": steps, "seed": seed, "trainer": trainer}
    return _modal(values, t, inputs, host, time, processor, **options)


def _refuse(function: Callable[..., Any], unknown: dict[str, Any]) -> None:
    if unknown:
        known = ", ".join(list(signature_of(function).parameters)[:-1])
        raise InputError(f"{function.__name__} has no option {min(unknown)!r}. It takes: {known}.")


def _modal(
    values: Any,
    t: Any,
    inputs: Any,
    host: nn.Module | None,
    time: str,
    processor: Any,
    **options: Any,
) -> ModalModel:
    if isinstance(values, nn.Module) or isinstance(t, nn.Module):
        raise InputError(
            "A model stands where data should. The order is fit(values, t, host), and "
            "wrap(host, values, t)."
        )
    if isinstance(host, ModalModel):
        raise InputError("This model is already wrapped. Pass its .host, or train it as it is.")
    if host is None and (time != "calls" or processor is not None):
        raise InputError("time= and processor= describe a host. Pass host=, or leave them out.")
    labels, values, t = Labels.read(values, t)
    data, adapter = Trajectories.read(values, t, inputs), None
    if host is not None:
        coords = None if options["coords"] is None else as_coords(options["coords"])
        given = AdapterOptions(host, None, None, time, processor, coords, data.frame)
        adapter = registry().adapter(given)
    if labels.complex and not (adapter and adapter.complex):
        raise InputError("values is complex. Pass real and imaginary parts as two channels.")
    model = registry().method("modal")(adapter, data=data, **options)
    model.labels = labels
    return model

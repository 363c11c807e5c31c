"""The contract that every adapter must keep, as a check for plugin authors' own tests."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from modegraft.api import attach
from modegraft.errors import InputError
from modegraft.graft import Graft


def check_adapter(
    model: nn.Module, forward: Callable[[], Tensor], *, tolerance: float = 0.02, **options: Any
) -> None:
    """Raise ``AssertionError`` unless the regularizer attaches to ``model`` as promised.

    Attaching must leave the output and the state-dict keys identical, the penalty's gradient must
    reach the model and match a finite difference, attaching twice must raise, and removal must
    leave no hook.

    Args:
        model: A real host, or a module that holds one.
        forward: Runs the model on a fixed input and returns a tensor.
        tolerance: The relative error allowed in the gradient.
        **options: Passed to ``attach``.
    """
    output, keys, hooks = forward().detach(), list(model.state_dict()), _hooks(model)
    graft = attach(model, "observability", **options)
    try:
        _require(torch.equal(forward(), output), "attaching changed the output")
        _require(list(model.state_dict()) == keys, "attaching changed the state-dict keys")
        _require(graft.penalty().ndim == 0, "the penalty is not 0-d")
        _check_gradient(model, forward, graft, tolerance)
        try:
            attach(model, "observability", **options).remove()
        except InputError:
            pass
        else:
            _require(False, "attaching twice did not raise")
    finally:
        graft.remove()
    _require(_hooks(model) == hooks, "removal left a hook")
    _require(torch.equal(forward(), output), "removal changed the output")


def _check_gradient(
    model: nn.Module, forward: Callable[[], Tensor], graft: Graft, tolerance: float
) -> None:
    def penalty() -> Tensor:
        forward()
        return graft.penalty(update=False)

    weights = [p for p in model.parameters() if p.requires_grad]
    value = penalty()
    _require(value.requires_grad, "the penalty has no gradient")
    gradient = torch.autograd.grad(value, weights, allow_unused=True, materialize_grads=True)
    norm = sum(float(g.abs().square().sum()) for g in gradient) ** 0.5
    _require(norm > 0, "the penalty's gradient does not reach the model")

    # Half of the direction is random, so that a gradient with a part missing is caught too.
    generator = torch.Generator().manual_seed(0)
    size = sum(p.numel() for p in weights) ** 0.5
    direction = [
        g / norm + torch.randn(g.shape, dtype=g.dtype, generator=generator).to(g.device) / size
        for g in gradient
    ]
    expected = sum(
        float((g.conj() * d).real.sum()) for g, d in zip(gradient, direction, strict=True)
    )
    step = 1e-6 if value.dtype == torch.float64 else 1e-3
    saved, values = [p.detach().clone() for p in weights], []
    for sign in 1, -1, 0:
        with torch.no_grad():
            for p, start, d in zip(weights, saved, direction, strict=True):
                p.copy_(start + sign * step * d)
        values.append(float(penalty().detach()))
    measured = (values[0] - values[1]) / (2 * step)
    _require(
        abs(measured - expected) <= tolerance * abs(measured),
        f"the gradient gives a slope of {expected:.6g}, and a finite difference {measured:.6g}",
    )


def _hooks(model: nn.Module) -> list[Any]:
    """Each submodule's forward hooks, and the methods shadowed on it."""
    return [
        (
            len(module._forward_hooks) + len(module._forward_pre_hooks),
            sorted(name for name, value in vars(module).items() if callable(value)),
        )
        for module in model.modules()
    ]


def _require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)

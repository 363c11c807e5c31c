"""The contract that every adapter must keep, as checks for plugin authors' own tests."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from modegraft.api import attach, wrap
from modegraft.errors import InputError
from modegraft.graft import Graft
from modegraft.taps import restoring_modes


def check_adapter(
    model: nn.Module, forward: Callable[[], Tensor], *, tolerance: float = 0.02, **options: Any
) -> None:
    """Raise ``AssertionError`` unless the regularizer attaches to ``model`` as promised.

    Attaching must leave the output, the state-dict keys and the model's own gradient as they were.
    The penalty's gradient must reach the model and match a finite difference. Evaluation must not
    be recorded, attaching twice must raise, and removal must leave no hook.

    Args:
        model: A real host, or a module that holds one.
        forward: Runs the model on a fixed input and returns a tensor.
        tolerance: The relative error allowed in the gradient.
        **options: Passed to ``attach``.
    """
    forward = _repeatable(forward)
    output, keys, hooks = forward(), list(model.state_dict()), _hooks(model)
    own = _gradient(output.abs().square().sum(), model)
    graft = attach(model, "observability", **options)
    try:
        again = forward()
        _require(torch.equal(again, output), "attaching changed the output")
        _require(list(model.state_dict()) == keys, "attaching changed the state-dict keys")
        stream = torch.get_rng_state()
        _require(graft.penalty().ndim == 0, "the penalty is not 0-d")
        _require(torch.equal(torch.get_rng_state(), stream), "the penalty drew random numbers")
        # A GPU adds a gradient's terms up in a different order each time.
        change = _norm(
            map(torch.sub, _gradient(again.abs().square().sum(), model), own, strict=True)
        )
        _require(change <= 1e-5 * _norm(own), "the penalty changed the model's own gradient")
        _check_gradient(model, forward, graft, tolerance)
        with restoring_modes(model):
            model.eval()
            forward()
        _require(not graft.passes.waiting(), "a pass in evaluation mode was recorded")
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


def check_wrapping(
    model: nn.Module, call: Callable[[nn.Module], Tensor], values: Any, t: Any, **options: Any
) -> None:
    """Raise ``AssertionError`` unless ``wrap`` puts ``model`` inside the bottleneck as promised.

    Wrapping must leave the model as it was. The result must answer the model's call with a finite
    tensor of the same shape and dtype, whose gradient reaches the model.

    Args:
        model: A real host, or a module that holds one.
        call: Calls the module that it is given on a fixed input, and returns a tensor.
        values: The data, as for ``wrap``.
        t: Its times.
        **options: Passed to ``wrap``.
    """
    call = _repeatable(call)
    output, keys, hooks = call(model), list(model.state_dict()), _hooks(model)
    answer = call(wrap(model, values, t, **options))
    _require(
        (answer.shape, answer.dtype) == (output.shape, output.dtype),
        f"the model returns {output.dtype} {tuple(output.shape)}, and wrapped it returns "
        f"{answer.dtype} {tuple(answer.shape)}",
    )
    _require(answer.isfinite().all(), "the wrapped model's output is not finite")
    _require(
        answer.requires_grad and any(g.any() for g in _gradient(answer.abs().sum(), model)),
        "the wrapped model's gradient does not reach the host",
    )
    _require(torch.equal(call(model), output), "wrapping changed the model's output")
    _require((list(model.state_dict()), _hooks(model)) == (keys, hooks), "wrapping left a trace")


def _repeatable(work: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """``work`` with the same dropout at every call."""

    def seeded(*args: Any) -> Tensor:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            output = work(*args)
        if not isinstance(output, Tensor):
            raise InputError(f"The function returns a {type(output).__name__}. Return one tensor.")
        return output

    return seeded


def _gradient(value: Tensor, model: nn.Module) -> tuple[Tensor, ...]:
    weights = [p for p in model.parameters() if p.requires_grad]
    return torch.autograd.grad(value, weights, allow_unused=True, materialize_grads=True)


def _norm(tensors: Iterable[Tensor]) -> float:
    return sum(float(tensor.abs().square().sum()) for tensor in tensors) ** 0.5


def _check_gradient(
    model: nn.Module, forward: Callable[[], Tensor], graft: Graft, tolerance: float
) -> None:
    def penalty() -> Tensor:
        forward()
        return graft.penalty(update=False)

    weights = [p for p in model.parameters() if p.requires_grad]
    value = penalty()
    _require(value.requires_grad, "the penalty has no gradient")
    gradient = _gradient(value, model)
    norm = _norm(gradient)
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

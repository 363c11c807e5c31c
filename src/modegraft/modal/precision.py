"""A module that keeps its precision when the model around it is cast."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn


class Precise(nn.Module):
    """Follows ``.to(device)``, and ignores ``.float()``, ``.half()`` and ``.to(dtype)``."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            # Trying it on nothing spares a complex tensor the loss of its imaginary part.
            probe = fn(tensor.new_empty(0).real)
            return fn(tensor) if probe.dtype == tensor.real.dtype else tensor.to(probe.device)

        return super()._apply(keeping_dtype, recurse)

"""How the user's data was given, so that results come back in the same form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modegraft.data.arrays import is_list


@dataclass(frozen=True)
class Labels:
    """Every field is plain JSON, because it is saved with the model.

    Attributes:
        complex: Frames are complex. Inside, they have a last axis of real and imaginary parts.
    """

    complex: bool = False

    @staticmethod
    def read(values: Any, t: Any) -> tuple[Labels, Any, Any]:
        """The labels of one trajectory or a list of them, then plain values and plain times."""
        labels = Labels(any(map(_is_complex, values if is_list(values) else [values])))
        return labels, labels.plain(values), t

    def plain(self, frames: Any) -> Any:
        """Frames, or a list of such, as the real arrays that the model works on."""
        if not self.complex:
            return frames
        if is_list(frames):
            return [self.plain(one) for one in frames]
        given = torch.as_tensor(frames if isinstance(frames, Tensor) else np.array(frames))
        return torch.view_as_real((given if given.is_complex() else given + 0j).resolve_conj())

    def clock(self, t: Any) -> Any:
        """A forecast's times, as numbers on the fitted data's clock."""
        return t

    def dress(self, frames: Tensor, t: Any, coords: Any) -> Any:
        """A forecast ``([batch,] time, *frame)`` for the user's ``t`` and ``coords``."""
        return torch.view_as_complex(frames.contiguous()) if self.complex else frames

    def dress_shapes(self, shapes: Tensor, coords: Any) -> Any:
        """Mode shapes ``(modes, *frame)`` for the user's ``coords``."""
        return shapes


def _is_complex(given: Any) -> bool:
    if isinstance(given, Tensor):
        return given.is_complex()
    return getattr(getattr(given, "dtype", None), "kind", "") == "c"

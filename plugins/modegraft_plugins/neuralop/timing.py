"""How an operator's output becomes its next input."""

from typing import Any

import torch
from torch import Tensor

from modegraft import AdapterOptions, InputError


class Timing:
    """The user's ``time`` and ``processor``. The model sees normalised data, and "raw" is not."""

    def __init__(self, options: AdapterOptions) -> None:
        processor, self.stacked = options.processor, options.time == "channels"
        name = type(processor).__name__
        if processor is not None and not hasattr(processor, "in_normalizer"):
            raise InputError(
                f"processor is a {name}. Pass a data processor with the attributes in_normalizer "
                "and out_normalizer, such as neuraloperator's DefaultDataProcessor."
            )
        if getattr(processor, "levels", 0) or hasattr(processor, "data_normalizer"):
            raise InputError(
                f"A {name} rearranges the data as well as normalising it. Leave processor out: "
                "attach needs none, and wrap takes frames as the model itself sees them."
            )
        self._in: Any = getattr(processor, "in_normalizer", None)
        self._out: Any = getattr(processor, "out_normalizer", None)

    @property
    def direct(self) -> bool:
        """Whether an output is the next input as it stands."""
        return not self.stacked and self._in is None and self._out is None

    def raw_input(self, given: Tensor) -> Tensor:
        return given if self._in is None else self._in.inverse_transform(given)

    def raw_output(self, output: Tensor) -> Tensor:
        return output if self._out is None else self._out.inverse_transform(output)

    def model_input(self, raw: Tensor) -> Tensor:
        return raw if self._in is None else self._in.transform(raw)

    def model_output(self, raw: Tensor) -> Tensor:
        return raw if self._out is None else self._out.transform(raw)

    def continues(self, given: object, output: object) -> bool:
        """Whether ``following`` can be formed."""
        if not (isinstance(given, Tensor) and isinstance(output, Tensor)):
            return False
        if self.stacked:
            return given.shape[:1] == output.shape[:1] and given.shape[2:] == output.shape[2:]
        return given.shape == output.shape

    def following(self, given: Tensor, output: Tensor) -> Tensor:
        """The input of the next call."""
        raw = self.raw_output(output)
        return self.model_input(shifted(self.raw_input(given), raw) if self.stacked else raw)


def shifted(window: Tensor, newest: Tensor) -> Tensor:
    """Frames stacked as channels, oldest first, after the ``newest`` have pushed as many out."""
    return torch.cat([window, newest], 1)[:, -window.shape[1] :]

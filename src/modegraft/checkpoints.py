"""A module that holds a host, and can still be copied and checkpointed as any other."""

import copy
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn


class Checkpointable(nn.Module):
    """Works around what hosts do to state dicts and copies."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        # neuraloperator adds this entry without a prefix, and a strict load then rejects it.
        state.pop("_metadata", None)
        return state

    def save_checkpoint(self, save_folder: str | Path, save_name: str) -> None:
        """Write the state dict where ``neuralop.Trainer`` looks for it when it resumes."""
        Path(save_folder).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(save_folder, f"{save_name}_state_dict.pt"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # torchdyn keeps tensors with a history as attributes, which torch refuses to copy.
        for value in (value for module in self.modules() for value in vars(module).values()):
            if isinstance(value, Tensor) and value.grad_fn is not None:
                memo[id(value)] = value.detach().clone()
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

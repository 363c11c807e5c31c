"""Write and read the file itself. Nothing in it is ever run."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from modegraft.errors import InputError
from modegraft.model import ModalModel
from modegraft.storage.layout import described, rebuilt

VERSION = 1


def save(model: ModalModel, path: str | Path) -> None:
    """Write ``model``. An existing file is replaced only once the new one is whole."""
    target = _checked(path)
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(
            f"{target} is a folder, or lies in none. Pass a file in a folder that exists."
        )
    layout, tensors = described(model)
    parts = [name for name, tensor in tensors.items() if tensor.is_complex()]
    plain = {name: _real(tensor) for name, tensor in tensors.items()}
    notes = {"modegraft": str(VERSION), "layout": json.dumps(layout), "complex": json.dumps(parts)}
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            file.write(safetensors.torch.save(plain, notes))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | Path, host: nn.Module | None = None, *, processor: Any = None) -> ModalModel:
    """Read a model that ``ModalModel.save`` wrote.

    Args:
        path: The file.
        host: For a model that uses one, a new host built as that one was. It is given the saved
            weights. For a model that was fitted with one but does not use it, any such host lends
            its call signature, and is not changed.
        processor: The one that the model was fitted with, if any.
    """
    if (source := _checked(path)).is_dir():
        raise InputError(f"{source} is a folder. Pass the model's file, such as model.safetensors.")
    if not source.is_file():
        raise InputError(f"There is no file {source}. Pass one that model.save wrote.")
    try:
        with safetensors.safe_open(source, "pt") as file:
            notes = file.metadata() or {}
            _check_version(source, notes.get("modegraft"))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        for name in json.loads(notes["complex"]):
            tensors[name] = torch.view_as_complex(tensors[name])
        with torch.random.fork_rng(devices=[]):
            return rebuilt(json.loads(notes["layout"]), tensors, host, processor)
    except InputError:
        raise
    except (safetensors.SafetensorError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{source} is cut short, damaged, or not a modegraft model ({error}). Pass a whole "
            "file that model.save wrote."
        ) from error


def _checked(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path is a {type(path).__name__}. Pass a file's name.")
    return Path(path).expanduser()


def _check_version(source: Path, version: str | None) -> None:
    if version is None:
        raise InputError(
            f"{source} holds tensors, but not a modegraft model. Pass one that model.save wrote."
        )
    if int(version) > VERSION:
        raise InputError(
            f"{source} has format {version}, and this modegraft reads up to {VERSION}. Run: "
            "pip install --upgrade modegraft"
        )


def _real(tensor: Tensor) -> Tensor:
    """A copy, since tensors in the file may not share memory."""
    tensor = tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor

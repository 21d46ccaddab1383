"""Writes and reads PyTorch's files. Reading one runs no code from it."""

from __future__ import annotations

import pickle
from argparse import Namespace
from functools import partial
from pathlib import Path, PosixPath
from typing import Any, BinaryIO

import numpy as np
import torch

from hvd_utils.files import check_file, write_safely


def kinds_of_layers(model: torch.nn.Module) -> list[str]:
    """For a checkpoint. A state dict does not show layers without weights, such as activations."""
    return sorted({type(each).__name__ for each in model.modules() if not list(each.children())})


def save_torch(content: dict, path: Path, checksum: bool = False) -> None:
    write_safely(path, partial(write_torch, content), checksum)


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def read_torch(path: Path) -> Any:
    check_file(path)
    try:
        return load_safely(path)
    except pickle.UnpicklingError:
        raise ValueError(
            "it is not a file of tensors and plain values, and loading it could run code. "
            "Save model.state_dict() alone"
        ) from None


def load_safely(file: Path | BinaryIO) -> Any:
    """Allow only tensors, plain values and a few common, harmless types."""
    if hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):  # from PyTorch 2.6
        make_scalar = np.float64(0).__reduce__()[0]
        number_types = [type(np.dtype(code)) for code in "?ilefd"]
        harmless = [Namespace, torch.torch_version.TorchVersion, np.dtype, *number_types]
        harmless += [(make_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
        harmless += [(PosixPath, f"{home}.PosixPath") for home in ("pathlib", "pathlib._local")]
        torch.serialization.add_safe_globals(harmless)
    return torch.load(file, map_location="cpu", weights_only=True)

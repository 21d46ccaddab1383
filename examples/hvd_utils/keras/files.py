"""Writes and reads Keras's weights files, which can hold more. Reading one runs no code from it."""

from __future__ import annotations

import io
import json
from pathlib import Path

import h5py
import keras
import numpy as np

from hvd_utils.files import check_file, write_safely
from hvd_utils.formats import check_format


class WeightsInMemory(io.BytesIO):
    """An in-memory weights file. HDF5 prints tracebacks and may crash if it meets a full disk."""

    def __init__(self, model: keras.Model):
        model.save_weights(self)

    def __str__(self) -> str:
        return "memory.weights.h5"  # Keras picks the format from the file name

    def save(self, path: Path, checksum: bool = False) -> None:
        write_safely(path, lambda draft: draft.write_bytes(self.getbuffer()), checksum)


def save_checkpoint(model: keras.Model, record: dict, arrays: dict, path: Path) -> None:
    """A standard weights file with the optimizer's state, a record, and lists of arrays by name."""
    weights = WeightsInMemory(model)
    with h5py.File(weights, "a") as file:
        file.attrs["run"] = json.dumps(record)
        for name, values in arrays.items():
            for index, value in enumerate(values):
                file[f"state/{name}/{index}"] = value
    weights.save(path, checksum=True)


def read_record(path: Path) -> dict:
    """A file of plain Keras has none."""
    check_file(path)
    if path.suffix != ".h5" and not h5py.is_hdf5(path):
        return {}
    with h5py.File(path) as file:
        return check_format(json.loads(file.attrs.get("run", "{}")))


def read_arrays(path: Path, name: str) -> list[np.ndarray]:
    with h5py.File(path) as file:
        group = file.get(f"state/{name}", {})
        return [np.asarray(group[str(index)]) for index in range(len(group))]


def architecture_of(model: keras.Model) -> dict | None:
    """The model's config. A layer of your own may have none, and training does not need it."""
    try:
        config = json.loads(model.to_json())
    except (NotImplementedError, TypeError, ValueError):
        return None
    config.pop("compile_config", None)
    return config

"""Writes and reads MXNet's .params files. Reading one runs no code from it.

A checkpoint holds each weight as NAME, and the optimizer's state for it as NAME:0, NAME:1 and so
on. The arrays of another object are OBJECT/NAME. All else is JSON, in the array of bytes `run`.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvd_utils.files import check_file, write_safely
from hvd_utils.formats import check_format


def save_params(save: Callable[[str], None], path: Path, checksum: bool = False) -> None:
    """`save` writes a .params file, as a block's save_parameters does."""
    write_safely(path, partial(write_whole, save), checksum)


def write_whole(save: Callable[[str], None], path: Path) -> None:
    """Save the file and read it back, because MXNet may truncate it silently on a full disk."""
    with contextlib.suppress(mx.MXNetError):
        save(str(path))
        mx.nd.load(str(path))
        return
    with path.open("ab") as file:  # MXNet hides the cause, so provoke the system's own error
        file.write(bytes(2**16))
    raise OSError("MXNet wrote only a part of it")


def write_checkpoint(path: Path, arrays: dict, record: dict, objects: dict[str, dict]) -> None:
    """Each of the `objects` is a dictionary of arrays and plain values."""
    arrays = dict(arrays)
    record = record | {"objects": list(objects)}
    for name, entries in objects.items():
        record[name] = plain_values(entries)
        arrays |= {f"{name}/{key}": entries[key] for key in entries if key not in record[name]}
    text = np.frombuffer(json.dumps(record).encode(), np.uint8)
    arrays["run"] = mx.nd.array(text, dtype="uint8")
    save_params(partial(mx.nd.save, data=on_cpu(arrays)), path, checksum=True)


def read_checkpoint(path: Path) -> dict:
    """Read a checkpoint, or any .params file of Gluon or Module. The weights are under "model"."""
    check_file(path)
    try:
        arrays = mx.nd.load_frombuffer(path.read_bytes())
    except mx.MXNetError:
        raise ValueError("it is truncated, or is not a .params file") from None
    if not isinstance(arrays, dict):
        raise ValueError("its arrays have no names")
    record = json.loads(arrays.pop("run").asnumpy().tobytes()) if "run" in arrays else {}
    saved: dict = check_format(record) | {"model": {}, "optimizer": {}}
    for name, array in on_cpu(arrays).items():
        owner, _, key = name.partition("/")
        if key and owner in saved.get("objects", []):
            saved[owner][key] = array
        elif re.search(r".:\d+$", name):
            saved["optimizer"][name] = array
        else:
            saved["model"][re.sub("^(arg|aux):", "", name)] = array
    return saved


def plain_values(entries: dict) -> dict:
    """The entries that are not MXNet's arrays, with NumPy's numbers as Python's."""
    return {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in entries.items()
        if not isinstance(value, NDArray)
    }


def on_cpu(entries: dict) -> dict:
    """A file or a pickle would keep each array's GPU, and put the array there again."""
    arrays = {key: value for key, value in entries.items() if isinstance(value, NDArray)}
    return entries | {key: array.as_in_context(mx.cpu()) for key, array in arrays.items()}


def shapes(entries: dict) -> dict[str, tuple]:
    return {key: value.shape for key, value in entries.items() if isinstance(value, NDArray)}

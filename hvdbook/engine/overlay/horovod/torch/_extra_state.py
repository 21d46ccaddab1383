"""The entries of a state_dict() that a broadcast in place cannot reach.

get_extra_state() may return a copy, and only the module's set_extra_state() can take it back.
"""

from __future__ import annotations

import hashlib
import io
from typing import Any

import cloudpickle
import torch


def is_extra(name: Any, value: Any) -> bool:
    is_an_object = not torch.is_tensor(value) or value.is_quantized
    return is_an_object or (isinstance(name, str) and name.endswith("_extra_state"))


class ByValue(cloudpickle.Pickler):
    """Gives equal values the same bytes, wherever they lie in memory."""

    def persistent_id(self, obj: Any) -> Any:
        if torch.is_tensor(obj):
            return repr(
                (obj.dtype, obj.shape, (obj.dequantize() if obj.is_quantized else obj).tolist())
            )
        if isinstance(obj, (set, frozenset)):
            return repr(sorted(map(repr, obj)))
        return obj.__qualname__ if isinstance(obj, type) else None


def digests(extras: list[tuple[Any, Any]]) -> dict[str, bytes]:
    found = {}
    for number, (name, value) in enumerate(extras):
        pickled = io.BytesIO()
        pickler = ByValue(pickled)
        pickler.fast = True  # no memo, which would tell apart equal objects and the same one
        pickler.dump(value)
        found[str(name or number)] = hashlib.sha256(pickled.getvalue()).digest()
    return found


def check_digests(everyones: list[dict[str, bytes]]) -> None:
    differing = {name for each in everyones for name, _ in each.items() ^ everyones[0].items()}
    if differing:
        raise ValueError(
            f"broadcast_parameters cannot set {', '.join(sorted(differing))}, in which the ranks "
            "differ. Use model.load_state_dict(hvd.broadcast_object(model.state_dict()))."
        )

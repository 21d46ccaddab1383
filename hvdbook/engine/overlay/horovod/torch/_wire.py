"""Lets the collectives take any tensor, by sending it in a type and a layout that they know."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NATIVE = {
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}
OF_THE_SAME_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
AVERAGE, SUM, ADASUM = 0, 1, 2  # as in ReduceOp, in horovod/common/message.h

# Goes up at init() and join(), after which ranks with different pasts work together.
generation = 0
# For each handle, the tensors that are being filled, and how each becomes the user's result.
staged: dict[int, dict[Tensor, Callable[[], Tensor]]] = {}
unnamed_so_far: Counter[tuple] = Counter()


def start_a_generation() -> None:
    global generation
    generation += 1
    unnamed_so_far.clear()


def next_name(process_set: Any) -> str:
    """Horovod's own default counts all collectives, of which ranks may have sent more or fewer."""
    key = (process_set.process_set_id, *(process_set.ranks or ()))
    unnamed_so_far[key] += 1
    return f"noname.{unnamed_so_far[key]}"


def check_reduction(dtype: torch.dtype, op: int) -> None:
    if dtype == torch.bool and op in (AVERAGE, ADASUM):
        raise TypeError(
            "Booleans have no average. Use op=hvd.Max for `any` and op=hvd.Min for `all`, "
            "or tensor.float() for the share that is true."
        )
    if dtype.is_complex and op not in (AVERAGE, SUM, ADASUM):
        raise TypeError(
            "Complex tensors take only op=hvd.Average and op=hvd.Sum. "
            "For another reduction, use hvd.allgather, and reduce its result."
        )


def is_plain(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True  # Horovod has its own error for these
    return tensor.dtype in NATIVE and tensor.is_contiguous() and not tensor.is_neg()


def encode(tensor: Tensor, for_arithmetic: bool) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if tensor.dtype in NATIVE:
        return tensor
    if for_arithmetic:
        return tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
    return tensor.view(OF_THE_SAME_SIZE[tensor.element_size()])


def decode(received: Tensor, dtype: torch.dtype, for_arithmetic: bool) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(received)
    return received.to(dtype) if for_arithmetic else received.view(dtype)


def stage(
    tensor: Tensor, output: Tensor, op: int | None
) -> tuple[Tensor, Tensor, Callable[[], Tensor]]:
    """What to send, what to receive into, and a function that gives the result."""
    for_arithmetic = op is not None
    if op is not None:
        check_reduction(tensor.dtype, op)
    sent = encode(tensor, for_arithmetic)
    # An allgather's output starts empty, and gets its shape from the collective.
    received = sent.new_empty(sent.shape if output.shape == tensor.shape else 0)

    def result() -> Tensor:
        value = decode(received, tensor.dtype, for_arithmetic)
        if output is not tensor:
            return value
        tensor.detach().copy_(value)
        return tensor

    return sent, received, result


def for_any_tensor(start: Callable[..., int]) -> Callable[..., int]:
    """Wraps a function of mpi_ops that starts a collective and returns its handle."""
    names = list(inspect.signature(start).parameters)
    grouped = "tensors" in names

    @functools.wraps(start)
    def wrapper(*values: Any) -> int:
        arguments = dict(zip(names, values))
        arguments["name"] = arguments["name"] or next_name(arguments["process_set"])
        tensors = list(arguments["tensors"]) if grouped else [arguments["tensor"]]
        outputs = list(arguments["outputs"]) if grouped else [arguments["output"]]
        results = {}
        for index, (tensor, output) in enumerate(zip(tensors, outputs)):
            if not is_plain(tensor):
                tensors[index], outputs[index], result = stage(tensor, output, arguments.get("op"))
                results[outputs[index]] = result
        if grouped:
            arguments.update(tensors=tensors, outputs=outputs)
        else:
            arguments.update(tensor=tensors[0], output=outputs[0])
        handle = start(**arguments)
        staged[handle] = results
        return handle

    return wrapper


def finishing(synchronize: Callable[[int], Any]) -> Callable[[int], Any]:
    """Wraps the function of mpi_ops that waits for a handle and returns its outputs."""

    @functools.wraps(synchronize)
    def wrapper(handle: int) -> Any:
        results = staged.pop(handle, None)
        outputs = synchronize(handle)
        if not results:
            return outputs

        def final(output: Any) -> Any:
            return results[output]() if output in results else output

        return tuple(map(final, outputs)) if isinstance(outputs, tuple) else final(outputs)

    return wrapper

"""Lets the collectives take any tensor, by sending it on a device and in a form that they know."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from horovod.torch import _library
from horovod.torch._library import basics
from torch import Tensor

CAN_REDUCE = {torch.int32, torch.int64, torch.float16, torch.float32, torch.float64}
CAN_MOVE = {*CAN_REDUCE, torch.uint8, torch.int8, torch.int16}
OF_THE_SAME_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
DIGIT_BITS = 16
BASE = 1 << DIGIT_BITS
SIGN_BIT = -(1 << 63)

# What to send, and a function that turns what is received into the result.
Encoded = tuple[Tensor, Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Reduction:
    op: int
    prescale: float
    postscale: float
    process_set: Any
    keeps_bfloat16: bool = False  # the core can sum it, but scale it only in shared memory

    def check(self, dtype: torch.dtype) -> None:
        if dtype == torch.bool and self.op in (basics.Average, basics.Adasum):
            raise TypeError(
                "Booleans have no average. Use op=hvd.Max for `any` and op=hvd.Min for `all`, "
                "or tensor.float() for the share that is true."
            )
        if dtype.is_complex and self.op in (basics.Min, basics.Max, basics.Product):
            raise TypeError(
                "Complex tensors take only op=hvd.Average and op=hvd.Sum. "
                "For another reduction, use hvd.allgather, and reduce its result."
            )


def unchanged(received: Tensor) -> Tensor:
    return received


def in_plain_layout(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise ValueError("This collective needs a dense tensor. See hvd.sparse_allreduce_async.")
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def can_reach(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and _library.is_built_for_gpus())


def through_the_cpu(tensor: Tensor, encode: Callable[[Tensor], Encoded]) -> Encoded:
    """For a device that this build does not know. The copies wait for that device."""
    say_once_that_it_copies(tensor.device.type)
    sent, decode = encode(tensor.detach().cpu())
    return sent, lambda received: decode(received).to(tensor.device)


@functools.cache
def say_once_that_it_copies(device_type: str) -> None:
    if basics.rank() == 0:
        notice = f"This Horovod was not built for {device_type}, so tensors go through the CPU."
        advice = "For NCCL, which is faster on NVIDIA's GPUs: hvdbook setup pytorch --gpu"
        print(notice, advice, file=sys.stderr, flush=True)


def to_move(tensor: Tensor) -> Encoded:
    if not can_reach(tensor):
        return through_the_cpu(tensor, to_move)
    tensor, dtype = in_plain_layout(tensor), tensor.dtype
    if dtype in CAN_MOVE:
        return tensor, unchanged
    if dtype.is_complex:
        return torch.view_as_real(tensor.detach()), torch.view_as_complex
    as_bits = tensor.detach().view(OF_THE_SAME_SIZE[tensor.element_size()])
    return as_bits, lambda received: received.view(dtype)


def to_reduce(tensor: Tensor, reduction: Reduction, among_other_types: bool) -> Encoded:
    if not can_reach(tensor):
        return through_the_cpu(tensor, lambda copy: to_reduce(copy, reduction, among_other_types))
    tensor, dtype = in_plain_layout(tensor), tensor.dtype
    reduction.check(dtype)
    if dtype.is_complex:
        return torch.view_as_real(tensor.detach()), torch.view_as_complex
    if not dtype.is_floating_point and reduction.op == basics.Average:
        return to_average_integers(tensor, reduction)
    # The core keeps an average in float16 from overflowing only if its whole group has that type.
    if dtype in CAN_REDUCE and not (dtype == torch.float16 and among_other_types):
        return tensor, unchanged
    if dtype == torch.bfloat16 and reduction.keeps_bfloat16 and not among_other_types:
        return tensor, unchanged
    if dtype.itemsize == 8 and reduction.op in (basics.Min, basics.Max):
        # With this bit flipped, uint64 has the order of int64.
        return tensor.view(torch.int64) ^ SIGN_BIT, lambda received: (received ^ SIGN_BIT).to(dtype)
    wide = torch.float32 if dtype.is_floating_point else torch.int64
    return tensor.detach().to(wide), lambda received: received.to(dtype)


def to_average_integers(tensor: Tensor, reduction: Reduction) -> Encoded:
    """The sum may not fit any integer. So each digit is averaged by itself, as a float."""
    dtype = tensor.dtype
    if reduction.prescale != 1 or reduction.postscale != 1:
        slack = 1 + 1e-14  # or a mean that is whole might be rounded to just below it, and then cut
        return tensor.double(), lambda means: (means * slack).to(dtype)

    shifts = reversed(range(0, 8 * dtype.itemsize, DIGIT_BITS))
    digits = torch.stack([tensor.long() >> shift for shift in shifts], dim=-1)
    keeps_its_sign = 1 if dtype.is_signed else 0  # the first digit
    digits[..., keeps_its_sign:] %= BASE

    def divide(means: Tensor) -> Tensor:
        ranks = reduction.process_set.size()
        quotient = remainder = means.new_zeros((), dtype=torch.int64)
        for digit_sum in (means * ranks).round().long().unbind(-1):
            dividend = remainder * BASE + digit_sum
            quotient = quotient * BASE + dividend // ranks
            remainder = dividend % ranks
        if dtype.is_signed:  # towards zero
            quotient += (quotient < 0) & (remainder != 0)
        return quotient.to(dtype)

    return digits.double(), divide

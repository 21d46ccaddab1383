"""Runs a PyTorch script for GPUs on the CPU: every CUDA device is the CPU, and NCCL is Gloo."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from hvdbook.check.in_env.imitation.claims import Claims
from hvdbook.check.in_env.observer.hooks import after_import, with_arguments
from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.check.places import is_the_users
from hvdbook.wrapping import around

CPU, GPU = torch.device("cpu"), torch.device("cuda")
IS_CUDA = torch.Tensor.is_cuda.__get__
NAME = "a CPU in place of a GPU"
MEMORY = 2**34
TYPES = ("Float", "Double", "Half", "BFloat16", "Byte", "Char", "Short", "Int", "Long", "Bool")


def is_a_gpu(device: Any) -> bool:
    return type(device) is int or (
        isinstance(device, (str, torch.device)) and "cuda" in str(device)
    )


class OnTheCpu(TorchFunctionMode):
    def __init__(self, claims: Claims) -> None:
        super().__init__()
        self.claims = claims

    def __torch_function__(
        self, function: Callable, _types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name in ("cuda", "pin_memory", "record_stream"):
            self.claims.note()
            return args[0]
        if function == IS_CUDA and is_the_users((sys._getframe(1).f_code.co_filename, 0, "")):
            return True
        place = {"to": 1, "_parse_to": 0, "device": 0}.get(name, len(args))
        if len(args) > place and is_a_gpu(args[place]):
            self.claims.note()
            if name == "device":
                return CPU
            args = (*args[:place], CPU, *args[place + 1 :])
        if name == "type" and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace("cuda.", ""), *args[2:])
        if is_a_gpu(kwargs.get("device")):
            self.claims.note()
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


class Stream:
    """Also an event. On the CPU, all work is finished as soon as it is asked for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.record()

    def record(self, *_: Any) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, later: Stream) -> float:
        return 1000 * (later.time - self.time)

    def __getattr__(self, name: str) -> Callable:
        return lambda *_, **__: self


def answer_for_cuda(claims: Claims) -> None:
    cuda = torch.cuda
    properties = SimpleNamespace(name=NAME, total_memory=MEMORY, major=8, minor=0)
    claims.say(cuda, is_available=True, device_count=claims.gpus, current_device=0)
    claims.say(cuda, get_device_name=NAME, get_device_properties=properties)
    claims.say(cuda, get_device_capability=(8, 0), is_bf16_supported=True)
    claims.say(cuda, init=None, set_device=None, synchronize=None, empty_cache=None)
    claims.say(cuda, reset_peak_memory_stats=None, reset_max_memory_allocated=None)
    claims.say(cuda, reset_accumulated_memory_stats=None, memory_summary=NAME)
    claims.say(cuda, mem_get_info=(MEMORY, MEMORY), memory_stats=defaultdict(int))
    claims.say(cuda, current_stream=Stream(), default_stream=Stream())
    claims.say(cuda, stream=contextlib.nullcontext())
    claims.say(cuda, get_rng_state=torch.get_rng_state(), set_rng_state=None)
    claims.say(cuda.nvtx, range_push=None, range_pop=None)
    claims.say(dist, is_nccl_available=True)
    # These are classes, which libraries may check for or derive from.
    for kind in (cuda.Stream, cuda.Event, cuda.device):
        kind.__new__ = staticmethod(stand_in_for)
    for name in TYPES:
        setattr(cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    if accelerator := getattr(torch, "accelerator", None):
        claims.say(accelerator, is_available=True, device_count=claims.gpus)
        claims.say(accelerator, current_accelerator=GPU, current_device_index=0)
        claims.say(accelerator, set_device_index=None, set_device_idx=None, synchronize=None)


def stand_in_for(kind: type, *_: Any, **__: Any) -> Any:
    return contextlib.nullcontext() if kind is torch.cuda.device else Stream()


def changing(owner: Any, name: str, claims: Claims, **changes: Any) -> None:
    def call(original: Callable, *args: Any, **kwargs: Any) -> Any:
        claims.note()
        return with_arguments(original, args, kwargs, **changes)

    around(owner, name, call)


def run_thread(claims: Claims, original: Callable, thread: threading.Thread) -> None:
    with OnTheCpu(claims):  # a mode holds for one thread only
        original(thread)


def observe(_torch: Any, recorder: Recorder) -> None:
    claims = Claims(recorder)
    OnTheCpu(claims).__enter__()
    around(threading.Thread, "_bootstrap_inner", partial(run_thread, claims))
    answer_for_cuda(claims)
    claims.answer(torch, "set_default_device", lambda _: None)
    torch.serialization.default_restore_location = lambda storage, _location: storage

    changing(dist, "init_process_group", claims, backend="gloo", device_id=None, pg_options=None)
    changing(dist, "new_group", claims, backend="gloo", device_id=None, pg_options=None)
    changing(dist, "barrier", claims, device_ids=None)
    changing(DistributedDataParallel, "__init__", claims, device_ids=None, output_device=None)
    # PyTorch has no synchronised BatchNorm for the CPU, so each rank normalises its own batch.
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
    around(torch.nn.SyncBatchNorm, "forward", partial(batch_norm, recorder))

    def train_on_the_cpu(lightning: Any) -> None:
        changing(lightning.Trainer, "__init__", claims, accelerator="cpu")

    for module in ("lightning.pytorch", "pytorch_lightning"):
        after_import(module, train_on_the_cpu)


def batch_norm(recorder: Recorder, original: Callable, layer: Any, inputs: torch.Tensor) -> Any:
    if not dist.is_initialized():
        return original(layer, inputs)
    recorder.emit_once("imitated-batch-norm")
    return torch.nn.modules.batchnorm._BatchNorm.forward(layer, inputs)

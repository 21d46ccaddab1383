"""The comparison in PyTorch."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from hvdbook.check.in_env.comparison.comparison import (
    NORMAL,
    UNIFORM,
    Comparison,
    concatenated,
    unclipped,
)
from hvdbook.check.in_env.observer.hooks import leaves, with_arguments
from hvdbook.check.in_env.observer.pytorch import as_array
from hvdbook.check.in_env.observer.recorder import Recorder, Step
from hvdbook.wrapping import around

NO_WORKERS = {
    "num_workers": 0,
    "persistent_workers": False,
    "prefetch_factor": None,
    "multiprocessing_context": None,
    "timeout": 0,
    "pin_memory": False,
}


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A sample is often a view, which would bring all of its data set with it."""
        if type(value) is torch.Tensor:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def write(tensor: torch.Tensor, value: np.ndarray) -> None:
    tensor.data.copy_(torch.from_numpy(value))  # through data, as a graph may still hold it


# ---- Random numbers ----


def fixed_value(name: str, given: dict[str, Any], drawn: torch.Tensor) -> Any:
    """What an operation gives in place of random numbers. None leaves them as they are."""
    if name in ("randn", "normal"):
        return given.get("mean", 0) + NORMAL * given.get("std", 1)
    if name in ("rand", "uniform"):
        return (1 - UNIFORM) * given.get("from", 0) + UNIFORM * given.get("to", 1)
    if name == "bernoulli":  # its mean, which turns dropout off
        return given.get("p", given["self"])
    if name == "_sample_dirichlet":  # and so torch.distributions.Beta
        return 1 / drawn.shape[-1]
    if name == "randint":
        return (given.get("low", 0) + given["high"]) // 2
    return torch.arange(drawn.numel()) if name == "randperm" else None


class FixedNoise(TorchDispatchMode):
    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self.comparison = comparison

    def __torch_dispatch__(
        self, operation: Any, _types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if not (is_random and self.comparison.fixes_noise):
            return operation(*args, **kwargs)
        schema = operation._schema
        given = dict(zip((each.name for each in schema.arguments), args)) | kwargs
        if schema.name == "aten::native_dropout":  # a GPU's kernels have dropout built in
            given["p"] = 0.0
        given |= dict.fromkeys(given.keys() & {"dropout", "dropout_p"}, 0.0)
        drawn = operation(*list(given.values())[: len(args)], **{key: given[key] for key in kwargs})
        name = schema.name.removeprefix("aten::").removesuffix("_").removesuffix("_like")
        if name in ("randn", "normal"):
            self.comparison.note_noise(as_array(drawn))
        if name == "bernoulli" and schema.is_mutable:
            given.setdefault("p", 0.5)
        value = fixed_value(name, given, drawn)
        return drawn if value is None else drawn.copy_(torch.as_tensor(value))


def batch_norm(original: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Normalises each sample by itself. Running statistics could let a deep model overflow."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not given.get("training"):
        return original(*args, **kwargs)
    return functional.group_norm(given["input"], 1, given.get("weight"), given.get("bias"))


def call(original: Callable, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(module, _BatchNorm) and "Sync" in type(module).__name__:
        return _BatchNorm.forward(module, *args)
    return original(module, *args, **kwargs)


def in_full_precision(original: Callable, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    original(**given | {"enabled": False})


# ---- Loaders ----


def join_samples(batches: list) -> Any:
    """Before they are collated, so that the script's own function pads the joined batch."""
    if all(isinstance(batch, list) for batch in batches):
        return [sample for batch in batches for sample in batch]
    return join_batches(batches)


def join_batches(batches: list) -> Any:
    def concatenate(parts: list) -> Any:
        return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)

    return concatenated(batches, concatenate)


def create_loader(original: Callable, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
    """The samples must pass through this process before they are collated."""
    given = inspect.signature(original).bind(loader, *args, **kwargs).arguments
    loader._had_workers = bool(given.get("num_workers"))
    with_arguments(original, (loader, *args), kwargs, **NO_WORKERS)


def as_its_only_worker(iterator: Any, action: Callable[[], Any]) -> Any:
    """A data set may count on get_worker_info()."""
    worker._worker_info = iterator._stands_for
    try:
        return action()
    finally:
        worker._worker_info = None


def create_iterator(original: Callable, iterator: Any, loader: DataLoader) -> None:
    iterator._stands_for = None
    if getattr(loader, "_had_workers", False):
        iterator._stands_for = worker.WorkerInfo(
            id=0, num_workers=1, seed=0, dataset=loader.dataset
        )
        if loader.worker_init_fn:
            as_its_only_worker(iterator, partial(loader.worker_init_fn, 0))
    as_its_only_worker(iterator, partial(original, iterator, loader))
    iterator._dataset_fetcher.collate_fn = lambda samples: samples


def next_data(comparison: Comparison, original: Callable, iterator: Any) -> Any:
    with comparison.loading():
        samples = as_its_only_worker(iterator, partial(original, iterator))
    join = join_samples if iterator._auto_collation else join_batches
    batch = iterator._collate_fn(comparison.hand_out(iterator, iterator._dataset, samples, join))
    comparison.note_labels([as_array(each) for each in leaves(batch, torch.Tensor)])
    return batch


def observe(_torch: Any, recorder: Recorder) -> None:
    comparison = Comparison(recorder, as_array, write, Pickler)
    torch.manual_seed(recorder.rank)

    def fix_the_noise(_step: Step) -> None:
        if recorder.is_news("fixed noise"):
            FixedNoise(comparison).__enter__()

    def grad(original: Callable, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = inputs if isinstance(inputs, (torch.Tensor, dict)) else list(inputs)
        if list(leaves(inputs, torch.nn.Parameter, 1)):
            recorder.emit_once("inner-gradient")
        return original(outputs, inputs, *args, **kwargs)

    recorder.listeners.append(fix_the_noise)
    around(torch.autograd, "grad", grad)
    around(torch.nn.utils, "clip_grad_norm_", partial(unclipped, "max_norm"))
    around(torch.nn.utils, "clip_grad_value_", partial(unclipped, "clip_value"))
    around(functional, "batch_norm", batch_norm)
    around(torch.nn.Module, "__call__", call)
    around(torch.autocast, "__init__", in_full_precision)
    around(DataLoader, "__init__", create_loader)
    around(_SingleProcessDataLoaderIter, "__init__", create_iterator)
    around(_SingleProcessDataLoaderIter, "_next_data", partial(next_data, comparison))

"""Reads --weights: a checkpoint, or a state dict as other training scripts save it."""

from __future__ import annotations

import pickle
import re
import zipfile
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hvd_utils import formats
from hvd_utils.files import check_file
from hvd_utils.images.weights import matching_weights, with_weights
from hvd_utils.pytorch.files import read_torch

# The keys under which training scripts commonly save the weights.
MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")

# The prefixes that DataParallel, torch.compile and a LightningModule add to weight names.
WRAPPERS = ("module.", "_orig_mod.", "model.")

# The heads that googlenet and inception_v3 use only in training. build_model leaves them out.
EXTRA_HEADS = ("aux1.", "aux2.", "AuxLogits.")


def load_weights(model: nn.Module, classes: int, args: Namespace) -> None:
    """Load the weights on rank 0. The script's broadcast takes them to the other ranks."""
    about = with_weights(args, partial(load_on_this_rank, model, classes, args))
    restore_input_scaling(model, about)


def load_on_this_rank(model: nn.Module, classes: int, args: Namespace) -> dict:
    own = model.state_dict()
    content = read_model(args.weights)
    saved = {}
    for name, tensor in unwrapped(content["model"], own).items():
        if name in own:
            saved[name] = tensor
        elif not name.startswith(EXTRA_HEADS):
            # The published DenseNets say norm.1 and conv.1 where the model says norm1 and conv1.
            saved[re.sub(r"(denselayer\d+\.(norm|conv))\.", r"\1", name)] = tensor
    # BatchNorm's counters have no dimensions, and older files lack them.
    ours = {name: tensor.shape for name, tensor in own.items() if tensor.ndim}
    theirs = {name: tensor.shape for name, tensor in saved.items() if tensor.ndim}
    names = matching_weights(ours, theirs, classes, args)
    model.load_state_dict({name: saved[name] for name in names}, strict=False)
    return formats.about(content)


def restore_input_scaling(model: nn.Module, about: dict) -> None:
    """googlenet and inception_v3 must scale their input as they did when they were trained."""
    if hasattr(model, "transform_input") and "transform_input" in about:
        model.transform_input = about["transform_input"]


def read_model(path: Path) -> dict:
    """Read a checkpoint, a state dict or a safetensors file. Loading these cannot run code."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        check_file(path)
        return {"model": load_file(path)}
    saved = read_torch(path) if zipfile.is_zipfile(path) else read_old_torch(path)
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}, and not a state dict")
    if {"format", "metrics", "model"} <= saved.keys():
        return {"transform_input": False} | formats.check_format(saved)  # format 1 may lack it
    keys = [key for key in MODEL_KEYS if isinstance(saved.get(key), dict)]
    weights = saved[keys[0]] if keys else saved
    if not any(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f"it has no weights at the top level or under {', '.join(MODEL_KEYS)}")
    return {"model": weights, "classes": saved.get("classes")}


def unwrapped(weights: dict, own_names: Iterable[str]) -> dict[str, Tensor]:
    """Strip the wrappers' prefixes from the tensors' names."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    for wrapper in WRAPPERS:
        is_ours = any(name.startswith(wrapper) for name in own_names)
        inside = [name for name in tensors if name.startswith(wrapper)]
        if inside and not is_ours:
            return unwrapped({name[len(wrapper) :]: tensors[name] for name in inside}, own_names)
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}


class TensorUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and can call nothing else."""

    ALLOWED = (
        "argparse.Namespace",
        "collections.OrderedDict",
        "torch._utils._rebuild_parameter",
        "torch._utils._rebuild_tensor",
        "torch._utils._rebuild_tensor_v2",
        "torch.nn.parameter.Parameter",
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.ALLOWED:
            raise ValueError(f"loading its {name} could run code. Save model.state_dict() alone")
        return super().find_class(module, name)


def read_old_torch(path: Path) -> Any:
    """Read the format from before PyTorch 1.6, which many published weights have."""
    check_file(path)
    # Recent releases refuse this format under weights_only, so we restrict the unpickler ourselves.
    restricted = ModuleType("restricted_pickle")
    vars(restricted).update(
        Unpickler=TensorUnpickler,
        load=lambda file, **options: TensorUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)

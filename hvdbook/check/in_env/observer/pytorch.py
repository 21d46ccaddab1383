"""Observes PyTorch, and so Lightning: each optimizer's steps, and what each model is called on."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from hvdbook.check.in_env.observer import digests, distributed, preprocessing
from hvdbook.check.in_env.observer.hooks import Nesting, leaves
from hvdbook.check.in_env.observer.loaders import Loaders
from hvdbook.check.in_env.observer.names import Named, Names, algorithm_of, members_of, settings_of
from hvdbook.check.in_env.observer.recorder import INPUTS, STEPS, Recorder, Samples, Step, stack
from hvdbook.check.in_env.observer.shards import is_horovods
from hvdbook.check.in_env.observer.variables import copies_of
from hvdbook.wrapping import around

# In these, stock Horovod takes optimizer steps for its own purposes.
NO_TRAINING = {"broadcast_optimizer_state", "_allreduce_grad_async"}


def as_array(tensor: torch.Tensor | None) -> np.ndarray:
    if tensor is None or tensor.is_meta:
        return np.zeros(0)
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    return tensor.cpu().resolve_conj().numpy()


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def as_data(value: Any) -> np.ndarray | None:
    """Only what is cheap to look at."""
    if type(value) is not torch.Tensor or value.requires_grad:
        return None
    return as_array(value) if is_plain(value) and value.is_cpu else None


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """The same for its views, and for what detach() gives."""
    return StorageWeakRef(tensor.untyped_storage())


def is_made(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    found = {id(each): each for group in optimizer.param_groups for each in group["params"]}
    return list(filter(is_made, found.values()))


def rates_of(optimizer: Any) -> list[float]:
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [float(rate) for rate in rates if rate is not None]


def models_around(parameters: list[torch.Tensor]) -> list[torch.nn.Module]:
    """The outermost modules that hold these, in the parameters' order.

    They may never be called: a script may call their forward(), or their parts.
    """
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    holders: dict[int, torch.nn.Module] = {}
    for module in modules:
        if id(module) not in inner:
            holders.update(dict.fromkeys(map(id, module.parameters()), module))
    found = [holders[id(each)] for each in parameters if id(each) in holders]
    return list({id(module): module for module in found}.values())


def named(model: torch.nn.Module, prefix: str) -> Iterator[Named]:
    for name, parameter in model.named_parameters(prefix):
        if is_made(parameter):
            yield parameter, name
    for name, buffer in model.named_buffers(prefix):
        if is_made(buffer) and buffer.is_floating_point():
            yield buffer, name


def weights_in(value: Any) -> list[torch.Tensor]:
    """Of a model, or of a list or a dictionary of tensors."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module) and "_modules" in vars(value):
        return list(filter(is_made, value.parameters()))
    if not issubclass(kind, (dict, list)):
        return []
    parts = list(value.values() if issubclass(kind, dict) else value)
    return parts if all(type(each) is torch.Tensor and is_plain(each) for each in parts) else []


class Observer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.names = Names()
        self.nesting = Nesting()
        self.preprocessing = preprocessing.Preprocessing(recorder, as_data)
        self.loaders = Loaders(recorder, as_data)
        self.shards = recorder.shards
        self.outside_the_models: set[str] = set()  # optimizers that train no model's parameters
        self.models: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
        self.outputs: set[StorageWeakRef] = set()  # of the trained models
        self.outputs_kept = 0  # when freed outputs were last removed
        self.depths: Counter[int] = Counter()  # a subclass's step() calls its parent's
        self.steps: dict[int, tuple[Step, list[torch.Tensor]]] = {}
        self.spares: dict[str, list[Named]] = {}

    # ---- Models and their inputs ----

    def call(self, original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.nesting as is_outermost:
            result = original(module, *args, **kwargs)
        if is_outermost and self.recorder.is_the_rank and not torch.jit.is_tracing():
            with self.recorder.carefully(INPUTS):
                self.note_call(module, [args, kwargs], result)
        return result

    def note_call(self, module: torch.nn.Module, arguments: list, result: Any) -> None:
        self.add_model(module)  # it may be a teacher, or a backbone that is frozen
        if not any(parameter.requires_grad for parameter in module.parameters()):
            return
        self.preprocessing.look()
        inputs = [each for each in leaves(arguments, torch.Tensor) if self.is_data(each)]
        outputs = list(filter(is_plain, leaves(result, torch.Tensor)))
        if len(self.outputs) > 2 * self.outputs_kept:
            self.outputs = {storage for storage in self.outputs if not storage.expired()}
            self.outputs_kept = len(self.outputs)
        self.outputs.update(map(storage_of, outputs))
        self.outputs.difference_update(map(storage_of, inputs))  # a model may hand them back
        outputs = [output for output in outputs if output.grad_fn is not None]
        validation = self.recorder.validation
        is_validating = not (outputs and module.training) and validation.wants_more
        delivery = self.loaders.take() if outputs else self.loaders.latest
        if delivery and self.loaders.is_for_training(delivery):
            is_validating = False  # such as a pass that updates BatchNorm's statistics
        if not (outputs or is_validating):
            return
        samples = digests.of_samples([as_array(each) for each in inputs])
        callers = stack()
        if is_validating:
            validation.add(samples, callers, delivery.origin if delivery else "")
        elif module.training:
            validation.end()  # before backward() reduces the gradients

        # Only a backward pass tells training from validation: many scripts forget no_grad or eval.
        def note_training(gradient: torch.Tensor) -> None:
            with self.recorder.carefully(INPUTS):
                key = self.names.key_of(module, module.parameters())
                if not self.recorder.has_an_optimizer:
                    trained = [each for each in module.parameters() if each.requires_grad]
                    self.recorder.add_weights(self.step_of(f"{key} by hand", trained, callers))
                self.recorder.add_inputs(key, samples, callers)
                if delivery:
                    self.loaders.note_training(delivery, callers)
                if self.recorder.is_news("loss"):
                    digest = digests.of_bytes(digests.of_each([as_array(gradient)]))
                    self.recorder.add_samples("loss", Samples(digest), callers)

        for output in outputs:
            output.register_hook(note_training)

    def is_data(self, tensor: torch.Tensor) -> bool:
        """False for another model's output, whether or not it is detached."""
        return is_plain(tensor) and not (tensor.requires_grad or storage_of(tensor) in self.outputs)

    def add_model(self, model: torch.nn.Module) -> None:
        if next(model.parameters(), None) is None:
            return
        key = self.names.key_of(model, model.parameters())
        if key in self.models:
            return
        self.models[key] = model
        has_its_own_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        for name, layer in model.named_modules():
            if isinstance(layer, torch.nn.SyncBatchNorm) and not has_its_own_ranks:
                self.recorder.emit("native-batch-norm", layer=name)

    # ---- Steps ----

    def before_step(self, optimizer: Any, *_: Any) -> None:
        self.depths[id(optimizer)] += 1
        if self.depths[id(optimizer)] == 1 and self.recorder.is_the_rank:
            with self.recorder.carefully(STEPS):
                self.begin(optimizer)

    def after_step(self, optimizer: Any, *_: Any) -> None:
        self.depths[id(optimizer)] -= 1
        if self.depths[id(optimizer)] == 0 and id(optimizer) in self.steps:
            with self.recorder.carefully(STEPS):
                self.finish(optimizer, *self.steps.pop(id(optimizer)))

    def step_of(self, key: str, parameters: list[torch.Tensor], callers: list) -> Step:
        """With the digests of all tensors as they are now."""
        models = {}
        for model_key, model in self.models.items():
            prefix = type(model).__name__ if len(self.models) > 1 else ""
            models[model_key] = list(self.replicated(named(model, prefix)))
        known = {id(tensor): name for each in models.values() for tensor, name in each}
        trained = [
            (parameter, known.get(id(parameter), f"parameter {place}"))
            for place, parameter in enumerate(parameters)
        ]
        if self.recorder.is_news("spares", key) and self.recorder.number < 2:
            self.spares |= copies_of(trained, weights_in)
        entries, tensors = self.names.lay_out(key, trained, models, self.spares)
        before = digests.of_each(map(as_array, tensors))
        return Step(key, entries, callers, before=before, live=tensors)

    def replicated(self, tensors: Iterator[Named]) -> Iterator[Named]:
        for tensor, name in tensors:
            if tensor not in self.shards:
                yield tensor, name
            elif self.recorder.is_news("shard", name):
                self.recorder.emit("shard", name=name)

    def trained_by(self, optimizer: Any) -> list[torch.Tensor]:
        """In the models' order, which does not depend on how a script groups its parameters."""
        in_models = [each for model in self.models.values() for each in model.parameters()]
        places = {id(each): place for place, each in reversed(list(enumerate(in_models)))}
        trained = [each for each in parameters_of(optimizer) if each not in self.shards]
        return sorted(trained, key=lambda each: places.get(id(each), len(in_models)))

    def add_step_on_slices(self, key: str, rates: list[float], callers: list) -> None:
        """After a reducescatter, each rank trains a slice. The models show what comes of that."""
        weights = {id(each): each for model in self.models.values() for each in model.parameters()}
        step = self.step_of(key, [each for each in weights.values() if each.requires_grad], callers)
        step.rates = rates
        self.recorder.add_weights(step)

    def begin(self, optimizer: Any) -> None:
        callers = stack()
        if any("horovod" in file and function in NO_TRAINING for file, _, function in callers):
            return
        parameters = parameters_of(optimizer)
        key = self.names.key_of(optimizer, parameters)
        if self.recorder.is_news("optimizer", key):
            models = models_around(parameters)
            for model in models:
                self.add_model(model)
            if not models and not is_horovods(optimizer):
                self.outside_the_models.add(key)
        if self.shards.has_scattered and key in self.outside_the_models:
            return self.add_step_on_slices(key, rates_of(optimizer), callers)
        self.shards.look_among(parameters, optimizer)
        parameters = self.trained_by(optimizer)
        step = self.step_of(key, parameters, callers)
        step.members = members_of(optimizer)
        step.rates = rates_of(optimizer)
        step.algorithm = algorithm_of(optimizer)
        step.settings = settings_of(optimizer)
        if self.recorder.wants_state(key):
            state = leaves([optimizer.state.get(each) for each in parameters], torch.Tensor)
            step.state = digests.of_all(map(as_array, state))
        self.steps[id(optimizer)] = step, parameters

    def finish(self, optimizer: Any, step: Step, parameters: list[torch.Tensor]) -> None:
        if len(parameters) != len(self.trained_by(optimizer)):
            return  # a closure has only now made a lazy layer's weights
        step.after = digests.of_each(map(as_array, parameters))
        step.read_gradients = lambda: (as_array(parameter.grad) for parameter in parameters)
        step.gradients = digests.of_each(step.read_gradients())
        self.recorder.add_step(step)


def observe(_torch: Any, recorder: Recorder) -> None:
    observer = Observer(recorder)
    # PyTorch's own hook for all modules is given no keyword arguments before release 2.6.
    around(torch.nn.Module, "__call__", observer.call)
    around(torch.optim.Optimizer, "__init__", recorder.note_an_optimizer)
    register_optimizer_step_pre_hook(observer.before_step)
    register_optimizer_step_post_hook(observer.after_step)
    if torch.distributed.is_available():
        distributed.observe(recorder)

"""Observes Gluon and Module."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from hvdbook.check.in_env.observer import digests, preprocessing
from hvdbook.check.in_env.observer.hooks import Nesting, leaves
from hvdbook.check.in_env.observer.identities import Identities
from hvdbook.check.in_env.observer.names import Named, Names, algorithm_of, members_of, settings_of
from hvdbook.check.in_env.observer.recorder import (
    INPUTS,
    STEPS,
    Recorder,
    Samples,
    Step,
    Tensor,
    stack,
)
from hvdbook.check.in_env.observer.variables import copies_of
from hvdbook.wrapping import around


class Update(NamedTuple):
    """What a step is about to work on."""

    step: Step
    optimizer: Any
    arrays: list[NDArray]  # the trained ones first
    gradients: list[NDArray]
    states: dict


def as_arrays(arrays: Iterable[NDArray]) -> Iterator[np.ndarray]:
    return (array.asnumpy() for array in arrays)


def named(parameters: Iterable[Any]) -> list[Named]:
    """Leaves out parameters whose initialization is deferred until the first batch."""
    return [(each, each.name) for each in parameters if each._data is not None]


def as_data(value: Any) -> np.ndarray | None:
    return value.asnumpy() if type(value) is NDArray else None


def weights_in(value: Any) -> list:
    if not issubclass(type(value), mx.gluon.Block):
        return []
    return [parameter for parameter, _ in named(value.collect_params().values())]


class NotedSampler:
    """Stands in for a DataLoader's batch sampler, and notes the indices that it has given."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.ordered: deque = deque()

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "sampler"), name)

    def __iter__(self) -> Iterator:
        self.ordered.clear()
        for indices in self.sampler:
            self.ordered.append(indices)
            yield indices


class Observer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.names = Names()
        self.nesting = Nesting()
        self.preprocessing = preprocessing.Preprocessing(recorder, as_data)
        self.blocks: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
        self.outputs: deque[NDArray] = deque(maxlen=16)  # the blocks' latest
        self.spares: dict[str, list[Named]] = {}
        self.identities = Identities(as_data, NDArray)
        self.delivery: tuple[Any, Any] | None = None  # the data set and indices of the last batch

    def note_validation(self, inputs: Iterable[NDArray], origin: str) -> None:
        if self.recorder.validation.wants_more:
            samples = digests.of_samples(list(as_arrays(inputs)))
            self.recorder.validation.add(samples, stack(), origin)

    def note_samples(self, source: str, inputs: Iterable[NDArray]) -> None:
        self.preprocessing.look()
        self.recorder.add_inputs(source, digests.of_samples(list(as_arrays(inputs))), stack())

    def watch(self, describe: Callable[[], Update], take_the_step: Callable[[], Any]) -> Any:
        update = None
        with self.recorder.carefully(STEPS):
            update = describe()
            update.step.before = digests.of_each(as_arrays(update.arrays))
            if self.recorder.wants_state(update.step.optimizer):
                update.step.state = digests.of_all(as_arrays(leaves(update.states, NDArray)))
        result = take_the_step()
        if update:
            mx.nd.waitall()  # an error that surfaces here comes from the script
            with self.recorder.carefully(STEPS):
                self.finish(update)
        return result

    def finish(self, update: Update) -> None:
        step = update.step
        step.after = digests.of_each(as_arrays(update.arrays[: len(update.gradients)]))
        step.gradients = digests.of_each(as_arrays(update.gradients))  # averaged in place by now
        optimizer = getattr(update.optimizer, "_optimizer", update.optimizer)
        step.rates = [float(optimizer.learning_rate)]
        step.algorithm = algorithm_of(optimizer)
        step.settings = settings_of(optimizer)
        step.live = update.arrays
        scale = optimizer.rescale_grad
        step.read_gradients = lambda: (scale * each for each in as_arrays(update.gradients))
        self.outputs.clear()
        self.recorder.add_step(step)

    # ---- Gluon ----

    def iterate(self, original: Callable, loader: Any) -> Iterator:
        self.recorder.emit_once("loader")
        if not isinstance(loader._batch_sampler, NotedSampler):
            loader._batch_sampler = NotedSampler(loader._batch_sampler)
        ordered = loader._batch_sampler.ordered
        for batch in original(loader):
            self.delivery = (loader._dataset, ordered.popleft()) if ordered else None
            yield batch

    def call(self, original: Callable[..., Any], block: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.nesting as is_outermost:
            result = original(block, *args, **kwargs)
        if is_outermost and self.recorder.is_the_rank:
            with self.recorder.carefully(INPUTS):
                self.note_call(block, [args, kwargs], result)
        return result

    def note_call(self, block: Any, arguments: list, result: Any) -> None:
        parameters = block.collect_params().values()
        if not parameters:  # a loss
            return
        key = self.names.key_of(block, parameters)
        self.blocks[key] = block
        trained = named(each for each in parameters if each.grad_req != "null")
        if not trained:
            return
        inputs = [each for each in leaves(arguments, NDArray) if not self.is_an_output(each)]
        if not mx.autograd.is_recording():
            return self.note_validation(inputs, "loader" if self.delivery else "")
        if not self.recorder.has_an_optimizer:
            entries, held = self.names.lay_out(f"{key} by hand", trained, {key: named(parameters)})
            before = digests.of_each(as_arrays(each.list_data()[0] for each in held))
            self.recorder.add_weights(Step(f"{key} by hand", entries, stack(), before=before))
        self.note_samples(key, inputs)
        delivery, self.delivery = self.delivery, None
        if delivery and (identities := self.identities.of_batch(*delivery)):
            self.recorder.add_samples("loader/", Samples(identities), stack())
        self.outputs.extend(leaves(result, NDArray))

    def is_an_output(self, array: NDArray) -> bool:
        return any(array is output for output in self.outputs)

    def detach(self, original: Callable[[NDArray], NDArray], array: NDArray) -> NDArray:
        detached = original(array)
        if self.is_an_output(array):
            self.outputs.append(detached)
        return detached

    def describe_trainer(self, trainer: Any) -> Update:
        trained = named(each for each in trainer._params if each.grad_req != "null")
        key = self.names.key_of(trainer, trained)
        models = {f"{key}-all": named(trainer._params)}
        for block_key, block in self.blocks.items():
            models[block_key] = named(block.collect_params().values())
        if self.recorder.is_news("spares", key):
            self.spares |= copies_of(trained, weights_in)
        entries, parameters = self.names.lay_out(key, trained, models, self.spares)
        return Update(
            Step(key, entries, stack(), members_of(trainer)),
            trainer._optimizer,
            arrays=[parameter.list_data()[0] for parameter in parameters],
            gradients=[parameter.list_grad()[0] for parameter, _ in trained],
            states=trainer._updaters[0].states,
        )

    def update_trainer(self, original: Callable, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return self.watch(
            lambda: self.describe_trainer(trainer), lambda: original(trainer, *args, **kwargs)
        )

    # ---- Module ----

    def backward(self, original: Callable, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Only this tells training from validation. The module has its batch by now."""
        with self.recorder.carefully(INPUTS):
            inputs = [array for devices in module._exec_group.data_arrays for _, array in devices]
            self.note_samples(",".join(module.data_names), inputs)
        return original(module, *args, **kwargs)

    def forward(self, original: Callable, module: Any, batch: Any, is_train: Any = None) -> Any:
        if is_train is False:
            with self.recorder.carefully(INPUTS):
                self.note_validation(batch.data, "loader")
        return original(module, batch, is_train)

    def describe_module(self, module: Any) -> Update:
        executor = module._exec_group.execs[0]
        arrays = executor.arg_dict | executor.aux_dict
        gradients = executor.grad_dict
        trained = [name for name in module._param_names if gradients.get(name) is not None]
        others = [name for name in module._param_names + module._aux_names if name not in trained]
        key = self.names.key_of(module._optimizer, trained)  # a module's buckets share it
        entries = [Tensor(f"{key}/{name}", name, name in trained) for name in trained + others]
        return Update(
            Step(key, entries, stack(), members_of(module._optimizer)),
            module._optimizer,
            arrays=[arrays[name] for name in trained + others],
            gradients=[gradients[name] for name in trained],
            states=module._updater.states if module._updater else {},
        )

    def update_module(self, original: Callable, module: Any) -> Any:
        return self.watch(lambda: self.describe_module(module), lambda: original(module))


def observe(_mxnet: Any, recorder: Recorder) -> None:
    observer = Observer(recorder)
    around(mx.gluon.Block, "__call__", observer.call)
    around(NDArray, "detach", observer.detach)
    around(mx.gluon.Trainer, "__init__", recorder.note_an_optimizer)
    around(mx.gluon.Trainer, "_update", observer.update_trainer)  # step() and update() end in it
    around(mx.gluon.data.DataLoader, "__iter__", observer.iterate)
    around(mx.mod.Module, "forward", observer.forward)
    around(mx.mod.Module, "backward", observer.backward)
    around(mx.mod.Module, "update", observer.update_module)

"""Observes Keras 2 and 3, under fit() and in a loop of the user's.

Inside a tf.function this code runs only once, to trace. So it puts py_functions into the graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from hvdbook.check.in_env.observer import digests, keras_preprocessing, preprocessing
from hvdbook.check.in_env.observer.hooks import Nesting, leaves
from hvdbook.check.in_env.observer.names import Named, Names, algorithm_of, members_of, settings_of
from hvdbook.check.in_env.observer.recorder import INPUTS, STEPS, Recorder, Step, stack
from hvdbook.check.in_env.observer.variables import copies_of
from hvdbook.wrapping import around


def as_tf(variable: Any) -> Any:
    """Keras 3 keeps TensorFlow's variable inside its own, and mixed precision wraps it again."""
    if not isinstance(variable, tf.Variable):
        variable = getattr(variable, "_value", variable)
    return getattr(variable, "_variable", variable)


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name).removesuffix(":0")


def as_array(tensor: tf.Tensor) -> np.ndarray:
    return np.asarray(tensor.numpy())


def as_data(value: Any) -> np.ndarray | None:
    is_data = type(value).__name__ == "EagerTensor" and value.dtype.is_floating
    return as_array(value) if is_data else None


def is_in_xla() -> bool:
    """XLA cannot compile a py_function."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and GraphOrParentsInXlaContext(graph)


def is_under_a_tape() -> bool:
    return not pywrap_tfe.TFE_Py_TapeSetIsEmpty()


def local_variables_of(optimizer: Any) -> list[tf.Variable]:
    """Those given to register_local_var(), where our Horovod or a stock one keeps them."""
    ours = getattr(optimizer, "_horovod", None)
    references = ours.reduction.local if ours else getattr(optimizer, "_local_vars", ())
    return [reference.deref() for reference in references]


def rate_of(optimizer: Any) -> Any:
    if hasattr(optimizer, "_decayed_lr"):  # a legacy one
        return optimizer._decayed_lr(tf.float32)
    return tf.cast(tf.convert_to_tensor(optimizer.learning_rate), tf.float32)


def state_of(optimizer: Any) -> list[tf.Variable]:
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    return [as_tf(each) for each in variables if "learning_rate" not in each.name]


def named(model: Any) -> Iterator[Named]:
    """Keras 2 counts a metric's sums among the weights."""
    metrics = getattr(model, "metrics", ())
    of_metrics = {id(each) for metric in metrics for each in metric.variables}
    for weight in model.weights:
        variable = as_tf(weight)
        is_a_weight = isinstance(variable, tf.Variable) and id(weight) not in of_metrics
        if is_a_weight and variable.dtype.is_floating:
            yield variable, name_of(weight)


def is_a_model(value: Any) -> bool:
    return hasattr(type(value), "train_step") and hasattr(type(value), "weights")


def weights_in(value: Any) -> list[tf.Variable]:
    return [variable for variable, _ in named(value)] if is_a_model(value) and value.built else []


def is_sharded(dataset: Any) -> bool:
    if not isinstance(dataset, tf.data.Dataset):
        return False
    return type(dataset).__name__ == "_ShardDataset" or any(map(is_sharded, dataset._inputs()))


class Observer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.names = Names()
        self.nesting = Nesting()
        self.preprocessing = preprocessing.Preprocessing(recorder, as_data)
        self.models: weakref.WeakValueDictionary = weakref.WeakValueDictionary()
        self.spares: dict[str, list[Named]] = {}
        self.origin = ""  # of the samples, while evaluate() runs

    def when_it_runs(self, what: str, action: Callable[[list], None], tensors: list) -> list:
        """Calls the action with the tensors' values. Returns the operations to wait for."""

        def run(*values: tf.Tensor) -> None:
            with self.recorder.carefully(what):
                action(list(values))

        if tf.executing_eagerly():
            run(*tensors)
            return []
        inputs = [tf.stop_gradient(tensor) for tensor in tensors]
        as_written = tf.autograph.experimental.do_not_convert(run)
        return [tf.py_function(as_written, inputs, [])]

    # ---- Models and their inputs ----

    def call(self, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.nesting as is_outermost:
            result = original(layer, *args, **kwargs)
        if is_outermost and self.recorder.is_the_rank:
            with self.recorder.carefully(INPUTS):
                self.note_call(layer, [args, kwargs], result, kwargs.get("training") is True)
        return result

    def note_call(self, layer: Any, arguments: list, result: Any, says_training: bool) -> None:
        outputs = list(leaves(result, tf.Tensor))
        is_training = says_training or is_under_a_tape()
        if not outputs or (is_a_model(layer) and not layer.built) or not layer.weights:
            return
        if is_training or is_a_model(layer):  # it may be a teacher
            self.add_model(layer)
        inputs = list(leaves(arguments, (tf.Tensor, np.ndarray)))
        inputs = [each for each in inputs if not hasattr(each, "_is_a_models_output")]
        if not layer.trainable_weights or is_in_xla():
            return
        if not is_training:
            return self.note_validation(inputs)
        self.preprocessing.look()
        for output in outputs:
            output._is_a_models_output = True
        key = self.names.key_of(layer, layer.weights)
        callers = stack()
        if not self.recorder.has_an_optimizer:
            self.note_weights(f"{key} by hand", layer, callers)

        def note_samples(values: list) -> None:
            samples = digests.of_samples([np.asarray(value) for value in values])
            self.recorder.add_inputs(key, samples, callers)

        self.when_it_runs(INPUTS, note_samples, inputs)

    def note_validation(self, inputs: list) -> None:
        """Not in any other graph, which may be one that the script exports."""
        validation, callers = self.recorder.validation, stack()

        def note_samples(values: list) -> None:
            if validation.wants_more:
                samples = digests.of_samples([np.asarray(value) for value in values])
                validation.add(samples, callers, self.origin)

        if self.origin or tf.executing_eagerly():
            self.when_it_runs(INPUTS, note_samples, inputs)

    def evaluate(self, original: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
        self.origin = "shard" if is_sharded(args[0] if args else kwargs.get("x")) else "loader"
        try:
            return original(model, *args, **kwargs)
        finally:
            self.origin = ""

    def note_weights(self, key: str, layer: Any, callers: list) -> None:
        trained = [(as_tf(weight), name_of(weight)) for weight in layer.trainable_weights]
        entries, variables = self.names.lay_out(key, trained, {f"{key}, all": list(named(layer))})

        def add_weights(values: list) -> None:
            before = digests.of_each(map(as_array, values))
            self.recorder.add_weights(Step(key, entries, callers, before=before))

        self.when_it_runs(STEPS, add_weights, variables)

    def add_model(self, model: Any) -> None:
        key = self.names.key_of(model, model.weights)
        if key in self.models:
            return
        self.models[key] = model
        for layer in model._flatten_layers():
            is_of_keras = type(layer).__module__.startswith(("keras.", "tf_keras."))
            if is_of_keras and getattr(layer, "synchronized", False):
                self.recorder.emit("native-batch-norm", layer=layer.name)

    # ---- Steps ----

    def step(self, optimizer: Any, pairs: list[tuple], update: Callable[[], Any]) -> Any:
        """`update` is the optimizer's innermost part, which has the gradients as they are used."""
        if is_in_xla():
            self.recorder.emit("blind", what=STEPS, why="XLA compiles them, with jit_compile=True")
            return update()
        finish: Callable[[], list] | None = None
        begun: list = []
        with self.recorder.carefully(STEPS):
            begun, finish = self.begin(optimizer, pairs)
        with tf.control_dependencies(begun):
            result = update()
        if finish is None:
            return result
        with self.recorder.carefully(STEPS):
            if tf.compat.v1.executing_eagerly_outside_functions():
                finish()
            else:  # a session of TensorFlow 1 runs only what the result depends on
                with tf.control_dependencies([result]):
                    result = tf.group(finish())
        return result

    def begin(self, optimizer: Any, pairs: list[tuple]) -> tuple[list, Callable[[], list]]:
        """Returns what the update must wait for, and what to call after it."""
        key = self.names.key_of(optimizer, pairs)
        kept_local = [*self.recorder.local_variables.values(), *local_variables_of(optimizer)]
        local = {id(as_tf(variable)) for variable in kept_local}
        gradients = {id(as_tf(variable)): gradient for gradient, variable in pairs}
        trained = [(as_tf(variable), name_of(variable)) for _, variable in pairs]
        trained = [each for each in trained if id(each[0]) not in local]
        models = {}
        for model_key, model in self.models.items():
            models[model_key] = [each for each in named(model) if id(each[0]) not in local]
        if self.recorder.is_news("spares", key):
            self.spares |= copies_of(trained, weights_in)
        entries, variables = self.names.lay_out(key, trained, models, self.spares)
        count = sum(entry.is_trained for entry in entries)
        step = Step(key, entries, stack(), members_of(optimizer), live=variables)
        step.algorithm = algorithm_of(optimizer)
        step.settings = settings_of(optimizer)

        def note_before(values: list) -> None:
            rate, *tensors = values
            step.rates = [float(rate)]
            step.before = digests.of_each(map(as_array, tensors[: len(variables)]))
            state = tensors[len(variables) :] if self.recorder.wants_state(key) else []
            step.state = digests.of_all(map(as_array, state))

        def note_after(values: list) -> None:
            step.after = digests.of_each(map(as_array, values[:count]))
            step.gradients = digests.of_each(map(as_array, values[count:]))
            self.recorder.add_step(
                replace(step, read_gradients=lambda: map(as_array, values[count:]))
            )

        def finish() -> list:
            used = [tf.convert_to_tensor(gradients[id(each)]) for each in variables[:count]]
            return self.when_it_runs(STEPS, note_after, [*variables[:count], *used])

        watched = [rate_of(optimizer), *variables, *state_of(optimizer)]
        return self.when_it_runs(STEPS, note_before, watched), finish

    def apply_3(self, original: Callable, optimizer: Any, gradients: Any, variables: Any) -> Any:
        if hasattr(optimizer, "_horovod"):
            self.recorder.emit_once("keras-3-optimizer")
        pairs = list(zip(gradients, variables))
        return self.step(optimizer, pairs, lambda: original(optimizer, gradients, variables))

    def apply_2(self, original: Callable, optimizer: Any, pairs: Any) -> Any:
        pairs = list(pairs)
        return self.step(optimizer, pairs, lambda: original(optimizer, pairs))

    def apply_legacy(
        self, original: Callable, optimizer: Any, strategy: Any, pairs: Any, **options: Any
    ) -> Any:
        pairs = list(pairs)
        return self.step(optimizer, pairs, lambda: original(optimizer, strategy, pairs, **options))


def without_xla(original: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras 3 turns XLA on by itself where it finds a GPU."""
    model.jit_compile = False
    return original(model, *args, **kwargs)


def observe(keras: Any, recorder: Recorder) -> None:
    observer = Observer(recorder)
    around(keras.layers.Layer, "__call__", observer.call)
    around(keras.Model, "make_train_function", without_xla)
    around(keras.Model, "evaluate", observer.evaluate)
    keras_preprocessing.observe(keras, recorder)
    optimizers = keras.optimizers
    around(optimizers.Optimizer, "__init__", recorder.note_an_optimizer)
    if hasattr(optimizers.Optimizer, "_backend_apply_gradients"):
        around(optimizers.Optimizer, "_backend_apply_gradients", observer.apply_3)
    else:
        around(optimizers.Optimizer, "_internal_apply_gradients", observer.apply_2)
        around(optimizers.legacy.Optimizer, "__init__", recorder.note_an_optimizer)
        around(optimizers.legacy.Optimizer, "_distributed_apply", observer.apply_legacy)

"""Elastic training for TensorFlow and Keras: state that can be committed, restored and shared."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from horovod.common.elastic import ObjectState, run_fn
from horovod.common.exceptions import HorovodInternalError
from horovod.tensorflow import _keywords, _layers, _models, _optimizers, mpi_ops
from horovod.tensorflow._wire import as_tf
from horovod.tensorflow.functions import allgather_object, broadcast_object_fn, broadcast_variables

__all__ = ["TensorFlowKerasState", "TensorFlowState", "run"]


def _with_horovods_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow reports a collective that has failed as an error of its own."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except tf.errors.UnknownError as error:
            if "Horovod" in error.message:
                raise HorovodInternalError(error) from error
            raise

    return wrapper


def _start_again() -> None:
    mpi_ops.shutdown()
    mpi_ops.init()


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a training function, whose first argument is a state.

    The function is called again, with rank 0's state, whenever the workers change. If one has
    failed, the state first goes back to its last commit.
    """
    return run_fn(_with_horovods_errors(func), _start_again)


class _VariablesState(ObjectState):
    """Variables, models and optimizers change in place, those among the keyword values too."""

    def __init__(self, session: Any, **kwargs: Any) -> None:
        self._session = session
        self._keywords = list(kwargs)
        self._watched: weakref.WeakSet = weakref.WeakSet()
        for name, value in kwargs.items():
            setattr(self, name, value)
        if session:  # built once, so that the graph of a new worker is the same as the others'
            self._broadcast_op = broadcast_variables(self._variables(), root_rank=0)
        self._save_variables()
        send = broadcast_object_fn(session=session)
        super().__init__(bcast_object=send, get_rank=mpi_ops.rank, **kwargs)

    def _arguments(self) -> dict[str, Any]:
        raise NotImplementedError

    def _live_objects(self) -> dict[str, Any]:
        values = self._arguments() | {name: getattr(self, name) for name in self._keywords}
        by_identity: dict[int, tuple[str, Any]] = {}
        for name, value in values.items():
            for path, each in _keywords.live_objects(value, name):
                by_identity.setdefault(id(each), (path, each))
        return dict(by_identity.values())

    def _by_reference(self) -> dict[str, Any]:
        """A keyword value, such as a callback, may refer to any of these."""
        weights = {f"weight.{place}": each for place, each in enumerate(self._weights())}
        return self._live_objects() | self._optimizers() | weights

    def _models(self) -> list:
        return list(filter(_keywords.is_model, self._live_objects().values()))

    def _weights(self) -> list:
        loose = filter(_models.is_variable, self._live_objects().values())
        return [*(each for model in self._models() for each in _models.weights_of(model)), *loose]

    def _optimizers(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path, each in self._live_objects().items():
            if _keywords.is_model(each):
                inside = _models.optimizers_of(each)
                found |= {f"{path}.{place}": optimizer for place, optimizer in inside.items()}
            elif _optimizers.is_optimizer(each) and each not in found.values():
                found[path] = each
        return found

    def _averagings(self) -> list:
        """Their sums of the backward passes since the last update are each rank's own."""
        parts = [
            part for each in self._optimizers().values() for part in _optimizers.parts_of(each)
        ]
        return [] if self._session else list(filter(None, map(_optimizers.averaging_of, parts)))

    def _variables(self) -> list:
        variables = self._weights()
        for model in self._models():
            variables += filter(_models.is_variable, model.variables)  # with the seeds of dropout
        for optimizer in self._optimizers().values():
            variables += _optimizers.state_of(optimizer)
        for averaging in self._averagings():
            variables += averaging.accumulators()
        return list({id(each): each for each in map(as_tf, variables)}.values())

    def _save_variables(self) -> None:
        variables = self._variables()
        values = self._session.run(variables) if self._session else map(tf.identity, variables)
        self._saved_values = {each.ref(): value for each, value in zip(variables, values)}
        if self._session:
            return
        self._layers = _layers.with_state(self._models())
        self._saved_layers = [_layers.state_of(layer) for layer in self._layers]
        for optimizer in self._optimizers().values():
            if optimizer not in self._watched and not _optimizers.has_been_built(optimizer):
                self._watched.add(optimizer)
                _optimizers.after_building(optimizer, functools.partial(self._save_new, optimizer))

    def _save_new(self, optimizer: Any) -> None:
        """An optimizer makes its variables at its first step, which may come after the commit."""
        for variable in _optimizers.state_of(optimizer):
            if variable.ref() not in self._saved_values:
                self._saved_values[variable.ref()] = tf.identity(variable)

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        super().restore()
        if self._session:
            for reference, value in self._saved_values.items():
                reference.deref().load(value, self._session)
            return
        _layers.load_states(self._models(), self._layers, self._saved_layers)
        for averaging in self._averagings():
            averaging.forget_the_passes()
        counting = list(filter(_optimizers.counts_in_python, self._optimizers().values()))
        for reference, value in self._saved_values.items():
            reference.deref().assign(value)
        for optimizer in counting:
            _optimizers.correct_the_count(optimizer)

    @_with_horovods_errors
    def sync(self) -> None:
        if self._session:
            self._session.run(self._broadcast_op)
        else:
            self._broadcast_eagerly()
        self._save_variables()
        super().sync()

    def _broadcast_eagerly(self) -> None:
        _models.broadcast_layers(self._models(), root_rank=0)
        _models.broadcast_alike(self._weights(), 0, "weights")
        _models.broadcast_optimizers(self._optimizers(), self._weights(), root_rank=0)
        passes = [count for each in self._averagings() for count in each.passes() if count]
        if any(theirs != passes for theirs in allgather_object(passes)):  # a worker has arrived
            for averaging in self._averagings():
                averaging.forget_the_passes()


class TensorFlowState(_VariablesState):
    """The state of some variables, and of any further attributes, given by keyword.

    Arguments:
        variables: by default, the graph's global variables.
        session: where TensorFlow does not run eagerly.
    """

    def __init__(self, variables: list | None = None, session: Any = None, **kwargs: Any) -> None:
        self.variables = variables or tf.compat.v1.global_variables()
        self.session = session or tf.compat.v1.get_default_session()
        super().__init__(None if tf.executing_eagerly() else self.session, **kwargs)

    def _arguments(self) -> dict[str, Any]:
        return {"variables": list(self.variables)}


class TensorFlowKerasState(_VariablesState):
    """The state of a Keras model and its optimizer, and of any attributes given by keyword.

    Arguments:
        model: which must have been built.
        optimizer: by default, the one that the model was compiled with.
        backend: Keras 2's backend, where TensorFlow does not run eagerly.
    """

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any):
        if not getattr(model, "built", True):
            raise ValueError("The model has no weights yet. Call model.build(input_shape) first.")
        self.model = model
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        self.backend = backend
        session = None if tf.executing_eagerly() else tf.compat.v1.keras.backend.get_session()
        super().__init__(session, **kwargs)

    def _arguments(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}

"""Elastic training for TensorFlow and Keras: state that can be committed, restored and shared."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from horovod.common.elastic import ObjectState, run_fn
from horovod.common.exceptions import HorovodInternalError
from horovod.tensorflow import _models, mpi_ops
from horovod.tensorflow._wire import as_tf
from horovod.tensorflow.functions import broadcast_object_fn, broadcast_variables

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
    def __init__(self, session: Any, **kwargs: Any) -> None:
        self._session = session
        if session:  # built once, so that the graph of a new worker is the same as the others'
            self._broadcast_op = broadcast_variables(self._variables(), root_rank=0)
        self._save_variables()
        send = broadcast_object_fn(session=session)
        super().__init__(bcast_object=send, get_rank=mpi_ops.rank, **kwargs)

    def _variables(self) -> list:
        raise NotImplementedError

    def _broadcast_eagerly(self) -> None:
        broadcast_variables(self._variables(), root_rank=0)

    def _save_variables(self) -> None:
        variables = self._variables()
        values = self._session.run(variables) if self._session else map(tf.identity, variables)
        self._saved_values = {each.ref(): value for each, value in zip(variables, values)}

    def save(self) -> None:
        self._save_variables()
        super().save()

    def restore(self) -> None:
        for reference, value in self._saved_values.items():
            if self._session:
                reference.deref().load(value, self._session)
            else:
                reference.deref().assign(value)
        super().restore()

    @_with_horovods_errors
    def sync(self) -> None:
        if self._session:
            self._session.run(self._broadcast_op)
        else:
            self._broadcast_eagerly()
        self._save_variables()
        super().sync()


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

    def _variables(self) -> list:
        return [as_tf(variable) for variable in self.variables]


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

    def _variables(self) -> list:
        own = [as_tf(variable) for variable in self.model.variables]
        own = [each for each in own if isinstance(each, tf.Variable)]  # a vocabulary is none
        return own + _models.state_of(self.optimizer)

    def _broadcast_eagerly(self) -> None:
        _models.broadcast_model(self.model, self.optimizer, root_rank=0)
        averaging = _models.averaging_of(self.optimizer)
        if averaging:  # or a new worker would count its passes from another start
            averaging.forget_the_passes()

    def restore(self) -> None:
        if not self._session:
            # The optimizer makes its moments at its first step, which may be after the commit.
            for variable in _models.state_of(self.optimizer):
                if variable.ref() in self._saved_values:
                    continue
                if variable.shape.rank:
                    start = getattr(self.optimizer, "initial_accumulator_value", 0)
                    variable.assign(tf.zeros_like(variable) + start)
                elif variable.dtype.is_integer:  # a count of steps
                    variable.assign(0)
        super().restore()

"""Averaging for Keras 3, where every update goes through an optimizer's apply()."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from horovod._keras._wrapping import Options, Reduction, Variables
from horovod.tensorflow import _gradients, _models, _optimizers, _ranks, mpi_ops
from horovod.tensorflow._wire import as_tf, as_written

Update = Callable[[list], Any]


def new_variable(shape: Any, dtype: Any) -> tf.Variable:
    with tf.init_scope():
        return tf.Variable(tf.zeros(shape, dtype), trainable=False)


class Averaging:
    """Not a part of the optimizer that Keras tracks, so a saved model holds none of it."""

    def __init__(self, options: Options, plain_class: type) -> None:
        self.options = options
        self.reduction = Reduction(options, plain_class)
        self.applying = False
        self.sums: dict[Any, tf.Variable] = {}
        self.counters: dict[tuple, tf.Variable] = {}

    @as_written
    def apply(self, optimizer: Any, own_apply: Callable[..., Any], grads: Any, given: Any) -> Any:
        """`optimizer` is the outermost one: ours, or the LossScaleOptimizer around it."""
        variables = list(optimizer._trainable_variables if given is None else given)
        if self.applying or len(grads) != len(variables) or not variables:
            return own_apply(grads, given)  # which has its own errors
        reduced_already = _gradients.are_reduced(grads)

        def update(gradients: list) -> None:
            if not reduced_already:
                gradients = self.reduction(gradients, variables)
            if self.reduction.local and isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                gradients = self.overflowing_together(optimizer, gradients)
            if hasattr(optimizer, "optimizers"):  # those in a MultiOptimizer may be wrapped too
                _gradients.mark_as_reduced(gradients)
            self.applying = True
            try:
                own_apply(gradients, variables)
            finally:
                self.applying = False

        if self.options.backward_passes_per_step == 1:
            return update(list(grads))
        if not optimizer.built:
            optimizer.build(variables)
        return self.accumulate(grads, [as_tf(variable) for variable in variables], update)

    def accumulate(self, gradients: Sequence[Any], variables: list, update: Update) -> None:
        passes = self.options.backward_passes_per_step
        references = tuple(variable.ref() for variable in variables)
        if references not in self.counters:
            self.counters[references] = new_variable((), tf.int64)
        for gradient, variable in zip(gradients, variables):
            if gradient is not None:
                if variable.ref() not in self.sums:
                    self.sums[variable.ref()] = new_variable(variable.shape, variable.dtype)
                self.sums[variable.ref()].assign_add(tf.convert_to_tensor(gradient))

        def update_with_the_sums() -> None:
            sums = [self.sums.get(reference) for reference in references]
            divisor = passes if self.options.average_aggregated_gradients else 1
            update([None if each is None else each / divisor for each in sums])
            for each in sums:
                if each is not None:
                    each.assign(tf.zeros_like(each))

        is_the_last_pass = self.counters[references].assign_add(1) % passes == 0
        tf.cond(is_the_last_pass, update_with_the_sums, lambda: None)

    def accumulators(self) -> list[tf.Variable]:
        return [*self.sums.values(), *self.counters.values()]

    def passes(self) -> list[int]:
        """Since the last update, for each list of variables that the optimizer has been given."""
        per_step = self.options.backward_passes_per_step
        return [int(counter) % per_step for counter in self.counters.values()]

    def forget_the_passes(self) -> None:
        for variable in self.accumulators():
            variable.assign(tf.zeros_like(variable))

    def overflowing_together(self, optimizer: Any, gradients: list) -> list:
        """If a local variable's gradient has overflowed on one rank, all must skip the step."""
        members = self.options.process_set
        if not _ranks.has_company(members):
            return gradients
        mine = tf.where(optimizer.check_finite(gradients), 1.0, float("nan"))
        one_or_nan = mpi_ops._allreduce(mine, op=mpi_ops.Average, process_set=members)
        one_or_nan = tf.round(one_or_nan)
        return [None if g is None else _gradients.divided(g, one_or_nan) for g in gradients]


def distributed_class(plain_class: Any, options: Options) -> type:
    class Distributed(plain_class):
        _plain_class = plain_class

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._start_averaging()

        def _start_averaging(self) -> None:
            self._horovod = Averaging(options, plain_class)
            self.process_set = options.process_set

        def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
            own_apply = functools.partial(plain_class.apply, self)
            return self._horovod.apply(self, own_apply, grads, trainable_variables)

        def register_local_var(self, var: Any) -> None:
            """Leaves this variable's gradient out of the average."""
            self._horovod.reduction.keep_local(var)

        @property
        def variables(self) -> Variables:
            return Variables(super().variables)

    return Distributed


apply_with_loss_scaling = keras.optimizers.LossScaleOptimizer.apply


@functools.wraps(apply_with_loss_scaling)
def apply_after_averaging(scaler: Any, grads: Any, trainable_variables: Any = None) -> Any:
    """Under mixed_float16, compile() puts a LossScaleOptimizer around ours.

    That one skips a step whose gradients have overflowed, so it must see those of all ranks.
    """
    own_apply = functools.partial(apply_with_loss_scaling, scaler)
    averaging, *of_the_inner_ones = map(_optimizers.averaging_of, _optimizers.parts_of(scaler))
    if any(of_the_inner_ones):
        raise ValueError(
            "With loss scaling, put DistributedOptimizer around the MultiOptimizer alone, and not "
            "around the optimizers in it. All ranks must skip a step that has overflowed on one."
        )
    if averaging is None:
        return own_apply(grads, trainable_variables)
    return averaging.apply(scaler, own_apply, grads, trainable_variables)


keras.optimizers.LossScaleOptimizer.apply = apply_after_averaging
_models.prepare(keras)

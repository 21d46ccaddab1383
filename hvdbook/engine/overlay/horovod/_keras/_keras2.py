"""Averaging for Keras 2's optimizers, the legacy ones too.

Gradients are averaged where the optimizer computes them, as fit() has it do, so that they can be
clipped afterwards. Those that come from a plain tape are averaged as they are applied.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from horovod._keras._wrapping import Options, Reduction, Variables
from horovod.tensorflow import _gradients, _models, mpi_ops
from horovod.tensorflow.gradient_aggregation import LocalGradientAggregationHelper
from horovod.tensorflow.gradient_aggregation_eager import LocalGradientAggregationHelperEager

Pairs = list[tuple[Any, Any]]  # each gradient with its variable


def make_accumulator(options: Options, reduction: Reduction) -> Any:
    if options.backward_passes_per_step == 1:
        return None
    arguments = {
        "backward_passes_per_step": options.backward_passes_per_step,
        "allreduce_func": reduction,
        "sparse_as_dense": True,  # the sums are dense anyway
        "average_aggregated_gradients": options.average_aggregated_gradients,
        "process_set": options.process_set,
    }
    if tf.executing_eagerly():
        return LocalGradientAggregationHelperEager(**arguments)
    kind = LocalGradientAggregationHelper._OPTIMIZER_TYPE_KERAS
    return LocalGradientAggregationHelper(**arguments, rank=mpi_ops.rank(), optimizer_type=kind)


class Averaging:
    def __init__(self, options: Options, plain_class: type) -> None:
        self.reduction = Reduction(options, plain_class)
        self.accumulator = make_accumulator(options, self.reduction)
        # For each variable whose gradient the optimizer has computed, the graph of one that is
        # averaged and not yet applied.
        self.computed_in: dict[Any, Any] = {}
        self.applying = False

    def reduce(self, pairs: Pairs, how: Callable[[list, list], list] | None = None) -> Pairs:
        gradients = [gradient for gradient, _ in pairs]
        variables = [variable for _, variable in pairs]
        usual = self.accumulator.compute_gradients if self.accumulator else self.reduction
        return list(zip((how or usual)(gradients, variables), variables))

    def after_computing(self, pairs: Iterable[tuple]) -> Pairs:
        pairs = list(pairs)
        for _, variable in pairs:
            self.computed_in[variable.ref()] = tf.compat.v1.get_default_graph()
        pairs = self.reduce(pairs)
        _gradients.mark_as_reduced([gradient for gradient, _ in pairs])
        return pairs

    def before_applying(self, pairs: Iterable[tuple]) -> Pairs:
        pairs = list(pairs)
        if self.applying:
            return pairs
        references = [variable.ref() for _, variable in pairs]
        untouched = _gradients.are_reduced([gradient for gradient, _ in pairs])
        if all(reference in self.computed_in for reference in references):
            graphs = {self.computed_in[reference] for reference in references}
            self.computed_in.update(dict.fromkeys(references))
            # In one graph they may have been clipped or unscaled since, as fit() does it.
            in_one_graph = (
                graphs == {tf.compat.v1.get_default_graph()} and not tf.executing_eagerly()
            )
            return (
                pairs if untouched or in_one_graph else self.reduce(pairs, self.reduction.once_more)
            )
        if untouched and not self.accumulator:
            return pairs
        return self.reduce(pairs)

    def accumulators(self) -> list[tf.Variable]:
        if not self.accumulator:
            return []
        return [*self.accumulator.locally_aggregated_grads.values(), self.accumulator.counter]

    def passes(self) -> list[int]:
        """Since the last update."""
        return [int(self.accumulator.counter)] if self.accumulator else []

    def forget_the_passes(self) -> None:
        if self.accumulator:
            self.accumulator._clear_vars()


def distributed_class(plain_class: Any, options: Options) -> type:
    is_legacy = hasattr(plain_class, "_compute_gradients")

    class Distributed(plain_class):
        _plain_class = plain_class

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._start_averaging()

        def _start_averaging(self) -> None:
            self._horovod = Averaging(options, plain_class)
            self._agg_helper = self._horovod.accumulator
            self.process_set = options.process_set

        def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> Pairs:
            return self._compute_gradients(loss, var_list, tape=tape)

        def _compute_gradients(
            self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
        ) -> Pairs:
            if is_legacy:
                pairs = plain_class._compute_gradients(self, loss, var_list, grad_loss, tape=tape)
            else:
                pairs = plain_class.compute_gradients(self, loss, var_list, tape=tape)
            return self._horovod.after_computing(pairs)

        def get_gradients(self, loss: Any, params: list) -> list:
            pairs = zip(plain_class.get_gradients(self, loss, params), params)
            return [gradient for gradient, _ in self._horovod.after_computing(pairs)]

        def aggregate_gradients(self, grads_and_vars: Iterable[tuple]) -> Pairs:
            """A LossScaleOptimizer calls this before it looks for an overflow."""
            own = plain_class._aggregate_gradients if is_legacy else plain_class.aggregate_gradients
            return own(self, self._horovod.before_applying(grads_and_vars))

        _aggregate_gradients = aggregate_gradients

        def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)
            wants_aggregation = kwargs.get("experimental_aggregate_gradients", True)
            if wants_aggregation and not kwargs.get("skip_gradients_aggregation"):
                pairs = self._horovod.before_applying(pairs)
            apply = functools.partial(plain_class.apply_gradients, self, pairs, *args, **kwargs)
            self._horovod.applying = True
            try:
                if self._agg_helper:
                    return self._agg_helper.apply_gradients(apply, self, pairs, *args, **kwargs)
                return apply()
            finally:
                self._horovod.applying = False

        def register_local_var(self, var: Any) -> None:
            """Leaves this variable's gradient out of the average."""
            self._horovod.reduction.keep_local(var)

        @property
        def variables(self) -> Variables:
            return Variables(super().variables())

    return Distributed


_models.prepare(importlib.import_module("tf_keras"))

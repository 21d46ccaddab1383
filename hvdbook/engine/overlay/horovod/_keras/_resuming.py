"""Starts an epoch of fit() at a later batch.

Keras gives a callback no way to do that, so this finds the object that counts the steps of fit().
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator
from typing import Any


def start_epoch_at(model: Any, batch: int, steps: int) -> None:
    """Call it as the epoch begins. The data still starts from its beginning."""
    names = locals_of_fit()
    if "epoch_iterator" in names:
        in_keras_3(names["epoch_iterator"], batch)
    elif "data_handler" in names:
        in_keras_2(names["data_handler"], model, batch, steps)
    else:
        raise NotImplementedError(
            "UpdateBatchStateCallback can shorten an epoch only in Keras's own fit(), with eager "
            "execution on. Leave it out, and subtract the finished batches from steps_per_epoch."
        )


def locals_of_fit() -> dict:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_of_keras = frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras."))
        if is_of_keras and frame.f_code.co_name == "fit":
            return frame.f_locals
    return {}


def in_keras_3(epoch_iterator: Any, batch: int) -> None:
    def later_steps() -> Iterator[tuple]:
        del epoch_iterator._enumerate_iterator  # the next epoch is whole
        return (step for step in epoch_iterator._enumerate_iterator() if step[0] >= batch)

    epoch_iterator._enumerate_iterator = later_steps


def in_keras_2(data_handler: Any, model: Any, batch: int, steps: int) -> None:
    data_handler._initial_step = min(batch, steps - 1)
    if batch < steps:
        return

    # Keras 2 refuses an epoch without a step, so it gets one that does nothing.
    train_function = model.train_function

    def empty_step(iterator: Any) -> dict:
        model.train_function = train_function
        return {}

    model.train_function = empty_step

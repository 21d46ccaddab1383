"""Combines a script's LambdaLR, called `schedule`, with the `scheduler` that a user may add.

The schedule multiplies its `base_lrs` by a factor at each step. The scheduler sets those rates.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from hvd_utils import ranks

PLATEAU = ("best", "num_bad_epochs", "cooldown_counter")


def step_scheduler(scheduler: Any, schedule: LambdaLR, loss: float | None = None) -> None:
    """Step the scheduler, if there is one, on the rates as they are without the schedule."""
    if scheduler is None:
        return
    set_rates(schedule.optimizer, schedule.base_lrs)
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step(loss)
    else:
        scheduler.step()
    scheduler.steps_taken = getattr(scheduler, "steps_taken", 0) + 1  # not all have a last_epoch
    move(schedule, rates_of(schedule.optimizer), schedule.last_epoch)


def rates_of(optimizer: Optimizer, key: str = "lr") -> list[float]:
    return [float(group[key]) for group in optimizer.param_groups]


def set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate


def move(schedule: LambdaLR, base_lrs: list[float], step: int) -> None:
    """Put the schedule at this step, with these base rates."""
    set_rates(schedule.optimizer, schedule.get_last_lr())
    rates = [float(base * factor(step)) for base, factor in zip(base_lrs, schedule.lr_lambdas)]
    changes = {"base_lrs": base_lrs, "last_epoch": step, "_last_lr": rates}
    schedule.load_state_dict(schedule.state_dict() | changes)
    set_rates(schedule.optimizer, rates)


def refuse_lost_changes(schedule: LambdaLR) -> None:
    """A LambdaLR overwrites the learning rate, so anyone else's change would last only one step."""

    def checked(factor: Callable[[int], float]) -> Callable[[int], float]:
        def checked_factor(step: int) -> float:
            if rates_of(schedule.optimizer) != list(map(float, schedule.get_last_lr())):
                raise RuntimeError(
                    "The learning rate was changed, and the LambdaLR would undo that. Return a "
                    "scheduler from build_scheduler, or change the function of the LambdaLR."
                )
            return factor(step)

        return checked_factor

    schedule.lr_lambdas = list(map(checked, schedule.lr_lambdas))


def rates_state(schedule: LambdaLR, scheduler: Any) -> dict:
    """The base rates are saved as shares of the first ones, so that a new --lr applies later."""
    pairs = zip(schedule.state_dict()["base_lrs"], rates_of(schedule.optimizer, "initial_lr"))
    plateau = PLATEAU if isinstance(scheduler, ReduceLROnPlateau) else ()
    return {
        "shares": [float(now / first) if first else 1 for now, first in pairs],
        "scheduler": type(scheduler).__name__,
        "scheduler_steps": getattr(scheduler, "steps_taken", 0),
        "plateau": {name: getattr(scheduler, name) for name in plateau},
    }


def restore_rates(schedule: LambdaLR, scheduler: Any, state: dict | None, step: int) -> None:
    """A scheduler takes its steps again. Its state_dict would undo a new --lr or --epochs."""
    first = rates_of(schedule.optimizer, "initial_lr")
    is_replayed = scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau)
    move(schedule, scheduler.get_last_lr() if is_replayed else first, step)
    if not state:
        return
    if state["scheduler"] != type(scheduler).__name__:
        ranks.log("The scheduler differs from the checkpoint's, so its rates start afresh.")
    elif is_replayed:
        replay(partial(step_scheduler, scheduler, schedule), state["scheduler_steps"])
    else:
        move(schedule, [rate * share for rate, share in zip(first, state["shares"])], step)
        for name, value in state["plateau"].items():
            setattr(scheduler, name, value)


def replay(step: Callable[[], None], times: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # "the optimizer has not stepped"
        for _ in range(times):
            step()

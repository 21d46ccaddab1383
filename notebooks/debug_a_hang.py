# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Horovod (pytorch)
#     language: python
#     name: hvdbook-pytorch
# ---

# %% [markdown]
# # Debug a hang
#
# A job hangs when some ranks wait in a collective that the other ranks never call. Horovod calls
# this a *stall*, and it is a kind of deadlock. In this notebook you cause real hangs, find out
# where each rank is stuck, and fix them.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `debug_a_hang.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab pytorch -np 2 --no-cuda
# ```

# %%
import linecache
import sys
import threading
import traceback
from collections.abc import Callable

import horovod.torch as hvd
import torch

hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")

# %% [markdown]
# ## A first hang
#
# This function looks harmless. It prints the mean loss, and it does so on rank 0 only.


# %%
def log_the_loss() -> None:
    loss = torch.tensor(1.0 + hvd.rank())
    if hvd.rank() == 0:
        print("mean loss:", hvd.allreduce(loss, name="loss").item())


# %% [markdown]
# If you are in `hvdbook lab -np 2`, set `TRY_IT` to `True` and run the next cell. Rank 0 hangs.
# Within ten seconds, the lab names the rank that is missing and the collective that waits for it,
# and ends the cell. Your variables are kept, so you can go on with the next cell.

# %%
TRY_IT = False
if TRY_IT:
    log_the_loss()

# %% [markdown]
# A script would go on waiting. After 60 seconds, Horovod prints [a warning with the same
# facts](../docs/how-to/troubleshooting.md#it-hangs).
#
# ## Ask every rank where it is
#
# The warning tells you which rank is missing, but not what that rank is doing. For that you need
# the stack trace of every rank. The cause is where the traces differ.
#
# The function `watch` below runs your code in a thread. If the code has not finished after a few
# seconds, `watch` collects the line at which each rank stands. It then shuts Horovod down, which
# ends the waiting calls with an error, and starts Horovod again. Every rank prints the same report.


# %%
def where_is(thread: threading.Thread) -> str:
    """The innermost line of this notebook that the thread is running."""
    innermost = sys._current_frames().get(thread.ident or 0)
    if innermost is None:
        return "has finished"
    for frame, number in traceback.walk_stack(innermost):
        if frame.f_globals is globals():
            return "waits at: " + linecache.getline(frame.f_code.co_filename, number).strip()
    return "has finished"


def watch(function: Callable, seconds: float = 3) -> bool:
    """Returns whether the function finished on all ranks. If not, prints where each rank is."""
    errors = []

    def run() -> None:
        try:
            function()
        except Exception:
            errors.append(traceback.format_exc())

    thread = threading.Thread(target=run, daemon=True)
    hvd.barrier()
    thread.start()
    thread.join(seconds)
    place = where_is(thread)
    if errors:
        place = f"has failed:\n{errors[0]}"
    places = hvd.allgather_object(place, name="places")
    if set(places) == {"has finished"}:
        return True
    for rank, place in enumerate(places):
        print(f"rank {rank} {place}")
    hvd.shutdown()
    thread.join()
    hvd.init()
    return False


print("finished:", watch(log_the_loss))

# %% [markdown]
# Rank 0 waits in the allreduce, and the other rank has already left the function. The fix is to
# make the call on every rank, and to keep only the `print` under the `if`.


# %%
def log_the_loss_correctly() -> None:
    mean_loss = hvd.allreduce(torch.tensor(1.0 + hvd.rank()), name="loss")
    if hvd.rank() == 0:
        log.append(mean_loss.item())


log: list[float] = []
print("finished:", watch(log_the_loss_correctly))
print("logged on each rank:", hvd.allgather_object(log, name="log"))

# %% [markdown]
# You do not need `watch` for a script. [`hvdbook check`](../docs/how-to/check.md#stalls) names the
# collective and the line of each rank. For a job that is already hanging, `py-spy dump --pid PID`
# prints the stack of a rank.
#
# | What the ranks are doing | The usual cause |
# |---|---|
# | Rank 0 waits, and the others have gone on. | A collective is under `if hvd.rank() == 0`. |
# | Only some ranks are still in the loop. | The ranks take different numbers of steps. |
# | All ranks wait at the same line. | Their calls have different names. |

# %% [markdown]
# ## Exercises
#
# Each exercise has a cell for your answer, a cell that checks it, and a folded solution. Edit the
# answer, run it, and then run the check. The checks need at least two ranks, and they pass only if
# your answer is right on every rank.


# %%
def verdict(passed: bool, hint: str) -> None:
    passed_everywhere = all(hvd.allgather_object(bool(passed), name="verdict"))
    print("Correct." if passed_everywhere else f"Not yet. {hint}")


# %% [markdown]
# ### Exercise 1: uneven shards
#
# Each rank has a different number of batches. Run the check to see where the ranks wait. Then
# change the function so that it finishes, and takes as many steps as all ranks can take together.


# %% tags=["answer"]
def train_an_epoch(batches: list[torch.Tensor], done: list) -> None:
    for batch in batches:  # Your code here.
        gradient = hvd.allreduce(batch, name="gradient")
        done.append(gradient)


# %% tags=["check"]
done: list = []
batches = [torch.tensor(10.0 * step + 2 * hvd.rank()) for step in range(3 + hvd.rank())]
finished = watch(lambda: train_an_epoch(batches, done))
expected = [10.0 * step + hvd.size() - 1 for step in range(3)]
is_right = finished and done == expected
verdict(is_right, "Agree on the number of steps before the loop, and keep the allreduce.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def train_an_epoch(batches: list[torch.Tensor], done: list) -> None:
#     steps = hvd.allreduce(torch.tensor(len(batches)), op=hvd.Min, name="steps")
#     for batch in batches[:steps]:
#         gradient = hvd.allreduce(batch, name="gradient")
#         done.append(gradient)
# ```
#
# This drops the extra batches. To train on all of them, see [the recipe for uneven
# data](../docs/recipes/pytorch_uneven.md).
#
# </details>

# %% [markdown]
# ### Exercise 2: early stopping
#
# This loop stops when the validation loss is low enough. Each rank has the loss of its own shard.
# Change the loop so that all ranks stop after the same epoch: the first one whose mean loss is
# below 0.5.


# %% tags=["answer"]
def train_until_good(validation_losses: list[float], done: list) -> None:
    for loss in validation_losses:
        done.append(hvd.allreduce(torch.ones(1), name="gradient"))
        if loss < 0.5:  # Your code here.
            break


# %% tags=["check"]
# Rank 0 has an easy shard. The mean loss falls below 0.5 in the third epoch.
offset = torch.linspace(-0.25, 0.25, hvd.size())[hvd.rank()].item()
losses = [mean + offset for mean in (0.9, 0.6, 0.4, 0.2)]
done = []
finished = watch(lambda: train_until_good(losses, done))
verdict(finished and len(done) == 3, "Decide on the mean loss, which is the same on all ranks.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def train_until_good(validation_losses: list[float], done: list) -> None:
#     for loss in validation_losses:
#         done.append(hvd.allreduce(torch.ones(1), name="gradient"))
#         if hvd.allreduce(torch.tensor(loss), name="validation loss") < 0.5:
#             break
# ```
#
# The same holds for any decision that changes which collectives a rank calls, such as skipping a
# step whose loss is NaN.
#
# </details>

# %% [markdown]
# ### Exercise 3: all ranks wait at the same line
#
# Here every rank makes the same number of calls from the same line, and the job still hangs. The
# ranks have filled their dictionaries in different orders. Fix the function.


# %% tags=["answer"]
def average_metrics(metrics: dict[str, float], means: dict) -> None:
    for name in metrics:  # Your code here.
        means[name] = hvd.allreduce(torch.tensor(metrics[name]), name=name).item()


# %% tags=["check"]
metrics = {"loss": 2.0 * hvd.rank(), "accuracy": 50.0 + 2 * hvd.rank()}
if hvd.rank() > 0:
    metrics = dict(reversed(metrics.items()))
means: dict = {}
finished = watch(lambda: average_metrics(metrics, means))
is_right = finished and means == {"loss": hvd.size() - 1, "accuracy": 49 + hvd.size()}
verdict(is_right, "Average each metric, in the same order on all ranks.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def average_metrics(metrics: dict[str, float], means: dict) -> None:
#     for name in sorted(metrics):
#         means[name] = hvd.allreduce(torch.tensor(metrics[name]), name=name).item()
# ```
#
# Removing `name=` also ends the hang, but it is worse. Horovod then matches the calls by their
# order, and silently averages one rank's loss with another rank's accuracy.
#
# </details>

# %% [markdown]
# ## Next
#
# [Repair a script with `check`](repair_with_check.ipynb) finds hangs and silent mistakes in a
# whole script.

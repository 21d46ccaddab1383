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
# # Read a timeline, and find the slow rank
#
# The ranks meet in every step, so a job runs at the speed of its slowest rank. From outside, all
# ranks look equally slow. Horovod's *timeline* records when each rank arrived at each collective.
# In this notebook you record one, read it, and find the rank that keeps the others waiting.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `read_a_timeline.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab pytorch -np 2 --no-cuda
# ```

# %%
import copy
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

# This allows the code to start and stop a timeline.
os.environ["HOROVOD_TIMELINE"] = "DYNAMIC"
# With its cache, Horovod records the arrivals only for the first step.
os.environ["HOROVOD_CACHE_CAPACITY"] = "0"

import horovod.torch as hvd
import matplotlib.pyplot as plt
import torch

hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")

# %% [markdown]
# ## Record a timeline
#
# Our training step is as simple as it can be. A `sleep` stands in for loading a batch and
# computing its gradient, and an allreduce follows. For a whole script you would use
# [`--timeline-filename`](../docs/how-to/timeline.md). Here we turn the recording on and off from
# the code.
#
# Rank 0 writes the file. It then sends the events to the other ranks, so that every rank can run
# the cells below.

# %%
STEPS = 7


def record(seconds_of_work: Callable[[int], float]) -> list[dict]:
    """Runs a job whose work in each step takes that long on this rank. Returns its events."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timeline.json")
        hvd.start_timeline(str(path))
        hvd.barrier()
        for step in range(STEPS):
            time.sleep(seconds_of_work(step))
            hvd.allreduce(torch.ones(1_000_000), name="gradient")
        hvd.barrier()
        hvd.stop_timeline()
        events = json.loads(path.read_text()) if hvd.rank() == 0 else None
    return hvd.broadcast_object(events, root_rank=0, name="events")


is_last_rank = hvd.rank() == hvd.size() - 1
events = record(lambda step: 0.2 if is_last_rank else 0.05)

# %% [markdown]
# ## Read the events
#
# The file is a JSON list of events, in the format of Chrome's tracing tool. Each tensor has a row
# of its own, whose number is in the field `pid`. The field `ph` gives the kind of event, and `ts`
# gives its time in microseconds.
#
# | `ph` | `name` | What it means |
# |---|---|---|
# | `B` | `NEGOTIATE_ALLREDUCE` | The first rank has arrived, and begins to wait for the others. |
# | `X` | the number of a rank | That rank has arrived. |
# | `B` | `ALLREDUCE` | All ranks have arrived, and the exchange of the data begins. |
# | `E` | | The activity that began last has ended. |
#
# We collect the events of our tensor into one record for each step.


# %%
@dataclass
class Step:
    arrivals: dict[int, float] = field(default_factory=dict)  # in seconds, for each rank
    end: float = 0.0


def steps_in(events: list[dict]) -> list[Step]:
    title = {"name": "allreduce.gradient"}
    (row,) = [event["pid"] for event in events if event.get("args") == title]
    steps = []
    for event in events:
        if event["pid"] != row:
            continue
        if event.get("name") == "NEGOTIATE_ALLREDUCE":
            steps.append(Step())
        elif event["ph"] == "X":
            steps[-1].arrivals[int(event["name"])] = event["ts"] / 1e6
        elif event["ph"] == "E":
            steps[-1].end = event["ts"] / 1e6
    return steps


steps = steps_in(events)
print(f"{len(steps)} steps, each with the arrivals of ranks {sorted(steps[0].arrivals)}")

# %% [markdown]
# ## Draw it
#
# A rank works from the end of one allreduce until it arrives at the next. It then waits for the
# last rank. Only after that does any data move.


# %% mystnb={"image": {"alt": "A timeline of six steps on two ranks. Rank 1 works all the time. Rank 0 works for a quarter of each step and waits for the rest. The exchange of data is a thin line."}}
def draw(steps: list[Step]) -> None:
    plt.figure(figsize=(8, 1.2 + 0.4 * hvd.size()), layout="constrained")
    origin = steps[0].end
    for previous, step in itertools.pairwise(steps):
        all_there = max(step.arrivals.values())
        for rank, arrival in sorted(step.arrivals.items()):
            spans = [(previous.end, arrival), (arrival, all_there), (all_there, step.end)]
            for (start, end), colour in zip(spans, ["C0", "C1", "black"], strict=True):
                plt.barh(f"rank {rank}", end - start, left=start - origin, color=colour)
    plt.gca().invert_yaxis()
    plt.xlabel("seconds")
    plt.gcf().legend(["works", "waits", "exchanges data"], loc="outside upper center", ncols=3)
    plt.show()


draw(steps)

# %% [markdown]
# The slow rank is the one that never waits. A profiler on rank 0 would report that three quarters
# of the time go into the allreduce, and you might blame the network. The timeline shows that the
# exchange itself takes almost no time.
#
# In a real job, the usual causes of a slow rank are a slow disk, longer samples in one shard, a
# GPU that is shared or too hot, and extra work on rank 0, such as logging.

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
# Here is a job with a hidden slow rank. To make it harder, another rank pauses once for much
# longer, as if it saved a checkpoint.


# %%
def mystery(seed: int) -> tuple[list[Step], int]:
    """Returns the steps of the job, and its slow rank for the check to compare with."""
    slow_rank = random.Random(seed).randrange(hvd.size())
    pausing_rank = (slow_rank + 1) % hvd.size()

    def seconds_of_work(step: int) -> float:
        if hvd.rank() == pausing_rank and step == 0:
            return 1.2
        return 0.15 if hvd.rank() == slow_rank else 0.02

    return steps_in(record(seconds_of_work)), slow_rank


mysteries = [mystery(seed) for seed in (0, 1)]

# %% [markdown]
# ### Exercise 1: find the slow rank
#
# Return the rank that holds the job up in most of the steps. `step.arrivals` maps each rank to the
# time at which it arrived.


# %% tags=["answer"]
def slow_rank(steps: list[Step]) -> int:
    return 0  # Your code here.


# %% tags=["check"]
results = [slow_rank(copy.deepcopy(steps)) == truth for steps, truth in mysteries]
verdict(all(results), "Find the last rank of each step, and take the most common one.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# import statistics
#
#
# def slow_rank(steps: list[Step]) -> int:
#     last_ranks = [max(step.arrivals, key=step.arrivals.get) for step in steps]
#     return statistics.mode(last_ranks)
# ```
#
# If you add up the delays instead, the single long pause points you to the wrong rank.
#
# </details>

# %% [markdown]
# ### Exercise 2: what would a fix save?
#
# Suppose that the last rank of every step had arrived together with the second to last. Return the
# number of seconds that the job would have saved. The check uses made-up steps with three ranks,
# so that the answer is exact.


# %% tags=["answer"]
def seconds_to_save(steps: list[Step]) -> float:
    return 0.0  # Your code here.


# %% tags=["check"]
made_up = [Step({0: 1.0, 1: 4.0, 2: 1.5}, end=4.25), Step({0: 6.0, 1: 5.0, 2: 5.75}, end=6.25)]
verdict(seconds_to_save(made_up) == 2.75, "Sort the arrivals of each step.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def seconds_to_save(steps: list[Step]) -> float:
#     saved = 0.0
#     for step in steps:
#         times = sorted(step.arrivals.values())
#         saved += times[-1] - times[-2]
#     return saved
# ```
#
# Compare this number with the length of the run before you spend a day on the slow rank.
#
# </details>

# %% [markdown]
# ## Next
#
# [The timeline](../docs/how-to/timeline.md) lists the other patterns to look for, and [`hvdbook
# scale`](../docs/how-to/scaling.md) measures a whole script. In [Debug a
# hang](debug_a_hang.ipynb), the slow rank never arrives at all.

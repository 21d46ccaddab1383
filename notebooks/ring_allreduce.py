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
# # Write ring allreduce, and count the bytes
#
# An allreduce gives every rank the sum of all ranks' tensors. In this notebook you build one from
# a single operation: passing a tensor to the next rank. You start with the obvious algorithm and
# count its bytes. In the exercises you write the ring algorithm, whose traffic for each rank
# hardly grows with the number of ranks.
#
# The outputs on this page are from two ranks. To run the cells yourself on two ranks, open
# `ring_allreduce.ipynb` in JupyterLab:
#
# ```sh
# python3 -m hvdbook lab pytorch -np 2 --no-cuda
# ```

# %%
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import horovod.torch as hvd
import matplotlib.pyplot as plt
import torch

hvd.init()
print(f"This notebook is running on {hvd.size()} rank(s).")

# %% [markdown]
# ## A ring of ranks
#
# Imagine the ranks in a circle. `ring.pass_on(tensor)` sends a tensor to the next rank, and
# returns the tensor that the previous rank has sent. It also counts the bytes that this rank
# sends.
#
# Horovod has no call that sends to one rank. We use `alltoall`, in which every rank sends a piece
# to every rank, and leave all the pieces but one empty.


# %%
class Ring:
    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.next_rank = (rank + 1) % size
        self.bytes_sent = 0

    def pass_on(self, tensor: torch.Tensor) -> torch.Tensor:
        self.bytes_sent += tensor.nbytes
        return self.exchange(tensor)

    def exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        lengths = [0] * self.size
        lengths[self.next_rank] = len(tensor)
        received, _ = hvd.alltoall(tensor, splits=lengths)
        return received


ring = Ring(hvd.rank(), hvd.size())
from_previous = ring.pass_on(torch.tensor([hvd.rank()]))
for rank, sender in enumerate(hvd.allgather(from_previous).tolist()):
    print(f"rank {rank} has received from rank {sender}")

# %% [markdown]
# ## The obvious allreduce
#
# Each rank passes on its whole tensor. It then adds up whatever arrives, and passes that on too.
# After N - 1 steps, every rank has seen the tensors of all N ranks.


# %%
def obvious_allreduce(ring: Ring, tensor: torch.Tensor) -> torch.Tensor:
    total = tensor.clone()
    travelling = tensor
    for _ in range(ring.size - 1):
        travelling = ring.pass_on(travelling)
        total += travelling
    return total


def tensor_of(rank: int) -> torch.Tensor:
    """840 numbers, which any number of ranks up to 8 can cut into equal chunks."""
    return torch.arange(840.0) + 1000 * 2**rank


ring = Ring(hvd.rank(), hvd.size())
mine = tensor_of(hvd.rank())
total = obvious_allreduce(ring, mine)
print("equal to Horovod's allreduce:", torch.equal(total, hvd.allreduce(mine, op=hvd.Sum)))
print(f"the tensor has {mine.nbytes} bytes, and each rank has sent {ring.bytes_sent}")

# %% [markdown]
# ## More ranks than a laptop has
#
# On two ranks, the next rank is also the previous one, and many mistakes stay hidden. So we also
# simulate larger rings inside one process, with a thread for each rank and a queue as its inbox.
# The same function runs on both kinds of ring.


# %%
class SimulatedRing(Ring):
    def __init__(self, rank: int, inboxes: list[queue.Queue]) -> None:
        super().__init__(rank, len(inboxes))
        self.inboxes = inboxes

    def exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        self.inboxes[self.next_rank].put(tensor.clone())
        return self.inboxes[self.rank].get(timeout=10)


def simulate(size: int, function: Callable) -> list:
    """Calls the function with the ring of each rank, and returns the results in their order."""
    inboxes: list[queue.Queue] = [queue.Queue() for _ in range(size)]
    rings = [SimulatedRing(rank, inboxes) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(function, rings))


def tensors_sent(size: int, allreduce: Callable) -> float:
    """The bytes that the busiest rank sends, in units of the tensor's size."""

    def count(ring: Ring) -> int:
        allreduce(ring, tensor_of(ring.rank))
        return ring.bytes_sent

    return max(simulate(size, count)) / mine.nbytes


SIZES = range(2, 9)
obvious = [tensors_sent(size, obvious_allreduce) for size in SIZES]
for size, sent in zip(SIZES, obvious, strict=True):
    print(f"{size} ranks: each sends {sent:g} times the tensor")

# %% [markdown]
# Every added rank makes all ranks send one more copy of the tensor. With a model of 100 MB on 64
# ranks, each rank would send 6.3 GB in every step.
#
# ## The ring algorithm
#
# Cut the tensor into N chunks, and send only one chunk in each step. There are two phases.
#
# 1. **Reduce-scatter.** A chunk travels around the ring, and each rank adds its own part to it.
#    After N - 1 steps, rank r holds the finished sum of chunk r.
# 2. **Allgather.** The finished chunks travel around the ring unchanged. After N - 1 more steps,
#    every rank holds all of them.
#
# This table shows the first phase on three ranks. The sum of chunk 0 starts on rank 1, passes
# through rank 2, and is finished on rank 0.
#
# | Step | Rank 0 sends | Rank 1 sends | Rank 2 sends |
# |---|---|---|---|
# | 0 | its chunk 2 | its chunk 0 | its chunk 1 |
# | 1 | chunk 1, from two ranks | chunk 2, from two ranks | chunk 0, from two ranks |
#
# Each rank sends 2 (N - 1) chunks, and each chunk is 1 / N of the tensor. That is always less than
# two tensors. The dashed line is your goal.

# %% mystnb={"image": {"alt": "Traffic for each rank on 2 to 8 ranks. The obvious allreduce grows in a straight line from 1 to 7 tensors, while ring allreduce stays below 2."}}
goal = [2 * (size - 1) / size for size in SIZES]
plt.figure(figsize=(6, 3), layout="constrained")
plt.plot(SIZES, obvious, "o-", label="the obvious allreduce, counted")
plt.plot(SIZES, goal, "s--", label="ring allreduce, by the formula")
plt.gca().set(xlabel="ranks", ylabel="tensors sent by each rank", ylim=(0, None))
plt.legend()
plt.show()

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
# Each check tries your function on simulated rings of 2 to 5 ranks first, and then on the real
# ranks.


# %%
def holds_on_every_ring(test: Callable) -> bool:
    simulated = all(all(simulate(size, test)) for size in (2, 3, 4, 5))
    return simulated and test(Ring(hvd.rank(), hvd.size()))


def true_sum(size: int) -> torch.Tensor:
    return torch.stack([tensor_of(rank) for rank in range(size)]).sum(0)


# %% [markdown]
# ### Exercise 1: reduce-scatter
#
# Return the sum of chunk number `ring.rank` over all ranks. Call `ring.pass_on` N - 1 times, with
# one chunk each time. `chunks` is a tuple, so keep your partial sum in a variable of its own.


# %% tags=["answer"]
def reduce_scatter(ring: Ring, chunks: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return chunks[ring.rank]  # Your code here.


# %% tags=["check"]
def test_reduce_scatter(ring: Ring) -> bool:
    answer = reduce_scatter(ring, tensor_of(ring.rank).tensor_split(ring.size))
    expected = true_sum(ring.size).tensor_split(ring.size)[ring.rank]
    return torch.equal(answer, expected) and ring.bytes_sent < mine.nbytes


hint = "Send chunk (rank - 1) % size first. Add your own part of each chunk that arrives."
verdict(holds_on_every_ring(test_reduce_scatter), hint)

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def reduce_scatter(ring: Ring, chunks: tuple[torch.Tensor, ...]) -> torch.Tensor:
#     number = (ring.rank - 1) % ring.size
#     partial_sum = chunks[number]
#     for _ in range(ring.size - 1):
#         number = (number - 1) % ring.size  # the chunk that the previous rank is sending
#         partial_sum = ring.pass_on(partial_sum) + chunks[number]
#     return partial_sum
# ```
#
# The number of the chunk goes down by one in each step, so it ends at the number of this rank.
#
# </details>

# %% [markdown]
# ### Exercise 2: allgather
#
# Each rank holds one finished chunk. Return the list of all chunks, in the order of the ranks.
# Again, call `ring.pass_on` N - 1 times.


# %% tags=["answer"]
def allgather(ring: Ring, chunk: torch.Tensor) -> list[torch.Tensor]:
    chunks = [chunk] * ring.size
    # Your code here.
    return chunks


# %% tags=["check"]
def test_allgather(ring: Ring) -> bool:
    answer = allgather(ring, true_sum(ring.size).tensor_split(ring.size)[ring.rank])
    return torch.equal(torch.cat(answer), true_sum(ring.size)) and ring.bytes_sent < mine.nbytes


verdict(holds_on_every_ring(test_allgather), "Which rank did the chunk of each step start on?")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def allgather(ring: Ring, chunk: torch.Tensor) -> list[torch.Tensor]:
#     chunks = [chunk] * ring.size
#     for step in range(1, ring.size):
#         chunk = ring.pass_on(chunk)
#         chunks[(ring.rank - step) % ring.size] = chunk
#     return chunks
# ```
#
# The chunk that arrives in step s has travelled s places, so it comes from rank - s.
#
# </details>

# %% [markdown]
# ### Exercise 3: put them together, and count the bytes
#
# Build the whole allreduce from your two functions. `tensor.tensor_split(n)` cuts a tensor into n
# chunks, and `torch.cat` joins them. The check compares the sum, and it compares the bytes with
# the formula.


# %% tags=["answer"]
def ring_allreduce(ring: Ring, tensor: torch.Tensor) -> torch.Tensor:
    return obvious_allreduce(ring, tensor)  # Your code here. The sum is right, but it is costly.


# %% tags=["check"]
def test_ring_allreduce(ring: Ring) -> bool:
    return torch.equal(ring_allreduce(ring, tensor_of(ring.rank)), true_sum(ring.size))


counted = [tensors_sent(size, ring_allreduce) for size in SIZES]
if holds_on_every_ring(test_ring_allreduce):
    hint = f"The sum is right, but each of 8 ranks sent {counted[-1]:g} tensors, not {goal[-1]:g}."
    verdict(counted == goal, hint)
else:
    verdict(False, "The sum is wrong. Do the first two exercises pass?")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def ring_allreduce(ring: Ring, tensor: torch.Tensor) -> torch.Tensor:
#     my_sum = reduce_scatter(ring, tensor.tensor_split(ring.size))
#     return torch.cat(allgather(ring, my_sum))
# ```
#
# On 8 ranks, each rank now sends 1.75 tensors in place of 7. The price is twice as many steps, and
# each step pays the latency of the network. For that reason Horovod fuses many small tensors into
# one large tensor.
#
# </details>

# %% [markdown]
# ## Next
#
# [Allreduce](../docs/concepts/allreduce.md) compares the ring with other algorithms. [Read a
# timeline](read_a_timeline.ipynb) shows where the time of a real allreduce goes.

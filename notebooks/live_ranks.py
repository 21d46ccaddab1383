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
#     display_name: One process (pytorch)
#     language: python
#     name: hvdbook-pytorch-single
# ---

# %% [markdown]
# # Start ranks from an ordinary Jupyter kernel
#
# An ordinary Jupyter kernel is one process, so Horovod sees one rank. `hvdbook lab -np 2` solves
# that for the other notebooks. This notebook shows what you can do in any Jupyter: it starts ranks
# of its own, and drives them from its cells. It needs no MPI. Open it in JupyterLab, or run all of
# it:
#
# ```sh
# python3 -m hvdbook run live_ranks -np 2 --no-cuda
# ```
#
# Do not start this notebook under `horovodrun`, because every copy would start ranks of its own.

# %%
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Listener, wait
from pathlib import Path
from typing import Any

import cloudpickle
import horovod
import matplotlib.pyplot as plt
import psutil

RANKS = int(os.getenv("HVDBOOK_RANKS", "2"))  # as `hvdbook run -np` sets it

# %% [markdown]
# ## One function, one job
#
# `horovod.run` starts the ranks, calls a function on each of them, and returns the results in the
# order of the ranks. The function is pickled and sent to the ranks, so it imports what it needs
# itself.


# %%
def hello() -> tuple[int, int, float]:
    import horovod.torch as hvd
    import torch

    hvd.init()
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum)
    return hvd.rank(), hvd.size(), total.item()


answers = horovod.run(hello, num_proc=RANKS, use_gloo=True)
print(f"This notebook is running on {len(answers)} rank(s).")
for rank, size, total in answers:
    print(f"rank {rank} of {size}: the ranks' numbers add up to {total:g}")

# %% [markdown]
# For a whole training run, that is all you need. But each call starts new processes, which takes
# seconds, and they forget everything when the call returns.
#
# ## Ranks that stay
#
# To keep the ranks between cells, we launch a tiny program with `horovodrun`. The program connects
# back to this kernel, and then calls each function that it receives. The functions share the
# object `my`, in which a rank can keep whatever it needs later. The program ends when the kernel
# closes the connection or dies.

# %%
RANK = """
import pickle, sys, traceback, types
from multiprocessing.connection import Client
import horovod.torch as hvd

hvd.init()
kernel, my = Client(sys.argv[1]), types.SimpleNamespace()
kernel.send(hvd.rank())
while True:
    try:
        function, args = pickle.loads(kernel.recv_bytes())
    except EOFError:
        break
    try:
        kernel.send((function(hvd, my, *args), None))
    except Exception:
        kernel.send((None, traceback.format_exc()))
"""

# %% [markdown]
# The class below sends a function to all ranks, and waits for all their answers. If one rank
# fails, the others may be waiting for it in a collective, so the class ends the whole job. It does
# the same if you interrupt the cell.


# %%
class Ranks:
    def __init__(self, count: int) -> None:
        launch = [str(Path(sys.executable).with_name("horovodrun")), "--gloo", "-np", str(count)]
        self.links: dict = {}
        # A Unix socket in a private folder: out of reach of the network, and of other users.
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/socket") as door:
            self.job = subprocess.Popen([*launch, sys.executable, "-c", RANK, door.address])
            greeter = threading.Thread(target=self.greet, args=(door, count), daemon=True)
            greeter.start()
            while greeter.is_alive():
                greeter.join(0.1)
                if self.job.poll() is not None:
                    raise RuntimeError("The ranks did not start. Look for horovodrun's message.")

    def greet(self, door: Listener, count: int) -> None:
        for _ in range(count):
            link = door.accept()
            self.links[link] = link.recv()

    def call(self, function: Callable, *args: object) -> list:
        if not self.links:
            raise RuntimeError("These ranks have ended. Start new ones.")
        message = cloudpickle.dumps((function, args))
        results: dict = {}
        try:
            for link in self.links:
                link.send_bytes(message)
            while len(results) < len(self.links):
                ready: Any = wait(list(self.links))[0]
                results[self.links[ready]], error = ready.recv()
                if error:
                    raise RuntimeError(f"Rank {self.links[ready]} failed:\n{error}")
        except BaseException:
            self.job.terminate()
            self.close()
            raise
        return [results[rank] for rank in sorted(results)]

    def close(self) -> None:
        while self.links:
            self.links.popitem()[0].close()
        self.job.wait()


ranks = Ranks(RANKS)
ranks.call(lambda hvd, my: f"rank {hvd.rank()} of {hvd.size()}")

# %% [markdown]
# ## Watch the ranks diverge, and bring them back
#
# Each rank gets a model with one weight, and one sample: x is 1 on rank 0, 3 on rank 1, and so on.
# The loss is (w - x)² / 2. Alone, a rank moves towards its own x. Together, the ranks should move
# towards the mean of their samples.


# %%
def build(hvd: Any, my: Any) -> float:
    import torch

    my.w, my.x = torch.zeros((), requires_grad=True), 1.0 + 2 * hvd.rank()
    return my.x


def step(hvd: Any, my: Any, average: bool) -> float:
    my.w.grad = None
    ((my.w - my.x) ** 2 / 2).backward()
    my.w.data -= 0.25 * (hvd.allreduce(my.w.grad) if average else my.w.grad)
    return round(my.w.item(), 3)


print("x on each rank:", ranks.call(build))
path = [ranks.call(step, False) for _ in range(8)]
print("w after 8 steps alone:", path[-1])

# %% [markdown]
# The ranks are still running, and they still have their weights. If we turn the averaging on now,
# they take equal steps. The distance between them stops growing, but it does not shrink.

# %%
path += [ranks.call(step, True) for _ in range(8)]
print("w after 8 averaged steps:", path[-1])

# %% [markdown]
# A broadcast makes the weights equal. From then on, the averaging keeps them equal.

# %% mystnb={"image": {"alt": "The weight of two ranks over 32 steps. The ranks move apart while they train alone, keep their distance once gradients are averaged, and meet only after a broadcast."}}
ranks.call(lambda hvd, my: hvd.broadcast_(my.w.data, root_rank=0).item())
path += [ranks.call(step, True) for _ in range(16)]
print("w after a broadcast and 16 more:", path[-1])

plt.figure(figsize=(7, 3), layout="constrained")
for rank, weights in enumerate(zip(*path, strict=True)):
    plt.plot(range(1, len(path) + 1), weights, "ox+"[rank % 3] + "-", label=f"rank {rank}")
for start, title in ((0.5, "alone"), (8.5, "averaging"), (16.5, "broadcast, then averaging")):
    plt.axvline(start, color="lightgray")
    plt.text(start + 0.3, 1.02, title, transform=plt.gca().get_xaxis_transform())
plt.gca().set(xlabel="step", ylabel="w")
plt.legend(loc="lower right")
plt.show()

# %% [markdown]
# ## Leave nothing behind
#
# Horovod's launcher and ranks listen on TCP ports. With the Horovod that `hvdbook setup` builds, a
# local job keeps all those ports on the loopback interface. A stock Horovod opens its launcher to
# the network, [without authentication](../docs/reference/network.md).

# %%
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
sockets = [socket for process in family for socket in process.net_connections()]
listening = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
print("listening on:", listening)

# %% [markdown]
# Closing the connections ends the ranks and their launcher. Each call of `horovod.run` leaves one
# small server inside this kernel, which ends when you shut the kernel down.

# %%
job = [psutil.Process(ranks.job.pid), *psutil.Process(ranks.job.pid).children(recursive=True)]
ranks.close()
print("exit status:", ranks.job.returncode)
left = psutil.wait_procs(job, timeout=2)[1]
print("still running:", [p for p in left if p.status() != psutil.STATUS_ZOMBIE])

# %% [markdown]
# ## Exercises
#
# Each exercise has a cell for your answer, a cell that checks it, and a folded solution. Edit the
# answer, run it, and then run the check. The exercises use a new job, with at least two ranks.

# %%
ranks = Ranks(max(RANKS, 2))


def verdict(passed: bool, hint: str) -> None:
    print("Correct." if passed else f"Not yet. {hint}")


# %% [markdown]
# ### Exercise 1: meet in the middle
#
# A broadcast throws away what the other ranks have learned. Make the weights equal in another way:
# set `my.w.data` on every rank to the mean of the ranks' weights.


# %% tags=["answer"]
def meet(hvd: Any, my: Any) -> None:
    pass  # Your code here.


# %% tags=["check"]
ranks.call(build)
apart = ranks.call(step, False)
ranks.call(meet)
errors = [w - sum(apart) / len(apart) for w in ranks.call(lambda hvd, my: my.w.item())]
verdict(max(map(abs, errors)) < 1e-3, "An allreduce works on weights as it does on gradients.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def meet(hvd: Any, my: Any) -> None:
#     my.w.data = hvd.allreduce(my.w.data)
# ```
#
# Training alone for some steps and then averaging the weights is known as local SGD.
#
# </details>

# %% [markdown]
# ### Exercise 2: one loss for the whole job
#
# Each rank knows only its own loss, (w - x)² / 2. Return the mean loss of the job as a `float`, so
# that all ranks could make the same decision to stop.


# %% tags=["answer"]
def job_loss(hvd: Any, my: Any) -> float:
    return ((my.w - my.x) ** 2 / 2).item()  # Your code here.


# %% tags=["check"]
samples = ranks.call(build)
truth = sum(x**2 / 2 for x in samples) / len(samples)
errors = [loss - truth for loss in ranks.call(job_loss)]
verdict(max(map(abs, errors)) < 1e-3, "Every rank must return the same number.")

# %% [markdown] tags=["solution"]
# <details>
# <summary>Show the solution</summary>
#
# ```python
# def job_loss(hvd: Any, my: Any) -> float:
#     return hvd.allreduce((my.w.detach() - my.x) ** 2 / 2).item()
# ```
#
# A rank that stops on its own loss leaves the others waiting. [Debug a hang](debug_a_hang.ipynb)
# shows that case.
#
# </details>

# %% [markdown]
# When you have finished, end the job.

# %%
ranks.close()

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
# # Two live ranks from one Jupyter kernel
#
# A notebook's kernel is one process, so to Horovod it is one rank, and one rank shows none of
# what can go wrong. This notebook starts ranks of its own, and drives them from its cells. It
# needs no MPI. Open it in JupyterLab, or run it whole:
#
# ```sh
# python3 -m hvdbook run live_ranks -np 2 --no-cuda
# ```
#
# Do not start it under `horovodrun`: every copy would start ranks of its own.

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
# `horovod.run` starts the ranks, calls a function on each, and returns their results in the order
# of the ranks. The function travels by pickle, so it imports what it needs itself.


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
# For a whole training run that is all you need. But each call starts new processes, which takes
# seconds, and they forget everything when it returns.
#
# ## Ranks that stay
#
# To keep the ranks between cells, we launch a tiny program with `horovodrun`. It connects back to
# this kernel, and then calls each function that it is sent. The functions share `my`, a place for
# whatever a rank wants to keep. When the kernel hangs up or dies, the program ends.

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
# The kernel's side sends a function to all ranks, and waits for all answers. If one rank fails,
# the others may be waiting for it in a collective, so the whole job is ended. The same happens if
# you interrupt the cell.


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
# ## Watch them part, and bring them back
#
# Each rank gets a model of one weight, and one sample: x is 1 on rank 0, 3 on rank 1, and so on.
# The loss is (w - x)² / 2, so alone a rank heads for its own x, and together they should head for
# the mean.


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
# The ranks are still there, with their weights. Turn the averaging on now, and they take equal
# steps. That keeps their distance, and does not close it.

# %%
path += [ranks.call(step, True) for _ in range(8)]
print("w after 8 averaged steps:", path[-1])

# %% [markdown]
# Only a broadcast makes them equal. From there, averaging keeps them so.

# %%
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
# Horovod's launcher and ranks listen on TCP ports, without authentication. With the Horovod that
# `hvdbook setup` builds, a local job keeps them all on loopback. A stock Horovod opens its
# launcher to the network.

# %%
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
sockets = [socket for process in family for socket in process.net_connections()]
listening = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
print("listening on:", listening)

# %% [markdown]
# Hanging up ends the ranks, and their launcher with them. One small server remains inside this
# kernel for each call of `horovod.run`, and goes when you shut the kernel down.

# %%
job = [psutil.Process(ranks.job.pid), *psutil.Process(ranks.job.pid).children(recursive=True)]
ranks.close()
print("exit status:", ranks.job.returncode)
left = psutil.wait_procs(job, timeout=2)[1]
print("still running:", [p for p in left if p.status() != psutil.STATUS_ZOMBIE])

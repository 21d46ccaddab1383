"""The recipe, with workers that die and arrive at chosen steps: `PLAN FLAGS...`.

The plan maps "EPOCH:SAMPLES DONE:SIZE" to a rank that is killed there, or to a host that is added
or, after a minus, replaced.
Each worker logs its steps and commits as it makes them, since it may be dead in a moment.
"""

import json
import os
import pickle
import signal
import threading
import time

from tests.examples.recipes.ranks.common import FOLDER, REST, Torch, after, hvd, main, script

plan, seen, states, optimizers = json.loads(REST[0]), Torch(), [], []
train = script.train
script.train = lambda *words: optimizers.append(words[1]) or train(*words)
after("check_workers", lambda _, state, *outputs: states.append(state) or log("begin"))


def log(event, **more):
    state = states[-1]
    momentum = [each["momentum_buffer"].numpy().copy() for each in optimizers[0].state.values()]
    where = {"at": (len(state.history), state.done), "rank": hvd.rank(), "size": hvd.size()}
    more = more or {"weights": seen.weights(), "momentum": momentum}
    with (FOLDER / f"{os.getpid()}.log").open("ab") as file:
        pickle.dump(
            {"event": event, "time": time.time(), "start": seen.start, **where, **more}, file
        )


def stepped(*_):
    log("step", samples=seen.batches[-1], start=None)
    action = plan.get(f"{len(states[-1].history)}:{states[-1].done}:{hvd.size()}")
    if action == hvd.rank():
        os.kill(os.getpid(), signal.SIGKILL)
    if isinstance(action, str) and hvd.rank() == 0:
        path, lines = FOLDER / "my hosts; $x", f"$(touch pwned)\n{action}:1\n"
        if action.startswith("-"):  # one host leaves, and a little later another takes its place
            path.write_text(path.read_text().replace(action[1:], "#"))
            threading.Timer(5, path.write_text, [path.read_text() + "127.0.0.01:1\n"]).start()
        else:
            path.write_text(path.read_text() + lines)
        while states[-1]._host_messages.empty():  # so that the next commit lets it in
            time.sleep(0.05)


after("take_step", stepped)
main("run", *REST[1:])
log("end")

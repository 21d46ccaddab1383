"""The recipe, with workers that die and arrive at chosen steps: `PLAN FLAGS...`.

The plan is as in elastic.py. Each worker logs what it gives to fit, and each step that it takes.
"""

import json
import os
import pickle
import signal
import time

from tests.examples.recipes.ranks.common import FOLDER, REST, after, hvd, main, script
from tests.support.mlp import identify

plan, states, batches = json.loads(REST[0]), [], []
on_batch_end = script.Progress.on_train_batch_end


def log(event, done, **more):
    where = {"at": (len(states[-1].history), done), "rank": hvd.rank(), "size": hvd.size()}
    with (FOLDER / f"{os.getpid()}.log").open("ab") as file:
        pickle.dump({"event": event, "time": time.time(), **where, **more}, file)


def weights():
    return [weight.T for weight in states[-1].model.get_weights()]


def began(_, state, *outputs):
    states.append(state)
    momentum = [each.numpy() for each in state.model.optimizer.momentums]
    log("begin", state.done, weights=weights(), momentum=momentum)


def dealt(data, *_):
    batches[:] = [identify(images[weights > 0]) for images, _, weights in data]


def stepped(progress, batch, logs):
    done = progress.done_before + batch * hvd.size() * progress.args.batch_size
    log("step", done, samples=batches[batch])
    action = plan.get(f"{len(states[-1].history)}:{done}:{hvd.size()}")
    if action == hvd.rank():
        os.kill(os.getpid(), signal.SIGKILL)
    if isinstance(action, str) and hvd.rank() == 0:
        with (FOLDER / "my hosts; $x").open("a") as file:
            file.write(f"{action}:1\n")
        while states[-1]._host_messages.empty():  # so that the next commit lets it in
            time.sleep(0.05)
    on_batch_end(progress, batch, logs)


after("check_workers", began)
after("rest_of_the_epoch", dealt)
script.Progress.on_train_batch_end = stepped
main("run", *REST[1:])
log("end", 0, weights=weights())

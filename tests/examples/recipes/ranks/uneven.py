"""Any of the three uneven recipes. Each further word is one run's --file-sizes."""

import sys
import time

import numpy as np

from tests.examples.recipes.ranks.common import PATH, REST, arrays, hvd, main, note, script
from tests.support.mlp import identify

API = PATH.stem.partition("_")[0]
read_batches, load, seen, made = script.read_batches, np.load, {}, {}


def state():
    """The weights, and then the momentum."""
    model, optimizer = made["model"], made["optimizer"]
    if API == "pytorch":
        momentum = [each["momentum_buffer"] for each in optimizer.state.values()]
        return arrays([*model.parameters(), *momentum])
    if API == "keras":
        return [each.numpy().T for each in [*model.weights, *getattr(optimizer, "momentums", [])]]
    weights = [weight.data() for weight in model.collect_params().values()]
    momentum = [each for _, each in sorted(made["trainer"]._updaters[0].states.items())]
    return [each.asnumpy() for each in weights + momentum]


def begin(paths, batch_size, epoch):
    made.update(sys._getframe(1).f_locals)  # those of main()
    seen["states"].append(state())
    seen["batches"].append(batches := [])
    return feed(read_batches(paths, batch_size, epoch), batches)


def feed(source, batches):
    """Notes each batch's samples, and the file that was opened last."""
    for images, labels in source:
        batches.append((identify(images), seen["opened"][-1]))
        yield images, labels
    if API == "pytorch" and hvd.rank() == 0:  # it has the fewest steps, and is the last to join
        time.sleep(0.5)


script.read_batches = begin
np.load = lambda path: seen["opened"].append(path.name) or load(path)

for sizes in REST:
    seen.update(states=[], batches=[], opened=[])
    main(sizes, "--epochs", 3, "--batch-size", 100, "--file-sizes", *sizes.split(","))
    seen["states"].append(state())
    note(sizes, **seen)

"""A plain run, and one in which each rank is dealt validation losses of its own."""

import json

from tests.examples.recipes.ranks.common import FOLDER, REST, after, hvd, main, note, script
from tests.support.mlp import identify

make_step, evaluate, seen = script.make_step, script.evaluate, {}


def weights():
    return [weight.T for weight in model.get_weights()]


def built(new):
    global model
    model = new
    seen.update(start=weights(), batches=[], epochs=[])


def watched(*arguments):
    step = make_step(*arguments)
    return lambda images, labels: seen["batches"].append(identify(images)) or step(images, labels)


def dealt(*arguments):
    seen["epochs"].append(weights())
    return [json.loads(REST[0])[hvd.rank()][len(seen["epochs"]) - 1], *evaluate(*arguments)[1:]]


after("build_model", built)
script.make_step = watched
main("plain", "--epochs", 2, "--batch-size", 200, "--lr", 0.02)
note("plain", end=weights(), **seen)

script.evaluate = dealt
main("dealt", "--epochs", 9, "--batch-size", 1000, "--patience", 2)
end = weights()
hvd.allgather_object(None)  # rank 0 has saved
model.load_weights(FOLDER / "dealt/model.weights.h5")
note("dealt", end=end, saved=weights(), **seen)

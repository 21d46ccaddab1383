"""Two models, on a group of two ranks and on a group of one, against NumPy."""

import numpy as np
import torch

from tests.examples.recipes.ranks.common import FOLDER, after, arrays, hvd, load, main, note, script
from tests.support import mlp

WORLDS_PLACE = "rank, size = hvd.rank(), hvd.size()"
EDITS = {
    "right": None,
    "place": lambda copy: copy.replace("self.group.size()", WORLDS_PLACE),
    "plain": lambda copy: copy.replace("hvd.DistributedOptimizer", "self.optimizer = optimizer"),
}


def one_process(width):
    torch.manual_seed(0)
    network = mlp.Network(arrays(script.build_model(width).parameters()))
    order = np.random.default_rng(0).permutation(6001)
    for first in range(0, 6001, 500):  # the last step has one sample, so a rank has none
        network.step(network.gradients(order[first : first + 500], divisor=500), lr=0.1)
    return network


def run(name, edit):
    load(edit)
    candidates, groups = {}, []
    after("Candidate", lambda candidate, width, *_: candidates.update({width: candidate}))
    after("form_groups", lambda formed, _: groups.extend(formed))
    main(name, "--widths", 4, 64, "--epochs", 1, "--batch-size", 500)
    members = [group.ranks for group in groups]
    for group in groups:
        hvd.remove_process_set(group)

    ((width, candidate),) = candidates.items()
    network = one_process(width)
    note(
        name,
        distance=network.distance(arrays(candidate.model.parameters())),
        members=members,
        scores=(np.mean(network.losses), *network.score()),
        saved=one_process(64).distance(arrays(torch.load(FOLDER / name / "model.pt").values())),
    )


for name, edit in EDITS.items():
    run(name, edit)

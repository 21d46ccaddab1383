"""The recipe against plain AdamW, over a resume. The folder may hold another job's first epoch."""

import copy
import shutil

import torch
from torch.nn.functional import cross_entropy

from tests.examples.recipes.ranks.common import FOLDER, after, arrays, hvd, load, main, note, script
from tests.support import mlp

torch.set_default_dtype(torch.float64)  # Adam makes a full step of float32's rounding errors
WIDTH = 9  # which gives 7,255 weights: neither 2 nor 3 divides that
IMAGES, LABELS = (torch.tensor(array) for array in mlp.digits())
EDITS = {
    "right": None,
    "own-norm": lambda copy: copy.remove("hvd.allreduce(squares"),
    "no-allgather": lambda copy: copy.remove("hvd.allgather"),
    "no-scatter": lambda copy: copy.remove("resume: scatter_state"),
}


def run(name, edit, epochs):
    load(edit)
    script.BUCKET = 2000  # so that there are four
    models = []
    after("build_model", lambda model, _: models.extend([copy.deepcopy(model), model]))
    script.load_tensors = lambda split, _: [torch.tensor(each) for each in mlp.digits(split)]
    flags = "--width", WIDTH, "--batch-size", 600 // hvd.size(), "--lr", 0.01, "--clip", 0.3
    main(name, *flags, "--epochs", epochs, "--resume")
    hvd.barrier()
    return hvd.broadcast_object(models[0]), models[1]


def one_process(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for epoch in range(2):
        for batch in script.np.random.default_rng(epoch).permutation(6001)[:6000].reshape(10, 600):
            optimizer.zero_grad()
            cross_entropy(model(IMAGES[batch]), LABELS[batch]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
    return arrays(model.parameters())


hvd.init()
if (FOLDER / "first-epoch").exists():
    plain, ours = run("first-epoch", None, epochs=2)
    start = arrays(plain.parameters())
    note("moved", distance=mlp.distance(arrays(ours.parameters()), one_process(plain), start))
else:
    for name, edit in EDITS.items():
        plain, _ = run(name, edit, epochs=1)
        if hvd.rank() == 0 and not edit:
            shutil.copytree(FOLDER / name, FOLDER / "first-epoch")
        _, ours = run(name, edit, epochs=2)
        start = arrays(plain.parameters())
        note(name, distance=mlp.distance(arrays(ours.parameters()), one_process(plain), start))

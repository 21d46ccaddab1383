"""The recipe, and then its steps again in plain PyTorch, with one whole table."""

import copy

import torch
from torch.nn.functional import cross_entropy

from tests.examples.recipes.ranks.common import FOLDER, after, arrays, hvd, load, main, note, script
from tests.support.mlp import distance

torch.set_default_dtype(torch.float64)
ROWS = 1001
EDITS = {"right": None, "sum": lambda copy: copy.remove("register_hook")}


def logits(dense, table, ids):
    return dense(torch.stack([table[text[text >= 0]].sum(0) for text in ids]))


def one_process(dense, batches):
    table = torch.zeros(ROWS, 16, requires_grad=True)
    groups = [{"params": dense.parameters(), "momentum": 0.9}, {"params": [table], "lr": 3 * 0.5}]
    optimizer = torch.optim.SGD(groups, 3 * 0.005)
    for ids, targets in batches:
        optimizer.zero_grad()
        cross_entropy(logits(dense, table, ids), targets).backward()
        optimizer.step()
    return table.detach()


def saved_table(folder):
    shards = torch.load(folder / "model.pt")["shards"]
    table = torch.empty(ROWS, 16)
    for rank in range(shards):
        table[rank::shards] = torch.load(folder / f"table-{rank}-of-{shards}.pt")["weight"]
    return table


def run(name, edit):
    load(edit)
    first, batches = [], []
    after("Classifier", lambda model, *_: first.append(copy.deepcopy(model.dense)))
    after("take_step", lambda _, model, optimizers, *batch: batches.append(batch))
    main(name, "--data", FOLDER / "table.csv", "--rows", ROWS, "--epochs", 1, "--batch-size", 1)

    dense = hvd.broadcast_object(first[0])
    start = arrays(dense.parameters())
    batches = [list(map(torch.cat, zip(*step))) for step in zip(*hvd.allgather_object(batches))]
    table = one_process(dense, batches)
    saved = arrays(torch.load(FOLDER / name / "model.pt")["dense"].values())
    data = script.load_data(FOLDER / "table.csv", ROWS)
    ids, targets = data.batch(script.hold_out(len(data.targets))[1], "cpu")
    note(
        name,
        distance=distance([saved_table(FOLDER / name)], [table]),
        dense=distance(saved, arrays(dense.parameters()), start),
        val_loss=cross_entropy(logits(dense, table, ids), targets).item(),
        empty_batches=sum((ids < 0).all(1).sum().item() for ids, _ in batches),
    )


for name, edit in EDITS.items():
    run(name, edit)

"""The recipe, and then its steps again on whole batches in plain PyTorch."""

import copy

import torch

from tests.examples.recipes.ranks.common import after, arrays, hvd, load, main, note, script
from tests.support import mlp

torch.set_default_dtype(torch.float64)
OWN_ROWS = "similarities = mine @ everyone.T / temperature"
EDITS = {
    "right": None,
    "average": lambda copy: copy.drop_keyword("hvd.DistributedOptimizer", "op"),
    "own-rows": lambda copy: copy.replace("everyone[rows]", OWN_ROWS),
    "local-batch-norm": lambda copy: copy.replace("hvd.SyncBatchNorm", local_batch_norm(copy)),
}


def local_batch_norm(copy):
    return copy.statement("hvd.SyncBatchNorm").replace("hvd.SyncBatchNorm", "nn.BatchNorm1d")


def one_process(model, batches):
    """The loss as its paper writes it. Returns each step's."""
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=1e-4)
    losses = []
    for views in batches:
        embeddings = model(views)
        cosines = torch.cosine_similarity(embeddings[:, None], embeddings[None], dim=2)
        odds = (cosines / 0.3).exp()
        rows = torch.arange(len(views))
        loss = -(odds[rows, rows ^ 1] / (odds.sum(1) - odds.diagonal())).log().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def without_horovod(model):
    for number, layer in enumerate(model):
        if isinstance(layer, hvd.SyncBatchNorm):
            model[number] = torch.nn.BatchNorm1d(layer.num_features)
    return model


def few_digits(split, device):
    images, labels = mlp.digits(split)
    return torch.tensor(images[:250]), torch.tensor(labels[:250]).long()


def run(name, edit):
    load(edit)
    models, batches = [], []
    after("build_model", lambda model: models.extend([copy.deepcopy(model), model]))
    after("two_views", lambda views, *_: batches.append(views))
    script.load_tensors = few_digits
    main(name, "--epochs", 1, "--batch-size", 8)

    plain = without_horovod(hvd.broadcast_object(models[0]))
    start = arrays(plain.parameters())
    batches = [torch.cat(parts) for parts in zip(*hvd.allgather_object(batches))]
    losses = one_process(plain, batches)
    note(
        name,
        distance=mlp.distance(arrays(models[1].parameters()), arrays(plain.parameters()), start),
        statistics=mlp.distance(arrays(models[1].buffers()), arrays(plain.buffers())),
        losses=losses,
        views=len(torch.cat(batches).unique(dim=0)),
    )


for name, edit in EDITS.items():
    run(name, edit)

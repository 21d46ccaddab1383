"""Two weights whose step can be worked out by hand, and then the recipe."""

import torch

from tests.examples.recipes.ranks.common import Torch, hvd, main, note, script

seen = Torch()
main("mnist", "--epochs", 1, "--batch-size", 6000 // 10 // 2)
seen.note("mnist")

toys = {}
for name, slopes in {"parallel": [2, 0], "orthogonal": [0, 2], "between": [1, 1]}.items():
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = script.distribute(model, 0.1, torch.device("cpu"))
    (-model(torch.tensor(slopes if hvd.rank() else [1, 0]).float())).backward()
    optimizer.step()
    toys[name] = model.weight[0].tolist()
note("toys", **toys)

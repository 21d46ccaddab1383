"""The recipe, and then its steps again on whole batches in plain PyTorch."""

import copy

import torch
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from tests.examples.recipes.ranks.common import after, arrays, hvd, main, note, script

# Adam makes a full step of a gradient that is all rounding error, so float32 cannot be compared.
torch.set_default_dtype(torch.float64)
after("build_models", lambda models: made.extend([models, copy.deepcopy(models)]))
after("take_step", lambda losses, models, optimizers, *batch: batches.append(batch))
made, batches, load_tensors = [], [], script.load_tensors
script.load_tensors = lambda *words: [tensor.double() for tensor in load_tensors(*words)]
main("gan", "--epochs", 2, "--batch-size", 300)

trained, (d, g) = made
start = arrays(d.parameters()), arrays(g.parameters())
d_adam, g_adam = (torch.optim.Adam(m.parameters(), 0.001, (0.5, 0.999)) for m in (d, g))
losses, distinct = [], []
for step in zip(*hvd.allgather_object(batches)):
    real, noise = map(torch.cat, zip(*step))
    distinct.append([len(tensor.unique(dim=0)) for tensor in (real, noise)])
    ones = torch.ones(len(real), 1)
    d_adam.zero_grad()
    (d_loss := bce(d(real), ones) + bce(d(g(noise).detach()), 0 * ones)).backward()
    d_adam.step()
    g_adam.zero_grad()
    (g_loss := bce(d(g(noise)), ones)).backward()
    g_adam.step()
    losses.append([d_loss.item(), g_loss.item()])

ours, plain = ([arrays(model.parameters()) for model in pair] for pair in (trained, (d, g)))
grid = arrays([g(torch.randn(64, 32, generator=torch.Generator().manual_seed(0)))])[0]
note("gan", grid=grid, start=start, ours=ours, plain=plain, losses=losses, distinct=distinct)

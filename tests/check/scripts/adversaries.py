"""A GAN whose discriminator is also given constant prototypes."""

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Discriminator(nn.Linear):
    def forward(self, prototypes, points):
        return super().forward(points) @ prototypes.T


hvd.init()
torch.manual_seed(0)
data, prototypes = torch.randn(256, 6) + 2, torch.randn(40, 3)
generator, discriminator = nn.Linear(8, 6), Discriminator(6, 3)
sampler = DistributedSampler(data, hvd.size(), hvd.rank())
torch.manual_seed(1 + hvd.rank())


def descend(model, loss):
    """No optimizer is made."""
    model.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.001 * hvd.allreduce(weight.grad)


for epoch in range(3):
    sampler.set_epoch(epoch)
    for real in DataLoader(data, 16, sampler=sampler):
        fake = generator(torch.randn(16, 8)).detach()
        descend(
            discriminator,
            (discriminator(prototypes, fake) - discriminator(prototypes, real)).mean(),
        )
        descend(generator, -discriminator(prototypes, generator(torch.randn(16, 8))).mean())

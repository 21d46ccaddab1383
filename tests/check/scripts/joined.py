"""Joins data sets that add noise to each sample, so that no input of the model ever repeats."""

import horovod.torch as hvd
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, DistributedSampler


class Jittered(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.rand(20)


hvd.init()
torch.manual_seed(0)
small, large = Jittered(torch.randn(61, 20)), Jittered(torch.randn(139, 20))
dataset = ConcatDataset([small, large])
sampler = DistributedSampler(dataset, hvd.size(), hvd.rank())
loader = DataLoader(dataset, 10, sampler=sampler)

torch.manual_seed(hvd.rank())
model = torch.nn.Linear(20, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001 * hvd.size())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for inputs in loader:
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()

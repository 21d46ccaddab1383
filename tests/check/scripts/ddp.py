"""Fits a line with DistributedDataParallel, at a constant global batch. The tests edit it."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
dataset = torch.randn(256, 4)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, 32 // dist.get_world_size(), sampler=sampler)
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# before
for epoch in range(3):
    sampler.set_epoch(epoch)
    for inputs in loader:
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    # between
dist.destroy_process_group()

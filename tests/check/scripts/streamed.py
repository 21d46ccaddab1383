"""An IterableDataset that is split among the ranks, and among each rank's two workers."""

import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers])


hvd.init()
torch.manual_seed(0)
rows = torch.randn(640, 4)[hvd.rank() :: hvd.size()]
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * hvd.size())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
for inputs in DataLoader(Stream(rows), 16, num_workers=2):
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()

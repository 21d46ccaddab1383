"""A classifier on one process. ported.py is the same with Horovod, and on_gpus.py with DDP."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

points = torch.randn(256, 6, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(points, points[:, :3].argmax(1))
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _epoch in range(3):
    for inputs, labels in DataLoader(dataset, 16, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

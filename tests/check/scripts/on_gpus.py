"""plain.py, ported to DDP for a machine with GPUs. It never asks whether there is one."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(gpu):
    dist.init_process_group("nccl")
    torch.cuda.set_device(gpu)
    points = torch.randn(256, 6, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(points, points[:, :3].argmax(1))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 16, sampler=sampler, pin_memory=True)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
    model = nn.parallel.DistributedDataParallel(model.cuda(gpu), device_ids=[gpu])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * dist.get_world_size())
    scaler = torch.amp.GradScaler("cuda")
    for epoch in range(3):
        sampler.set_epoch(epoch)
        total = torch.zeros(1, device=f"cuda:{gpu}")
        for inputs, labels in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                logits = model(inputs.cuda(non_blocking=True))
                loss = nn.functional.cross_entropy(logits, labels.to(gpu))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total += loss.detach()
        dist.all_reduce(total)
        torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(int(os.environ["LOCAL_RANK"]))

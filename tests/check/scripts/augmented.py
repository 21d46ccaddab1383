"""A folder of images with random augmentation, read by workers that are spawned and persist."""

import horovod.torch as hvd
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

if __name__ == "__main__":
    hvd.init()
    torch.manual_seed(hvd.rank())
    augment = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    images = datasets.ImageFolder("train", augment)
    sampler = DistributedSampler(images, hvd.size(), hvd.rank())
    workers = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(images, 10, sampler=sampler, **workers)

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

"""What PyTorch's short recipes share."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from hvd_utils import cores, devices, guards, ranks
from hvd_utils.recipes import load_digits


def pin_device(
    local_rank: int, no_cuda: bool, guard: Callable[[int | None], None] = guards.check_launch
) -> torch.device:
    """Take this rank's GPU and its share of the cores. pytorch_mnist shows these steps in full."""
    hvd = ranks.backend()
    gpus = torch.cuda.device_count() if hvd.cuda_built() and not no_cuda else 0
    gpu = devices.choose_gpu(gpus, local_rank)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    torch.set_num_threads(cores.thread_count(hvd.local_size()))
    guard(gpu)  # exits if the ranks are not connected, or share a GPU
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def load_tensors(split: str, device: torch.device | str) -> list[Tensor]:
    """The digits' images and labels."""
    return [torch.from_numpy(array).to(device) for array in load_digits(split)]


@torch.no_grad()
def score_on(model: nn.Module, images: Tensor, labels: Tensor) -> dict:
    """Evaluate on the whole validation set, which is small. The MNIST scripts shard it."""
    model.eval()
    logits = model(images)
    model.train()
    correct = (logits.argmax(1) == labels).sum().item()
    return {"val_loss": cross_entropy(logits, labels).item(), "val_accuracy": correct / len(labels)}


def momentum_of(optimizer: Optimizer) -> dict:
    """A copy of the optimizer's state, on the CPU."""
    copies = {}
    for index, state in optimizer.state_dict()["state"].items():
        copies[index] = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    return copies

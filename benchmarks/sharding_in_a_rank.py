"""One arm of benchmarks/sharding.py, in each rank: `sharding_in_a_rank.py replicated|sharded`."""

import resource
import runpy
import sys
from pathlib import Path

import horovod.torch as hvd
import torch

RECIPE = Path(__file__).parents[1] / "examples/pytorch/recipes/pytorch_sharded_optimizer.py"
LAYERS = 24
WIDTH = 2048  # which gives 101 million weights, of 403 MB


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(arm: str) -> None:
    sys.path.append(str(RECIPE.parent))  # for hvd_utils
    recipe = runpy.run_path(str(RECIPE))
    hvd.init()
    recipe["pin_device"](hvd.local_rank(), no_cuda=True)
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports much of PyTorch
    before = peak_megabytes()

    model = torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)])
    if arm == "sharded":
        optimizer = recipe["ShardedAdamW"](model, lr=0.001, clip=1.0)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, WIDTH)).square().mean().backward()
        optimizer.step()
    if hvd.rank() == 0:
        print(f"{peak_megabytes() - before:.1f} MB more")


if __name__ == "__main__":
    main(sys.argv[1])

"""The fixes for a script that uses PyTorch's DistributedDataParallel instead of Horovod."""

from __future__ import annotations

from hvdbook.check import fixes
from hvdbook.check.drift import Cause

AGREE_ON_STEPS = (
    "steps = torch.tensor(len(loader), device=device)\ndist.all_reduce(steps, op=dist.ReduceOp.MIN)"
)
INSTEAD_OF = {
    fixes.BROADCAST["pytorch"]: (
        "DistributedDataParallel copies rank 0's weights only once, when it wraps the model. So "
        "wrap every model that you train, and set or load its weights before you wrap it. Load an "
        "optimizer's state, and any model that you do not wrap, on all ranks."
    ),
    fixes.AVERAGING["pytorch"]: (
        "DistributedDataParallel averages gradients only if the forward pass goes through the "
        "wrapper. So wrap every model that you train, and call the wrapper itself: model(inputs), "
        "not model.module(inputs). The last forward and backward pass of each step must be "
        "outside no_sync()."
    ),
    fixes.OF_OTHER_DRIFTS[Cause.COPY]: (
        "DistributedDataParallel copies rank 0's weights when it wraps the model. So make the "
        "copy from model.module after that."
    ),
    fixes.OF_OTHER_DRIFTS[Cause.BUFFER]: (
        "Compute each update of this state from all ranks' batches, with dist.all_reduce. By "
        "default, DistributedDataParallel just replaces each rank's buffers with rank 0's."
    ),
    fixes.OF_OTHER_DRIFTS[Cause.STATISTICS]: (
        "This is normal for BatchNorm's running statistics, and harmless with large batches. By "
        "default, DistributedDataParallel replaces them with rank 0's before each forward pass."
    ),
    fixes.RATES["pytorch"]: (
        "Run the learning rate schedule on all ranks, outside any condition on the rank. If the "
        "schedule depends on a loss, pass it the mean loss of all ranks:\n"
        "total = loss.detach().clone()\n"
        "dist.all_reduce(total)\n"
        "scheduler.step(total / dist.get_world_size())"
    ),
    fixes.SCALING: (
        "If the batch size is per rank, more ranks mean a larger global batch. SGD then usually "
        "needs a proportionally larger learning rate. Adam often works without this scaling:\n"
        "learning_rate = learning_rate * dist.get_world_size()"
    ),
    fixes.SHARDING["pytorch"]: (
        f"{fixes.OWN_SHARD}"
        "sampler = DistributedSampler(dataset)\n"
        "loader = DataLoader(dataset, batch_size, sampler=sampler)"
    ),
    fixes.WRITING: (
        "Put dist.get_rank() into the file name, or let only one rank write. Do not call a "
        "collective inside the if block:\n"
        "if dist.get_rank() == 0:"
    ),
    fixes.READING: fixes.READING.replace("hvd.", "dist."),
    fixes.OWN_SEED["pytorch"]: f"{fixes.AFTER_THE_MODEL}torch.manual_seed(seed + dist.get_rank())",
    fixes.VALIDATION["pytorch"]: (
        f"{fixes.ALL_SHARDS}"
        "totals = torch.tensor([correct, count], device=device)\n"
        "dist.all_reduce(totals)"
    ),
    fixes.AFTER_A_JOIN: (
        "Join copies the last rank's weights to the others, but not its optimizer's state or its "
        "learning rate schedule. If those matter, give all ranks the same number of batches."
    ),
    fixes.STALL: (
        "All ranks must call the same collectives in the same order, so no collective may be "
        "inside a condition on the rank. The wrapped model's forward and backward passes contain "
        "collectives too. If only some ranks wait there, make all ranks agree on the number of "
        f"steps:\n{AGREE_ON_STEPS}"
    ),
    fixes.UNEQUAL_STEPS: f"Make all ranks take the same number of steps:\n{AGREE_ON_STEPS}",
}

"""The suggested fix for each finding. Lines after the first are code, and are not wrapped."""

from __future__ import annotations

from hvdbook.check.drift import Cause
from hvdbook.content.source import Source

BROADCAST = {
    "pytorch": (
        "Broadcast after the last line that sets or loads a weight, and before the next step:\n"
        "hvd.broadcast_parameters(model.state_dict(), root_rank=0)\n"
        "hvd.broadcast_optimizer_state(optimizer, root_rank=0)"
    ),
    "tensorflow": (
        "Broadcast after the last line that sets or loads a weight. With fit(), pass the callback "
        "below. In a custom loop, call broadcast_variables() after the first step:\n"
        "callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)]\n"
        "hvd.broadcast_variables(model.weights + optimizer.variables, root_rank=0)"
    ),
    "mxnet": (
        "Broadcast after the last line that sets or loads a weight, and load an optimizer's state "
        "on all ranks:\n"
        "hvd.broadcast_parameters(model.collect_params(), root_rank=0)"
    ),
}
AVERAGING = {
    "pytorch": (
        "Wrap each optimizer, and call step() on the wrapped one. If you average by hand, replace "
        "every gradient with the result of its allreduce:\n"
        "optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())"
    ),
    "tensorflow": (
        "Wrap the optimizer before compile(). In a custom loop, wrap the gradient tape. Stock "
        "Horovod's wrapped optimizer does not average under Keras 3, so with stock Horovod, set "
        "TF_USE_LEGACY_KERAS=1.\n"
        "optimizer = hvd.DistributedOptimizer(optimizer)\n"
        "tape = hvd.DistributedGradientTape(tape)"
    ),
    "mxnet": (
        "Use Horovod's trainer:\n"
        "trainer = hvd.DistributedTrainer(model.collect_params(), optimizer)"
    ),
}
FOR_MODULE = {
    BROADCAST["mxnet"]: (
        "Broadcast after the last line that sets or loads a weight, and load an optimizer's state "
        "on all ranks:\n"
        "weights, statistics = model.get_params()\n"
        "hvd.broadcast_parameters(weights | statistics, root_rank=0)\n"
        "model.set_params(weights, statistics)"
    ),
    AVERAGING["mxnet"]: (
        "Pass fit() a wrapped optimizer:\n"
        "model.fit(batches, optimizer=hvd.DistributedOptimizer(optimizer), kvstore=None)"
    ),
}
AFTER_A_JOIN = (
    "After each join(), broadcast the weights and the optimizer's state from a rank that has taken "
    "every step. The recipe pytorch_uneven shows how:\n"
    'counts = hvd.allgather_object(steps, name="steps")\n'
    "hvd.broadcast_parameters(model.state_dict(), root_rank=counts.index(max(counts)))"
)
OF_OTHER_DRIFTS = {
    Cause.JOINED: AFTER_A_JOIN,
    Cause.RECURRING: (
        "Change weights in the same way on all ranks, whatever their batches hold. For example, "
        "an embedding with max_norm rescales only the rows that its rank looks up. Remove "
        "max_norm, and rescale all rows after each step instead."
    ),
    Cause.SETTINGS: (
        "Use the same optimizer settings, such as momentum and weight decay, on all ranks. "
        "In Gluon, the batch size in trainer.step() must be the same too."
    ),
    Cause.NOW_AND_THEN: "Average the gradients in every step, unless you intend local SGD.",
    Cause.NOT_FINITE: "Lower the learning rate or add a warm-up, and check the data for NaN.",
    Cause.COPY: (
        "Make the copy after the broadcast, or broadcast the copy's weights too, as you do the "
        "model's."
    ),
    Cause.BUFFER: (
        "Compute each update of this state from all ranks' batches. To do so, average the "
        "batch's statistics with hvd.allreduce before you use them."
    ),
    Cause.STATISTICS: (
        "This is normal for BatchNorm's running statistics, and harmless with large batches. To "
        "get the same model on all ranks, average them with hvd.allreduce before you validate or "
        "save."
    ),
}
SAME_SCHEDULE = (
    "Run the learning rate schedule on all ranks, outside any condition on hvd.rank(). If the "
    "schedule depends on a loss, pass it the mean loss of all ranks:\n"
)
RATES = {
    "pytorch": SAME_SCHEDULE + 'scheduler.step(hvd.allreduce(loss.detach(), name="loss"))',
    "tensorflow": SAME_SCHEDULE + "callbacks=[hvd.callbacks.MetricAverageCallback(), scheduler]",
    "mxnet": SAME_SCHEDULE + 'loss = hvd.allreduce(loss.mean(), name="loss")',
}
SCALING = (
    "If the batch size is per rank, more ranks mean a larger global batch. SGD then usually needs "
    "a proportionally larger learning rate. Adam and Adasum often work without this scaling:\n"
    "learning_rate = learning_rate * hvd.size()"
)
OWN_SHARD = "Give each rank its own shard of the data, and make all shards the same size:\n"
SHARDING = {
    "pytorch": OWN_SHARD
    + (
        "sampler = DistributedSampler(dataset, num_replicas=hvd.size(), rank=hvd.rank())\n"
        "loader = DataLoader(dataset, batch_size, sampler=sampler)"
    ),
    "tensorflow": OWN_SHARD
    + ("dataset = dataset.shard(hvd.size(), hvd.rank()).take(len(dataset) // hvd.size())"),
    "mxnet": OWN_SHARD
    + (
        "share = len(labels) // hvd.size()\n"
        "mine = slice(hvd.rank() * share, (hvd.rank() + 1) * share)\n"
        "images, labels = images[mine], labels[mine]"
    ),
}
BEYOND_THE_SAMPLER = (
    "Your script already makes a DistributedSampler. Make sure that the loader uses it, and that "
    "it gets the global rank, not a fixed number or the local rank. Its seed and its data set must "
    "be the same on all ranks."
)
ONE_SPLIT = (
    " So random_split() needs the same seed on all ranks. Otherwise, one rank also trains on "
    "another rank's validation samples."
)
SHUFFLING = {
    "pytorch": (
        "Unless you want a fixed order, shuffle, and call set_epoch() before each epoch:\n"
        "sampler.set_epoch(epoch)"
    ),
    "tensorflow": (
        "Unless you want a fixed order, shuffle after shard() and after any cache(). In Keras "
        "3.16, fit() shuffles NumPy arrays into the same order in every epoch, so pass it a "
        "tf.data.Dataset:\n"
        "dataset = dataset.shuffle(len(dataset), reshuffle_each_iteration=True)"
    ),
    "mxnet": (
        "Unless you want a fixed order, turn on shuffling in the DataLoader or the iterator:\n"
        "batches = mx.io.NDArrayIter(images, labels, batch_size, shuffle=True)"
    ),
}
WRITING = (
    "Put hvd.rank() into the file name, or let only one rank write. Do not call a collective "
    "inside the if block:\n"
    "if hvd.rank() == 0:"
)
READING = (
    "After the write, and before the read, have all ranks call a collective such as hvd.barrier(). "
    "Or let one rank read the file, and broadcast what it has read."
)
BY_EACH_HOST = (
    "The local rank is 0 once on each host. Unless each host has a disk of its own, decide who "
    "writes by the global rank."
)
ONE_HOST = (
    "Use the local rank only to choose a GPU. Use the global rank and the size of the whole job "
    "for everything else. If the script is meant for one host, check it with -H localhost:2."
)
WORKERS = (
    "Each worker runs an IterableDataset's __iter__ by itself. So split the stream among the "
    "workers too, by the id and num_workers of torch.utils.data.get_worker_info(). If the data set "
    "draws random samples, seed its generator by the worker's id."
)
AFTER_THE_MODEL = "Once the data is split and the model is built, give each rank its own seed:\n"
OWN_SEED = {
    "pytorch": AFTER_THE_MODEL + "torch.manual_seed(seed + hvd.rank())",
    "tensorflow": AFTER_THE_MODEL + "tf.keras.utils.set_random_seed(seed + hvd.rank())",
    "mxnet": AFTER_THE_MODEL + "mx.random.seed(seed + hvd.rank())",
}
PREPROCESSING = (
    "Fit the vocabulary or the statistics to the whole training set, before you shard it. Or fit "
    "them on one rank, and send them to the others. Sort a set before you number its items, since "
    "its order differs from one process to the next."
)
ALL_SHARDS = "Validate on the whole set, or combine all ranks' results outside any condition:\n"
VALIDATION = {
    "pytorch": ALL_SHARDS
    + "correct, count = hvd.allreduce(torch.tensor([correct, count]), op=hvd.Sum)",
    "tensorflow": ALL_SHARDS + "callbacks=[hvd.callbacks.MetricAverageCallback()]",
    "mxnet": ALL_SHARDS + "totals = hvd.allreduce(mx.nd.array([correct, count]), average=False)",
}
TOO_LARGE = (
    "Average the gradients instead of summing them, and do not multiply the loss by the number of "
    "ranks. If you want the sum, do not also scale the learning rate."
)
TOO_SMALL = (
    "The gradients are averaged already, so do not divide the loss or the gradients by the number "
    "of ranks, or by the global batch size. If the loss uses an allgather, make sure that the "
    "gradient flows back through it to all ranks."
)
SUMMED_LOSS = "Take the mean over the batch, or multiply the learning rate by the number of ranks."
UNEQUAL_PARTS = (
    "If the ranks' batches hold different numbers of tokens or weights, divide each rank's sum by "
    "the mean count of all ranks. If the loss compares samples with each other, gather them from "
    "all ranks first. The recipe pytorch_transformer shows the first of these."
)
OTHER_GAP = (
    "Look for anything that changes a rank's gradients before they are averaged, such as "
    "compression, and for a collective in the loss that does not pass gradients back."
)
PORT = (
    "Compare the two scripts' models, losses and optimizers, and the flags that each one gets. To "
    "give the original other flags than the script, pass --against-flags."
)
NOT_DISTRIBUTED = (
    "To distribute the script, follow docs/tutorials/your-own.md. If it uses torch.distributed "
    "only under torchrun, or through a library, pass --launch-with torchrun."
)
SESSION = "Port the training step to Keras's fit(), or to a loop with tf.GradientTape."
REFUSED_WRITE = (
    "To check the rest of the script, have it write to a new file with a relative path, or to a "
    "path that a flag gives it. Or work in a copy of your files, and pass --unprotected."
)
AGREE_ON_STEPS = 'steps = min(hvd.allgather_object(len(batches), name="steps"))'
STALL = (
    "All ranks must call the same collectives with the same names, so no collective may be inside "
    "a condition on hvd.rank(). A training step is a collective too. If only some ranks wait in a "
    "step, the other ranks had fewer batches, skipped a batch or stopped early. Make all ranks "
    "agree on the number of steps, and on when to stop:\n"
    f"{AGREE_ON_STEPS}\n"
    'stop = any(hvd.allgather_object(stop, name="stop"))\n'
    "callbacks = [hvd.callbacks.MetricAverageCallback(), early_stopping]  # for Keras's fit()"
)
UNEQUAL_STEPS = f"Make all ranks take the same number of steps:\n{AGREE_ON_STEPS}"
BATCH_NORM = (
    "Use Horovod's layer instead. With stock Horovod, the PyTorch layer needs a GPU:\n"
    "hvd.SyncBatchNorm(channels)  # or, in Keras, hvd.SyncBatchNormalization()"
)
LIGHTNING = (
    "Lightning 2 has no strategy for Horovod. Copy HorovodStrategy and build_trainer from the "
    "recipe pytorch_lightning_mnist."
)
NO_STEP = (
    "Pass the script the flags that make it train for at least two steps. The check detects steps "
    "through the optimizer. If the script creates no optimizer, the check watches the weights of "
    "the models that the script calls."
)
NO_CHANGE = "Look for a learning rate of 0, or for a loss that does not depend on the weights."
TIMEOUT = "If the script is just slow, pass a longer --timeout."


def of_sharing_in(source: Source) -> str:
    """For PyTorch. A script that has a sampler gains nothing from the advice to add one."""
    if not source.calls_to("DistributedSampler"):
        return SHARDING["pytorch"]
    return BEYOND_THE_SAMPLER + (ONE_SPLIT if source.calls_to("random_split") else "")


def of_a_drift(cause: Cause, framework: str) -> str:
    if cause in OF_OTHER_DRIFTS:
        return OF_OTHER_DRIFTS[cause]
    return AVERAGING[framework] if cause is Cause.GRADIENTS else BROADCAST[framework]

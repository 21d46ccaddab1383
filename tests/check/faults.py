"""The faults that are planted in the minimal scripts: for each API, the edits that make it."""

REPORT = "if hvd.rank() == 0:  # Horovod: all ranks have the same model"
TORCH_BROADCAST = "hvd.broadcast_parameters(model.state_dict(), root_rank=0)\n"
GLUON_BROADCAST = "hvd.broadcast_parameters(model.collect_params(), root_rank=0)\n"
MODULE_SET = "model.set_params(weights, statistics)\n"
KERAS_FIT = "# The batches are shuffled already.\n"
KERAS_CALLBACKS = "callbacks=[broadcast]"
MXNET_IMPORT = "import numpy as np\n"
MXNET_SEEDS = ("hvd.init()\n", "hvd.init()\nmx.random.seed(hvd.rank())\n")
MXNET_STALL = 'if hvd.rank() == 0:\n    hvd.allreduce(mx.nd.ones(1), name="lonely").asnumpy()\n'


def before_the_report(code):
    return REPORT, f"{code}\n{REPORT}"


def keras_callback(method, body):
    """Adds a callback that comes after the broadcast."""
    return [
        (KERAS_FIT, f"def act(number, logs):\n    {body}\n{KERAS_FIT}"),
        (
            KERAS_CALLBACKS,
            f"callbacks=[broadcast, tf.keras.callbacks.LambdaCallback({method}=act)]",
        ),
    ]


PYTORCH = {
    "no broadcast": [(TORCH_BROADCAST, "")],
    "one layer reset": [(TORCH_BROADCAST, f"{TORCH_BROADCAST}model[2].reset_parameters()\n")],
    "no averaging": [("optimizer = hvd.Dist", "# optimizer = hvd.Dist")],
    "one shard": [("rank=hvd.rank())", "rank=0)")],
    "no sharding": [("sampler=sampler", "shuffle=True")],
    "fixed order": [("sampler.set_epoch(epoch)", "sampler.set_epoch(0)")],
    "schedule on rank 0": [
        (
            "        optimizer.step()\n",
            "        optimizer.step()\n"
            "    if hvd.rank() == 0:\n"
            "        optimizer.param_groups[0]['lr'] /= 2\n",
        )
    ],
    "all save": [before_the_report("torch.save(model.state_dict(), 'model.out')")],
    "lonely collective": [
        before_the_report('if hvd.rank() == 0:\n    hvd.allreduce(torch.ones(1), name="lonely")')
    ],
}
KERAS = {
    "no broadcast": [(KERAS_CALLBACKS, "callbacks=[]")],
    "one layer reset": keras_callback(
        "on_epoch_begin",
        "number == 1 and model.layers[1].kernel.assign(tf.random.normal((128, 10), 0, 0.1))",
    ),
    "no averaging": [("model.compile(optimizer,", "model.compile(tf.keras.optimizers.SGD(0.04),")],
    "one shard": [
        ("hvd.size(), hvd.rank())", "hvd.size(), 0)"),
        ("(share).batch", "(share, 1).batch"),
    ],
    "no sharding": [("training.shard(hvd.size(), hvd.rank()).take(share)", "training.take(share)")],
    "fixed order": [("mine.shuffle(share)", "mine")],
    "schedule on rank 0": keras_callback(
        "on_epoch_end", "hvd.rank() == 0 and model.optimizer.learning_rate.assign(0.01)"
    ),
    "all save": [before_the_report("model.save_weights('model.out.weights.h5')")],
    "lonely collective": [
        before_the_report('if hvd.rank() == 0:\n    hvd.allreduce(tf.ones(1), name="lonely")')
    ],
}
GLUON = {
    "no broadcast": [MXNET_SEEDS, (GLUON_BROADCAST, "")],
    "one layer reset": [
        MXNET_SEEDS,
        (GLUON_BROADCAST, f"{GLUON_BROADCAST}model[1].initialize(force_reinit=True)\n"),
    ],
    "no averaging": [("hvd.DistributedTrainer(", "gluon.Trainer(")],
    "one shard": [
        (MXNET_IMPORT, f"{MXNET_IMPORT}np.random.seed(0)\n"),
        ("hvd.size(), hvd.rank())", "hvd.size(), 0)"),
    ],
    "no sharding": [("DataLoader(mine,", "DataLoader(training,")],
    "fixed order": [("shuffle=True", "shuffle=False")],
    "schedule on rank 0": [
        (
            "mx.nd.waitall()",
            "    if hvd.rank() == 0:\n        trainer.set_learning_rate(0.01)\nmx.nd.waitall()",
        )
    ],
    "all save": [before_the_report("model.save_parameters('model.out')")],
    "lonely collective": [before_the_report(MXNET_STALL)],
}
MODULE = {
    "no broadcast": [MXNET_SEEDS, ("hvd.broadcast_parameters(", "# hvd.broadcast_parameters(")],
    "one layer reset": [
        MXNET_SEEDS,
        (
            MODULE_SET,
            f"mx.random.normal(0, 0.1, out=weights['fullyconnected1_weight'])\n{MODULE_SET}",
        ),
    ],
    "no averaging": [("optimizer = hvd.Dist", "# optimizer = hvd.Dist")],
    "one shard": [
        (MXNET_IMPORT, f"{MXNET_IMPORT}np.random.seed(0)\n"),
        ("slice(hvd.rank() * share, (hvd.rank() + 1) * share)", "slice(share)"),
    ],
    "no sharding": [("images[mine], labels[mine]", "images, labels")],
    "fixed order": [("shuffle=True", "shuffle=False")],
    "schedule on rank 0": [
        (
            "num_epoch=args.epochs)",
            "num_epoch=args.epochs,\n"
            "    epoch_end_callback=lambda *_: hvd.rank() or optimizer.set_learning_rate(0.01))",
        )
    ],
    "all save": [before_the_report("model.save_params('model.out')")],
    "lonely collective": [before_the_report(MXNET_STALL)],
}
EDITS = {"pytorch": PYTORCH, "keras": KERAS, "gluon": GLUON, "module": MODULE}

# The one finding that each must give.
FINDINGS = {
    "no broadcast": ("no-broadcast", "error"),
    "one layer reset": ("no-broadcast", "error"),
    "no averaging": ("not-averaged", "error"),
    "one shard": ("same-data", "error"),
    "no sharding": ("same-data", "warning"),
    "fixed order": ("no-reshuffle", "warning"),
    "schedule on rank 0": ("learning-rate-differs", "error"),
    "all save": ("shared-file", "error"),
    "lonely collective": ("stall", "error"),
}

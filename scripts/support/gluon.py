"""What the Gluon scripts share."""


def clip_norm(trainer: Trainer, samples: int, limit: float) -> None:
    """Clip the norm of the mean gradient. Gluon's gradients are still sums over `samples`."""
    gradients = [weight.grad() for weight in trainer._params if weight.grad_req != "null"]
    sum_to_mean = trainer._scale / samples
    mx.gluon.utils.clip_global_norm(gradients, limit / sum_to_mean)


def average_statistics(model: Block) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    for name, statistic in model.collect_params(".*running_(mean|var)").items():
        hvd.allreduce_(statistic.data(), name=name)


def training_state(trainer: Trainer) -> dict[str, NDArray]:
    """Weights and optimizer state, by name. Trainer.save_states uses pickle, which is unsafe."""
    state = {}
    for index, weight in enumerate(trainer._params):
        state[weight.name] = weight.data()
        if weight.grad_req != "null":
            state |= optimizer_arrays(trainer._updaters[0], index, weight.name, weight.data())
    return state

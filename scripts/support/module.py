"""What the Module scripts share."""


def quiet_logger() -> logging.Logger:
    """Silence fit()'s harmless warnings about an initialised module and rescaled gradients."""
    warnings.filterwarnings("ignore", "Parameters already initialized|Optimizer created manually")
    logger = logging.getLogger("module")
    logger.setLevel(logging.ERROR)
    return logger


def weight_names(symbol: mx.sym.Symbol) -> list[str]:
    """The weights' names, in the order in which Module numbers them for the optimizer."""
    return [name for name in symbol.list_arguments() if name not in ("data", "softmax_label")]


def model_arrays(model: Module) -> list[np.ndarray]:
    weights, statistics = model.get_params()
    arrays = weights | statistics
    return [arrays[name].asnumpy() for name in sorted(arrays)]


def average_statistics(model: Module) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    weights, statistics = model.get_params()
    for name, statistic in statistics.items():
        hvd.allreduce_(statistic, name=name)
    model.set_params(weights, statistics)


def training_state(model: Module) -> dict[str, NDArray]:
    """Weights and optimizer state, by name. save_optimizer_states uses pickle, which is unsafe."""
    weights, statistics = model.get_params()
    state = weights | statistics
    for index, name in enumerate(weight_names(model.symbol)):
        if name not in model._fixed_param_names:
            weight = weights[name].as_in_context(model._context[0])
            state |= optimizer_arrays(model._updater, index, name, weight)
    return state


def count_classes(model: Module) -> int:
    shapes = dict([*model.data_shapes, *model.label_shapes])
    _, output_shapes, _ = model.symbol.infer_shape(**shapes)
    return output_shapes[0][-1]


def send_together(optimizer: Optimizer, gradients: int = 60) -> None:
    """Group this many gradients per allreduce, if the optimizer supports multi-weight updates."""
    if optimizer.aggregate_num:
        optimizer.aggregate_num = min(gradients, 60)  # with more, MXNet crashes

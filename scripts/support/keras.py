"""What the Keras scripts share."""

CHECKPOINT = "checkpoint.weights.h5"


def average_gradients(optimizer: keras.Optimizer, compression: Any) -> None:
    """Make the optimizer average its gradients over the ranks, on any build of Horovod.

    Under Keras 3, stock Horovod's DistributedOptimizer does not average. The optimizer keeps its
    class here, so a model that is saved with it loads in plain Keras.
    """
    apply = optimizer.apply

    def apply_means(grads: list, trainable_variables: list | None = None) -> None:
        apply(mean_gradients(grads, compression), trainable_variables)

    optimizer.apply = apply_means


def mean_gradients(gradients: list, compression: Any) -> list:
    """Average the gradients in one allreduce. The gradient of an unused weight stays None."""
    present = [gradient for gradient in gradients if gradient is not None]
    means = iter(hvd.grouped_allreduce(present, compression=compression))  # mark: allreduce
    return [None if gradient is None else next(means) for gradient in gradients]


def pin_device(no_cuda: bool) -> int | None:
    """Make only this rank's GPU visible to TensorFlow. Return its index, or None for the CPU."""
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not no_cuda else []
    gpu = choose_gpu(len(gpus), hvd.local_rank())
    if gpu is None:
        tf.config.set_visible_devices([], "GPU")
    else:
        tf.config.set_visible_devices(gpus[gpu], "GPU")
        tf.config.experimental.set_memory_growth(gpus[gpu], True)
    return gpu


class Rates:
    """Applies the script's learning rate schedule on top of the optimizer's own learning rate.

    The schedule is applied for one step at a time. Between steps, the optimizer holds only the
    learning rate that you, a scheduler or a callback have set.
    """

    def __init__(self, optimizer: keras.Optimizer, peak: float):
        self.optimizer = optimizer
        self.inner = getattr(optimizer, "inner_optimizer", optimizer)  # unwrap a loss scaler
        self.optimizer_name = type(self.inner).__name__
        self.momentum_rate = 0.0  # the learning rate that SGD's momentum buffers are scaled by
        self.first = float(optimizer.learning_rate)
        self.peak = float(np.float32(peak))  # schedule / peak scales each step
        self.is_settable = isinstance(optimizer.learning_rate, keras.Variable)
        if not self.is_settable:
            log("The optimizer has its own schedule, which replaces the script's and the warm-up.")

    def apply(self, rate: float) -> None:
        self.own = self.used = float(self.optimizer.learning_rate)
        if self.is_settable:
            self.used = float(np.float32(self.own / self.peak * rate))
        if self.used != self.own:
            self.optimizer.learning_rate = self.used
        self.correct_momentum()

    def correct_momentum(self) -> None:
        """Keras's SGD keeps the learning rate inside its momentum, so rescale that on a change."""
        has_momentum = isinstance(self.inner, keras.optimizers.SGD) and self.inner.momentum
        if has_momentum and self.momentum_rate not in (0, self.used):
            self.scale_momentum(tf.constant(self.used / self.momentum_rate))
        self.momentum_rate = self.used

    @tf.function
    def scale_momentum(self, factor: tf.Tensor) -> None:
        for momentum in self.inner.momentums:
            momentum.assign(momentum * tf.cast(factor, momentum.dtype))

    def restore(self) -> None:
        if self.used != self.own:
            self.optimizer.learning_rate = self.own

    def state_dict(self) -> dict:
        """Save the learning rate relative to its start, so a new --lr applies after a resume."""
        share = float(self.optimizer.learning_rate) / self.first if self.is_settable else 1
        return {
            "optimizer": self.optimizer_name,
            "share": share,
            "momentum_rate": self.momentum_rate,
        }

    def load_state_dict(self, state: dict | None) -> None:
        if state:
            check_same_optimizer(state["optimizer"], self.optimizer_name)
            self.momentum_rate = state.get("momentum_rate", 0.0)
        if self.is_settable:
            share = state["share"] if state else 1
            self.optimizer.learning_rate = self.first * share


class Callbacks(keras.callbacks.Callback):
    """Wraps your callbacks: only rank 0 writes, all ranks stop together, and state is resumed."""

    WRITERS = (
        keras.callbacks.ModelCheckpoint,
        keras.callbacks.TensorBoard,
        keras.callbacks.CSVLogger,
        keras.callbacks.ProgbarLogger,
        keras.callbacks.RemoteMonitor,
    )
    MEMORY = ("best", "best_epoch", "wait", "cooldown_counter")  # callback state to checkpoint

    def __init__(self, yours: Iterable[keras.callbacks.Callback]):
        super().__init__()
        self.by_name = {}
        self.remembered: dict = {}
        self.wants_to_stop = False
        for position, callback in enumerate(yours):
            if hvd.rank() != 0 and isinstance(callback, self.WRITERS):
                continue
            metric = getattr(callback, "monitor", "")
            if getattr(callback, "mode", None) == "auto":  # Keras cannot infer it for these
                if metric in ("val_accuracy", "val_top5"):
                    callback.mode = "max"
                elif metric == "train_loss":
                    callback.mode = "min"
            self.by_name[f"{position} {type(callback).__name__} {metric}"] = callback

    def between(self, first: Any, last: Any) -> list[keras.callbacks.Callback]:
        return [first, *self.by_name.values(), self, last]

    def on_train_begin(self, logs: dict) -> None:
        """Restore the saved state here, because the callbacks have just reset themselves."""
        for name, callback in self.by_name.items():
            vars(callback).update(self.remembered.get(name, {}))

    def on_train_batch_end(self, step: int, logs: dict) -> None:
        """Horovod: delay a stop until the epoch ends. One rank stopping alone would deadlock."""
        if self.model.stop_training:
            self.wants_to_stop = True
            self.model.stop_training = False

    def on_epoch_end(self, epoch: int, logs: dict) -> None:
        votes = hvd.allgather_object(self.wants_to_stop or bool(self.model.stop_training))
        self.model.stop_training = any(votes)

    def state_dict(self) -> dict:
        state: dict = {}
        for name, callback in self.by_name.items():
            values = {key: getattr(callback, key, None) for key in self.MEMORY}
            state[name] = {
                key: value for key, value in values.items() if type(value) in (int, float)
            }
        return state

    def load_state_dict(self, state: dict | None) -> None:
        self.remembered = state or {}


def check_logits(model: keras.Model) -> None:
    """Reject a final softmax. It would train correctly, but give a wrong validation loss."""
    settings = model.loss.get_config() if isinstance(model.loss, keras.Loss) else {}
    if not settings.get("from_logits") or not model.layers:
        return
    last = model.layers[-1]
    has_softmax = getattr(last, "activation", None) is keras.activations.softmax
    if has_softmax or isinstance(last, keras.layers.Softmax):
        sys.exit(
            "The model ends in a softmax, and the loss applies another. Remove it from the model."
        )


def share_metrics(logs: dict, metrics: dict) -> None:
    """Horovod: give the callbacks the global metrics, so that all ranks make the same decisions."""
    logs.update(metrics)
    logs["loss"] = metrics["train_loss"]
    del logs["epoch"]  # ModelCheckpoint puts the epoch into its file name by itself


def model_variables(model: keras.Model) -> list[tf.Variable]:
    """Weights and optimizer state, as the TensorFlow variables that stock Horovod requires."""
    return [variable.value for variable in model.weights + model.optimizer.variables]


def average_statistics(model: keras.Model) -> None:
    """Horovod: BatchNorm's running statistics have no gradients, so they need their own average."""
    for index, statistic in enumerate(model.non_trainable_weights):
        if statistic.name in ("moving_mean", "moving_variance"):
            statistic.assign(hvd.allreduce(statistic.value, name=f"statistic{index}"))


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(tf.constant(values), op=hvd.Sum, name="metrics").numpy().tolist()


def seed_epoch(model: keras.Model, seed: int, epoch: int) -> None:
    """Seed dropout and the other random layers, so that a resumed run draws the same numbers."""
    generators = [variable for variable in model.variables if "seed_generator" in variable.path]
    for index, generator in enumerate(generators):
        counter = index << 20  # far apart, so that each layer draws different numbers
        generator.assign([rank_seed(seed, epoch), counter])


class WeightsInMemory(io.BytesIO):
    """An in-memory weights file. HDF5 prints tracebacks and may crash if it meets a full disk."""

    def __init__(self, model: keras.Model):
        model.save_weights(self)

    def __str__(self) -> str:
        return "memory.weights.h5"  # Keras picks the format from the file name


def write_keras(model: keras.Model, run: dict, path: Path) -> None:
    """Write a standard Keras weights file, with optimizer state, and `run` as an attribute."""
    check_no_nan(weight.numpy() for weight in model.trainable_weights)
    weights = WeightsInMemory(model)
    with h5py.File(weights, "a") as file:
        file.attrs["run"] = json.dumps({"format": FORMAT, **run})
    path.write_bytes(weights.getbuffer())


def read_model(path: Path) -> dict:
    """Read a checkpoint's run metadata. A plain Keras weights file has none."""
    check_file(path)
    if path.suffix != ".h5" and not h5py.is_hdf5(path):
        return {}
    with h5py.File(path) as file:
        return check_format(json.loads(file.attrs.get("run", "{}")))


def load_checkpoint(model: keras.Model, path: Path) -> dict:
    saved = read_model(path)
    check_resumable(path, saved)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns when it skips some state
        model.load_weights(path)
    return saved


if __name__ == "__main__":
    main()

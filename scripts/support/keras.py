"""What the Keras scripts share."""

CHECKPOINT = "checkpoint.weights.h5"


def average_gradients(optimizer: keras.Optimizer, compression: Any) -> None:
    """Under Keras 3, a stock hvd.DistributedOptimizer averages nothing. This does, on any build.

    The optimizer keeps its class, so a model that is saved with it opens in plain Keras.
    """
    apply = optimizer.apply

    def apply_means(grads: list, trainable_variables: list | None = None) -> None:
        apply(mean_gradients(grads, compression), trainable_variables)

    optimizer.apply = apply_means


def mean_gradients(gradients: list, compression: Any) -> list:
    """In one allreduce. A weight that the loss does not depend on has None for its gradient."""
    present = [gradient for gradient in gradients if gradient is not None]
    means = iter(hvd.grouped_allreduce(present, compression=compression))  # mark: allreduce
    return [None if gradient is None else next(means) for gradient in gradients]


@keras.saving.register_keras_serializable()
class DistributedSGD(keras.optimizers.SGD):
    """An SGD that averages by itself. A model that was saved with it needs this class to open."""

    compression = hvd.Compression.none

    def apply(self, grads: list, trainable_variables: list | None = None) -> None:
        super().apply(mean_gradients(grads, self.compression), trainable_variables)


def pin_device(no_cuda: bool) -> int | None:
    """Show TensorFlow only this rank's GPU. Returns its number, or None for the CPU."""
    gpus = tf.config.list_physical_devices("GPU") if hvd.cuda_built() and not no_cuda else []
    gpu = choose_gpu(len(gpus), hvd.local_rank())
    if gpu is None:
        tf.config.set_visible_devices([], "GPU")
    else:
        tf.config.set_visible_devices(gpus[gpu], "GPU")
        tf.config.experimental.set_memory_growth(gpus[gpu], True)
    return gpu


class Rates:
    """Lays the script's schedule over the optimizer's own rate, for one step at a time.

    Between steps the optimizer holds only what you or a callback put there.
    """

    def __init__(self, optimizer: keras.Optimizer, peak: float | None = None):
        self.optimizer = optimizer
        self.optimizer_name = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
        self.first = float(optimizer.learning_rate)
        self.peak = float(np.float32(peak or self.first))  # here the schedule changes nothing
        self.is_settable = isinstance(optimizer.learning_rate, keras.Variable)
        if not self.is_settable:
            log("The optimizer has its own schedule, which replaces ours and the warm-up.")

    def apply(self, rate: float) -> None:
        self.own = self.used = float(self.optimizer.learning_rate)
        if self.is_settable:
            self.used = float(np.float32(self.own / self.peak * rate))
        if self.used != self.own:
            self.optimizer.learning_rate = self.used

    def restore(self) -> None:
        if self.used != self.own:
            self.optimizer.learning_rate = self.own

    def state_dict(self) -> dict:
        """The rate as a share of the first, so that another --lr counts after a resume."""
        share = float(self.optimizer.learning_rate) / self.first if self.is_settable else 1
        return {"optimizer": self.optimizer_name, "share": share}

    def load_state_dict(self, state: dict | None) -> None:
        if state:
            check_same_optimizer(state["optimizer"], self.optimizer_name)
        if self.is_settable:
            share = state["share"] if state else 1
            self.optimizer.learning_rate = self.first * share


class Callbacks(keras.callbacks.Callback):
    """Looks after your callbacks: rank 0 alone writes, all stop together, and a resume goes on."""

    WRITERS = (
        keras.callbacks.ModelCheckpoint,
        keras.callbacks.TensorBoard,
        keras.callbacks.CSVLogger,
        keras.callbacks.ProgbarLogger,
        keras.callbacks.RemoteMonitor,
    )
    MEMORY = ("best", "best_epoch", "wait", "cooldown_counter")  # of those that watch a metric

    def __init__(self, yours: Iterable[keras.callbacks.Callback] = ()):
        super().__init__()
        self.by_name = {}
        self.remembered: dict = {}
        self.wants_to_stop = False
        for position, callback in enumerate(yours):
            if hvd.rank() != 0 and isinstance(callback, self.WRITERS):
                continue
            metric = getattr(callback, "monitor", "")
            if getattr(callback, "mode", None) == "auto":  # Keras knows only compiled metrics
                if metric in ("val_accuracy", "val_top5"):
                    callback.mode = "max"
                elif metric == "train_loss":
                    callback.mode = "min"
            self.by_name[f"{position} {type(callback).__name__} {metric}"] = callback

    def between(self, first: Any, last: Any) -> list[keras.callbacks.Callback]:
        return [first, *self.by_name.values(), self, last]

    def on_train_begin(self, logs: dict) -> None:
        """Now, as your callbacks have just reset themselves."""
        for name, callback in self.by_name.items():
            vars(callback).update(self.remembered.get(name, {}))

    def on_train_batch_end(self, step: int, logs: dict) -> None:
        """Horovod: a rank that stopped alone in mid-epoch would leave the others waiting."""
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
    """Keras would train such a model rightly, and the validation loss would be wrong."""
    settings = model.loss.get_config() if isinstance(model.loss, keras.Loss) else {}
    if not settings.get("from_logits") or not model.layers:
        return
    last = model.layers[-1]
    has_softmax = getattr(last, "activation", None) is keras.activations.softmax
    if has_softmax or isinstance(last, keras.layers.Softmax):
        sys.exit(
            "The model ends in a softmax, and the loss applies another. Leave the model's out."
        )


def share_metrics(logs: dict, metrics: dict) -> None:
    """Horovod: callbacks must decide on figures that all ranks share."""
    logs.update(metrics)
    logs["loss"] = metrics["train_loss"]
    del logs["epoch"]  # ModelCheckpoint fills that into a file's name by itself


def model_variables(model: keras.Model) -> list[tf.Variable]:
    """Weights and optimizer state. A stock Horovod wants TensorFlow's variables, not Keras's."""
    return [variable.value for variable in model.weights + model.optimizer.variables]


def average_statistics(model: keras.Model) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    for index, statistic in enumerate(model.non_trainable_weights):
        if statistic.name in ("moving_mean", "moving_variance"):
            statistic.assign(hvd.allreduce(statistic.value, name=f"statistic{index}"))


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(tf.constant(values), op=hvd.Sum, name="metrics").numpy().tolist()


def seed_epoch(model: keras.Model, seed: int, epoch: int) -> None:
    """So that dropout and the other random layers draw the same numbers after a resume."""
    generators = [variable for variable in model.variables if "seed_generator" in variable.path]
    for index, generator in enumerate(generators):
        counter = index << 20  # far apart, so that no two layers draw alike
        generator.assign([rank_seed(seed, epoch), counter])


class WeightsInMemory(io.BytesIO):
    """On a full disk, HDF5 prints tracebacks and may crash. So it writes here, and Python saves."""

    def __init__(self, model: keras.Model):
        model.save_weights(self)

    def __str__(self) -> str:
        return "memory.weights.h5"  # Keras goes by the name


def write_keras(model: keras.Model, run: dict, path: Path) -> None:
    """Keras's own file of weights and optimizer state, with `run` as an attribute."""
    weights = WeightsInMemory(model)
    with h5py.File(weights, "a") as file:
        file.attrs["run"] = json.dumps({"format": FORMAT, **run})
    path.write_bytes(weights.getbuffer())


def read_model(path: Path) -> dict:
    """What a checkpoint says of its run. Keras's own files of weights say nothing."""
    check_file(path)
    if path.suffix != ".h5" and not h5py.is_hdf5(path):
        return {}
    with h5py.File(path) as file:
        return check_format(json.loads(file.attrs.get("run", "{}")))


def load_checkpoint(model: keras.Model, path: Path) -> dict:
    saved = read_model(path)
    check_resumable(path, saved)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns of state that it drops
        model.load_weights(path)
    return saved


if __name__ == "__main__":
    main()

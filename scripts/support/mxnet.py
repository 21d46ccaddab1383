"""What the Gluon and Module scripts share."""

CHECKPOINT = "checkpoint.params"


class Rates:
    """Applies the script's learning rate schedule on top of the optimizer's own learning rate.

    The schedule is applied for one step at a time. Between steps, the optimizer holds only the
    learning rate that you, a scheduler or a callback have set.
    """

    def __init__(self, optimizer: Optimizer, peak: float):
        self.optimizer = getattr(optimizer, "_optimizer", optimizer)  # inside Horovod's wrapper
        self.first = self.optimizer.learning_rate
        self.peak = peak  # schedule / peak scales each step
        self.momentum_rate = 0.0  # the learning rate that SGD's momentum buffers are scaled by

    def apply(self, rate: float) -> None:
        self.own = self.optimizer.lr
        self.scheduler = self.optimizer.lr_scheduler
        if self.scheduler is None:
            self.optimizer.lr = self.own / self.peak * rate
        else:
            self.optimizer.lr_scheduler = lambda step: self.scheduler(step) / self.peak * rate
        self.applied = self.optimizer.lr
        self.correct_momentum()

    def correct_momentum(self) -> None:
        """MXNet's SGD keeps the learning rate inside its momentum, so rescale that on a change."""
        self.own_momentum = None
        if isinstance(self.optimizer, mx.optimizer.SGD):
            scheduler = self.optimizer.lr_scheduler
            rate = scheduler(self.optimizer.num_update + 1) if scheduler else self.optimizer.lr
            self.own_momentum = self.optimizer.momentum
            if self.momentum_rate:
                self.optimizer.momentum *= rate / self.momentum_rate
            self.momentum_rate = rate

    def restore(self) -> None:
        if self.optimizer.lr != self.applied:
            sys.exit("A learning rate set before rates.restore() would be lost. Set it afterwards.")
        self.used = self.optimizer.learning_rate
        self.optimizer.lr = self.own
        self.optimizer.lr_scheduler = self.scheduler
        if self.own_momentum is not None:
            self.optimizer.momentum = self.own_momentum

    def state_dict(self) -> dict:
        """Save the learning rate relative to its start, so a new --lr applies after a resume."""
        has_scheduler = self.optimizer.lr_scheduler is not None  # it depends only on the step count
        share = 1 if has_scheduler else self.optimizer.lr / self.first
        return {
            "optimizer": type(self.optimizer).__name__,
            "share": share,
            "momentum_rate": self.momentum_rate,
        }

    def load_state_dict(self, state: dict | None) -> None:
        if not state:
            return
        check_same_optimizer(state["optimizer"], type(self.optimizer).__name__)
        self.momentum_rate = state.get("momentum_rate", 0.0)
        if self.optimizer.lr_scheduler is None:
            self.optimizer.lr = self.first * state["share"]


def sum_over_ranks(values: np.ndarray) -> list[float]:
    sums = hvd.allreduce(mx.nd.array(values, dtype="float64"), op=hvd.Sum, name="metrics")
    return sums.asnumpy().tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """Seed dropout and augmentation, so that a resumed run draws the same numbers."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    mx.random.seed(epoch_seed)


def optimizer_arrays(updater: Any, index: int, name: str, weight: NDArray) -> dict[str, NDArray]:
    """The optimizer's state for one weight, by name."""
    if index not in updater.states:  # MXNet would not create it until the first step
        updater.states[index] = updater.optimizer.create_state(index, weight)
        updater.states_synced[index] = True
    slots = updater.states[index]
    if not isinstance(slots, tuple):
        slots = (slots,)
    return {f"{name}:{slot}": array for slot, array in enumerate(slots) if array is not None}


def write_mxnet(save: Callable[[str], None], path: Path) -> None:
    """Save the file and read it back, because MXNet may truncate it silently on a full disk."""
    with contextlib.suppress(mx.MXNetError):
        save(str(path))
        mx.nd.load(str(path))
        return
    with path.open("ab") as file:  # MXNet hides the cause, so provoke the system's own error
        file.write(bytes(2**16))
    raise OSError("MXNet wrote only a part of it")


def write_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    """Write an mx.nd.save file that also holds `run`, as an array of JSON bytes."""
    check_no_nan(array.asnumpy() for array in state.values())
    text = json.dumps({"format": FORMAT, **run}).encode()
    arrays = {"run": mx.nd.array(np.frombuffer(text, np.uint8), dtype="uint8"), **state}
    save = partial(mx.nd.save, data=arrays)
    write_safely(folder / CHECKPOINT, partial(write_mxnet, save), checksum=True)


def read_model(path: Path) -> dict:
    """Read a checkpoint, or a Gluon or Module .params file. Loading these cannot run code."""
    check_file(path)
    try:
        arrays = mx.nd.load_frombuffer(path.read_bytes())
    except mx.MXNetError:
        raise ValueError("it is truncated, or is not a .params file") from None
    run = json.loads(arrays.pop("run").asnumpy().tobytes()) if "run" in arrays else {}
    model = {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}
    return check_format({**run, "model": model})


def shapes(arrays: dict[str, NDArray]) -> dict[str, tuple]:
    return {name: array.shape for name, array in arrays.items()}


def load_checkpoint(state: dict[str, NDArray], path: Path) -> dict:
    saved = read_model(path)
    check_resumable(path, saved)
    arrays = saved.pop("model")
    if shapes(arrays) != shapes(state):
        raise ValueError("it was saved with a different model, optimizer or --momentum")
    for name, array in arrays.items():
        array.copyto(state[name])
    return saved


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet is asynchronous: without this wait, a late error exits with 0

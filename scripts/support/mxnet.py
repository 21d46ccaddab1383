"""What the Gluon and Module scripts share."""

CHECKPOINT = "checkpoint.params"


def ranks_on_this_host() -> int:
    """As the launcher says it. Slurm writes such as 4(x2)."""
    names = (
        "HOROVOD_LOCAL_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS SLURM_STEP_TASKS_PER_NODE"
    )
    for name in names.split():
        if os.getenv(name):
            return int(re.split(r"\D", os.environ[name])[0])
    return 1


class Rates:
    """Lays the script's schedule over the optimizer's own rate, for one step at a time.

    Between steps the optimizer holds only what you put there, such as an lr_scheduler.
    """

    def __init__(self, optimizer: Optimizer, peak: float | None = None):
        self.optimizer = getattr(optimizer, "_optimizer", optimizer)  # inside Horovod's wrapper
        self.first = self.optimizer.learning_rate
        self.peak = peak or self.first  # here the schedule changes nothing

    def apply(self, rate: float) -> None:
        self.own = self.optimizer.lr
        self.scheduler = self.optimizer.lr_scheduler
        if self.scheduler is None:
            self.optimizer.lr = self.own / self.peak * rate
        else:
            self.optimizer.lr_scheduler = lambda step: self.scheduler(step) / self.peak * rate
        self.applied = self.optimizer.lr

    def restore(self) -> None:
        if self.optimizer.lr != self.applied:
            sys.exit("A rate that is set before rates.restore() would be lost. Set it after that.")
        self.used = self.optimizer.learning_rate
        self.optimizer.lr = self.own
        self.optimizer.lr_scheduler = self.scheduler

    def state_dict(self) -> dict:
        """The rate as a share of the first, so that another --lr counts after a resume."""
        has_scheduler = self.optimizer.lr_scheduler is not None  # which goes by the steps alone
        share = 1 if has_scheduler else self.optimizer.lr / self.first
        return {"optimizer": type(self.optimizer).__name__, "share": share}

    def load_state_dict(self, state: dict | None) -> None:
        if not state:
            return
        check_same_optimizer(state["optimizer"], type(self.optimizer).__name__)
        if self.optimizer.lr_scheduler is None:
            self.optimizer.lr = self.first * state["share"]


def sum_over_ranks(values: np.ndarray) -> list[float]:
    sums = hvd.allreduce(mx.nd.array(values, dtype="float64"), op=hvd.Sum, name="metrics")
    return sums.asnumpy().tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """So that dropout and augmentation draw the same numbers after a resume."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    mx.random.seed(epoch_seed)


def optimizer_arrays(updater: Any, index: int, name: str, weight: NDArray) -> dict[str, NDArray]:
    """The optimizer's state for one weight, by name."""
    if index not in updater.states:  # MXNet would make it only at the first step
        updater.states[index] = updater.optimizer.create_state(index, weight)
        updater.states_synced[index] = True
    slots = updater.states[index]
    if not isinstance(slots, tuple):
        slots = (slots,)
    return {f"{name}:{slot}": array for slot, array in enumerate(slots) if array is not None}


def write_mxnet(save: Callable[[str], None], path: Path) -> None:
    """On a full disk, MXNet may cut the file off and say nothing. So read it back."""
    with contextlib.suppress(mx.MXNetError):
        save(str(path))
        mx.nd.load(str(path))
        return
    with path.open("ab") as file:  # MXNet does not tell the cause, and the system may
        file.write(bytes(2**16))
    raise OSError("MXNet wrote only a part of it")


def write_checkpoint(folder: Path, state: dict[str, NDArray], run: dict) -> None:
    """A file of mx.nd.save, with `run` as the bytes of its JSON."""
    text = json.dumps({"format": FORMAT, **run}).encode()
    arrays = {"run": mx.nd.array(np.frombuffer(text, np.uint8), dtype="uint8"), **state}
    save = partial(mx.nd.save, data=arrays)
    write_safely(folder / CHECKPOINT, partial(write_mxnet, save), checksum=True)


def read_model(path: Path) -> dict:
    """A checkpoint, or a .params file of Gluon or Module. None of them can run code."""
    check_file(path)
    try:
        arrays = mx.nd.load_frombuffer(path.read_bytes())
    except mx.MXNetError:
        raise ValueError("it is cut off, or is no .params file") from None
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
        raise ValueError("it is of another model or optimizer, or of another --momentum")
    for name, array in arrays.items():
        array.copyto(state[name])
    return saved


if __name__ == "__main__":
    try:
        main()
    finally:
        mx.nd.waitall()  # MXNet works in the background, and an error at exit leaves the status 0

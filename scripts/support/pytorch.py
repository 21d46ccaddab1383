"""What the PyTorch scripts share."""

CHECKPOINT = "checkpoint.pt"


@contextlib.contextmanager
def averaged_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Horovod: wait for the allreduce. On a stock build, it runs on after backward() returns."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
        with optimizer.skip_synchronize():  # or step() would average once more
            yield
    else:  # an optimizer that is not Horovod's
        yield


class Rates:
    """Lays the script's schedule over the optimizer's own rates, for one step at a time.

    Between steps the optimizer holds only what you or a scheduler put there.
    """

    def __init__(self, optimizer: Optimizer, peak: float | None = None, scheduler: Any = None):
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.scheduler_steps = 0
        self.is_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        self.peak = peak or optimizer.param_groups[0]["lr"]  # here the schedule changes nothing
        self.first = self.group_rates()
        self.own: list[float] = []  # while the schedule's rates are in their place
        optimizer.register_step_post_hook(lambda *_: self.restore())

    def group_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def apply(self, rate: float) -> None:
        """Until the optimizer has stepped."""
        self.restore()
        self.own = self.group_rates()
        self.by_group = [own / self.peak * rate for own in self.own]
        self.used = self.by_group[0]
        for group, scaled in zip(self.optimizer.param_groups, self.by_group):
            group["lr"] = scaled

    def restore(self) -> None:
        for group, own in zip(self.optimizer.param_groups, self.own):
            group["lr"] = own
        self.own = []

    def group_metrics(self) -> dict:
        """The last step's rates, if they were not all the same."""
        if len(set(self.by_group)) == 1:
            return {}
        return {"lr_by_group": [float(f"{rate:.7g}") for rate in self.by_group]}

    def step_scheduler(self, val_loss: float | None = None) -> None:
        self.scheduler_steps += 1
        if self.is_plateau:
            self.scheduler.step(val_loss)
        elif self.scheduler:
            self.scheduler.step()

    def optimizer_name(self) -> str:
        """Of PyTorch's own class, below any wrapper."""
        classes = type(self.optimizer).__mro__
        return next(each.__name__ for each in classes if each.__module__.startswith("torch."))

    def state_dict(self) -> dict:
        """Nothing in it is an absolute rate, so that new flags count after a resume."""
        rates = zip(self.group_rates(), self.first)
        plateau = ("best", "num_bad_epochs", "cooldown_counter") if self.is_plateau else ()
        was_scheduled = "initial_lr" in self.optimizer.param_groups[0]
        return {
            "optimizer": self.optimizer_name(),
            "shares": [now / first if first else 1 for now, first in rates],
            "scheduler": type(self.scheduler).__name__,
            "scheduler_steps": getattr(self.scheduler, "last_epoch", self.scheduler_steps),
            "plateau": {name: getattr(self.scheduler, name) for name in plateau},
            "has_unknown_scheduler": was_scheduled and not self.scheduler,
        }

    def load_state_dict(self, state: dict | None) -> None:
        if not state:
            return
        check_same_optimizer(state["optimizer"], self.optimizer_name())
        if state["has_unknown_scheduler"]:
            log("A scheduler that build_scheduler does not return counts from 0 after a resume.")
        if state["scheduler"] != type(self.scheduler).__name__:
            log("The scheduler is not the checkpoint's, so the rates start afresh.")
        elif self.scheduler and not self.is_plateau:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped
                for _ in range(state["scheduler_steps"]):
                    self.step_scheduler()
        else:
            for group, share in zip(self.optimizer.param_groups, state["shares"]):
                group["lr"] *= share
            for name, value in state["plateau"].items():
                setattr(self.scheduler, name, value)


def restore_optimizer(optimizer: Optimizer, state: dict | None) -> None:
    """A stock hvd.broadcast_optimizer_state takes a stray step, so the state comes as an object."""
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All weights and buffers, in a form that a stock Horovod can send. They share its memory."""
    tensors = dict(model.named_buffers()) | model.state_dict()
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            tensors[name] = tensor.view(torch.uint8)
    return tensors


def average_statistics(model: nn.Module) -> None:
    """Horovod: BatchNorm's statistics have no gradients, so nothing else keeps them equal."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            hvd.allreduce_(buffer, name=name)


def sum_over_ranks(values: np.ndarray) -> list[float]:
    return hvd.allreduce(torch.from_numpy(values), op=hvd.Sum, name="metrics").tolist()


def seed_epoch(seed: int, epoch: int) -> None:
    """So that dropout and augmentation draw the same numbers after a resume."""
    epoch_seed = rank_seed(seed, epoch)
    random.seed(epoch_seed)
    np.random.seed(epoch_seed)
    torch.manual_seed(epoch_seed)


def write_torch(content: dict, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch.save hides why a write failed
        torch.save(content, file)


def read_torch(path: Path) -> Any:
    """Tensors and plain values, and the harmless objects that people save beside them."""
    check_file(path)
    if hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):  # from PyTorch 2.6
        make_scalar = np.float64(0).__reduce__()[0]
        number_types = [type(np.dtype(code)) for code in "?ilefd"]
        harmless = [Namespace, torch.torch_version.TorchVersion, np.dtype, *number_types]
        harmless += [(make_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
        harmless += [(PosixPath, f"{home}.PosixPath") for home in ("pathlib", "pathlib._local")]
        torch.serialization.add_safe_globals(harmless)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it is not a file of tensors and plain values, and loading it could run code. "
            "Save model.state_dict() alone"
        ) from None


if __name__ == "__main__":
    try:
        main()
    except HorovodInternalError as error:  # a traceback from each rank would bury the cause
        sys.exit(f"Look for another rank's message. {error}")

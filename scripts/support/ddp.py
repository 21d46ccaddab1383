"""The DistributedDataParallel versions of the helpers that call Horovod."""

LAUNCHER_SIZES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def gather(item: object) -> list:
    items = [None] * SIZE
    dist.all_gather_object(items, item)
    return items


def broadcast_object(item: Any, root_rank: int, name: str) -> Any:
    """PyTorch matches collectives by their order, so it has no use for `name`."""
    box = [item]
    dist.broadcast_object_list(box, src=root_rank)
    return box[0]


def sum_over_ranks(values: np.ndarray) -> list[float]:
    sums = torch.tensor(values)
    dist.all_reduce(sums)
    return sums.tolist()


def average_statistics(model: nn.Module) -> None:
    """DDP: BatchNorm's running statistics have no gradients, so they need their own average."""
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            dist.all_reduce(buffer)
            buffer /= SIZE


def log_devices(samples: str, gpu: int | None, threads: int, no_cuda: bool) -> None:
    device = "CPU" if gpu is None else "GPU"
    log(f"{samples}; {SIZE} rank(s) on {device}, {threads} thread(s) each")
    if gpu is None and not no_cuda:
        log("Using the CPU: no GPU was found.")


def check_size() -> None:
    started = max(int(os.getenv(name) or 1) for name in LAUNCHER_SIZES)
    if started > 1 and SIZE == 1:
        sys.exit(f"{started} processes were started, but PyTorch sees 1. Launch with torchrun.")


if __name__ == "__main__":
    main()

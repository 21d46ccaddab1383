"""For PyTorch's ImageNet script."""

# The keys under which training scripts commonly save the weights.
MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")

# The prefixes that DataParallel, torch.compile and a LightningModule add to weight names.
WRAPPERS = ("module.", "_orig_mod.", "model.")

# The heads that googlenet and inception_v3 use only in training. build_model leaves them out.
EXTRA_HEADS = ("aux1.", "aux2.", "AuxLogits.")


def save_checkpoint(folder: Path, state: dict, run: dict) -> None:
    content = {"format": FORMAT, **run, **state}
    write_safely(folder / CHECKPOINT, partial(write_torch, content), checksum=True)


class TensorUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and can call nothing else."""

    ALLOWED = (
        "argparse.Namespace",
        "collections.OrderedDict",
        "torch._utils._rebuild_parameter",
        "torch._utils._rebuild_tensor",
        "torch._utils._rebuild_tensor_v2",
        "torch.nn.parameter.Parameter",
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.ALLOWED:
            raise ValueError(f"loading its {name} could run code. Save model.state_dict() alone")
        return super().find_class(module, name)


def read_old_torch(path: Path) -> Any:
    """Read the format from before PyTorch 1.6, which many published weights have."""
    check_file(path)
    # Recent releases refuse this format under weights_only, so we restrict the unpickler ourselves.
    restricted = ModuleType("restricted_pickle")
    vars(restricted).update(
        Unpickler=TensorUnpickler,
        load=lambda file, **options: TensorUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)


def read_model(path: Path) -> dict:
    """Read a checkpoint, a state dict or a safetensors file. Loading these cannot run code."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        check_file(path)
        return {"model": load_file(path)}
    saved = read_torch(path) if zipfile.is_zipfile(path) else read_old_torch(path)
    if not isinstance(saved, dict):
        raise ValueError(f"it holds a {type(saved).__name__}, and not a state dict")
    if {"format", "metrics", "model"} <= saved.keys():
        return {"transform_input": False} | check_format(saved)  # not every checkpoint records it
    keys = [key for key in MODEL_KEYS if isinstance(saved.get(key), dict)]
    weights = saved[keys[0]] if keys else saved
    if not any(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f"it has no weights at the top level or under {', '.join(MODEL_KEYS)}")
    return {"model": weights, "classes": saved.get("classes")}


def unwrapped(weights: dict, own_names: Iterable[str]) -> dict[str, Tensor]:
    """Strip the wrappers' prefixes from the tensors' names."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    for wrapper in WRAPPERS:
        is_ours = any(name.startswith(wrapper) for name in own_names)
        inside = [name for name in tensors if name.startswith(wrapper)]
        if inside and not is_ours:
            return unwrapped({name[len(wrapper) :]: tensors[name] for name in inside}, own_names)
    return {name.replace("._orig_mod.", "."): tensor for name, tensor in tensors.items()}


def load_weights(model: nn.Module, classes: int, args: Namespace) -> None:
    own = model.state_dict()
    content = read_model(args.weights)
    restore_input_scaling(model, content)
    saved = {}
    for name, tensor in unwrapped(content["model"], own).items():
        if name in own:
            saved[name] = tensor
        elif not name.startswith(EXTRA_HEADS):
            # The published DenseNets say norm.1 and conv.1 where the model says norm1 and conv1.
            saved[re.sub(r"(denselayer\d+\.(norm|conv))\.", r"\1", name)] = tensor
    # BatchNorm's counters have no dimensions, and older files lack them.
    ours = {name: tensor.shape for name, tensor in own.items() if tensor.ndim}
    theirs = {name: tensor.shape for name, tensor in saved.items() if tensor.ndim}
    names = fitting(ours, theirs, classes, args)
    model.load_state_dict({name: saved[name] for name in names}, strict=False)


def load_checkpoint(model: nn.Module, path: Path) -> dict:
    saved = read_model(path)
    model.load_state_dict(saved.pop("model"))
    restore_input_scaling(model, saved)
    return saved


def restore_input_scaling(model: nn.Module, saved: dict) -> None:
    """googlenet and inception_v3 must scale their input as they did when they were trained."""
    if hasattr(model, "transform_input") and "transform_input" in saved:
        model.transform_input = saved["transform_input"]


def share_input_scaling(model: nn.Module) -> None:
    """Horovod: only rank 0 has read the file, and this setting is not among the weights."""
    if hasattr(model, "transform_input"):
        model.transform_input = hvd.broadcast_object(model.transform_input, name="scaling")


@cache
def pixel_statistics(device: torch.device) -> tuple[Tensor, Tensor]:
    """The mean and deviation, cached on the device. torchvision's normalize syncs at every call."""
    mean = torch.tensor(MEAN, device=device).view(3, 1, 1)
    deviation = torch.tensor(DEVIATION, device=device).view(3, 1, 1)
    return mean, deviation


def way_to_start_workers() -> BaseContext:
    """Horovod: under MPI on InfiniBand, forking can corrupt memory, so use a fork server there."""
    if not hvd.mpi_enabled():
        return multiprocessing.get_context("fork")
    multiprocessing.set_forkserver_preload(["torchvision", "horovod.torch"])
    return multiprocessing.get_context("forkserver")


def check_shared_memory(args: Namespace) -> None:
    """Workers pass their batches through /dev/shm, and die with a bus error when it is full."""
    images = max(args.batch_size * args.batches_per_allreduce, args.val_batch_size)
    batches = 2 * args.workers + 1 if args.workers else 0  # each prefetches two; one is in use
    needed = hvd.local_size() * batches * images * args.image_size**2 * 3
    mine = (needed // 10**6, shutil.disk_usage("/dev/shm").free // 10**6)
    for needed_mb, free_mb in hvd.allgather_object(mine):
        if needed_mb > free_mb:
            sys.exit(
                f"The workers need {needed_mb} MB in /dev/shm, which has {free_mb} MB free. "
                "Give Docker --shm-size or --ipc=host, or lower --workers (0 needs no /dev/shm)."
            )

"""What the MNIST scripts share."""

CLASSES = 10


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


Data = list[Split]  # the training split and the validation split

MAX_SAMPLES = 1_000_000


def load_mnist(folder: Path) -> Data:
    """The training and validation splits. Every rank must load the same samples, in one order."""
    training = read_split(folder, "train")
    validation = read_split(folder, "t10k")
    mean = training.images.mean()
    deviation = training.images.std()
    return [
        Split((training.images - mean) / deviation, training.labels),
        Split((validation.images - mean) / deviation, validation.labels),
    ]


def learning_rate(start: float, peak: float, warmup_epochs: float, epoch: float) -> float:
    """The learning rate rises from `start` to `peak` during the warm-up, then stays there."""
    if epoch < warmup_epochs:
        return start + (peak - start) * epoch / warmup_epochs
    return peak


def summarise(
    last: dict, batches: np.ndarray, seconds: float, lr: float, loss: float, scores: np.ndarray
) -> dict:
    """Combine all ranks' results into the metrics of this epoch. `last` is the previous one's."""
    # Horovod: sum first, then divide. A mean of means is wrong when the shards differ in size.
    train_loss, val_loss, correct, samples = sum_over_ranks(np.array([loss, *scores]))
    check_finite(train_loss + val_loss)
    return {
        "epoch": last["epoch"] + 1,
        "step": last["step"] + len(batches),
        "world_size": hvd.size(),
        "lr": float(f"{lr:.7g}"),
        "train_loss": train_loss / hvd.size(),
        "val_loss": val_loss / samples,
        "val_accuracy": correct / samples,
        "val_samples": int(samples),
        "images_per_second": round(batches.size * hvd.size() / seconds, 1),
    }


def parse_args() -> Namespace:
    sample = find_sample()
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data-dir", type=Path, default=sample, help="folder of IDX files in MNIST's format")
    add("--output-dir", type=Path, default=run, help="folder for the checkpoint and metrics.jsonl")
    add("--resume", action="store_true", help="resume from the checkpoint in --output-dir")
    add("--epochs", "--num-epochs", type=int, default=6, help="total epochs, across resumes")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--val-batch-size", "--test-batch-size", type=int, default=256, help="per process")
    add("--lr", "--base-lr", type=float, default=0.01, help="learning rate for one process")
    add("--warmup-epochs", type=float, default=1, help="epochs to go from lr to lr x processes")
    add("--momentum", type=float, default=0.9, help="SGD momentum")
    add("--seed", type=int, default=42, help="random seed for the weights and the data order")
    add("--log-interval", type=int, default=20, help="steps between progress reports")
    add("--fp16-allreduce", action="store_true", help="send gradients in half precision")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    check_common_flags(parser, args)
    return args


def find_sample() -> Path:
    """Find the shipped MNIST sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/mnist-sample").is_dir():
            return folder / "data/mnist-sample"
    return Path("data/mnist-sample")


def read_split(folder: Path, name: str) -> Split:
    images_path = find_idx(folder, f"{name}-images")
    labels_path = find_idx(folder, f"{name}-labels")
    images = read_idx(images_path, 28, 28)
    labels = read_idx(labels_path)
    if len(labels) != len(images):
        sys.exit(f"{labels_path} must hold one label for each image in {images_path}.")
    if labels.max() >= CLASSES:
        sys.exit(
            f"{labels_path} has labels up to {labels.max()}, but the model's classes are 0 to "
            f"{CLASSES - 1}. Set CLASSES to {int(labels.max()) + 1} in this script."
        )
    return Split(images.astype(np.float32), labels.astype(np.int64))


QMNIST_ADVICE = (
    "QMNIST keeps its labels in a table, which this script does not read. "
    "Change load_mnist to take the table's first column, or use MNIST."
)

EMNIST_ADVICE = (
    "To train on EMNIST, copy the four files of one of its sets, such as digits, to a folder. "
    "Name them train-images-idx3-ubyte.gz, train-labels-idx1-ubyte.gz, and likewise with t10k "
    "for the test files."
)


def find_idx(folder: Path, name: str) -> Path:
    """Find an IDX file, gzipped or not, in the folder or below it (torchvision's MNIST/raw)."""
    names = [f"{name}[-.]idx[13]-ubyte", f"{name}[-.]idx[13]-ubyte.gz"]
    found = find_files(folder, names)
    homes = sorted({str(path.parent) for path in found})
    if len(homes) > 1:
        sys.exit(f"{name} is in {' and in '.join(homes)}. Give one of them as --data-dir.")
    if found:
        return found[0]
    advice = "Check --data-dir, or run `hvdbook data mnist`."
    if find_files(folder, ["qmnist-*", "*-labels-idx2-int*"]):
        advice = QMNIST_ADVICE
    elif find_files(folder, ["emnist-*"]):
        advice = EMNIST_ADVICE
    sys.exit(f"No {name} IDX file in {folder}. {advice}")


def find_files(folder: Path, patterns: list[str]) -> list[Path]:
    """The matching files in the folder or, if there are none, up to two levels below it."""

    def matches(place: str) -> list[Path]:
        paths = [path for pattern in patterns for path in folder.glob(place + pattern)]
        return [path for path in paths if path.is_file()]

    return matches("") or matches("*/") + matches("*/*/")


def read_idx(path: Path, *shape: int) -> np.ndarray:
    """Read an IDX file. Each sample in it must have the given shape."""
    try:
        check_not_placeholder(path)
        with path.open("rb") as raw:
            is_gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            file = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
            header_words = 2 + len(shape)  # a type code, the sample count, and each dimension
            code, count, *sides = struct.unpack(f">{header_words}I", file.read(4 * header_words))
            if code == 0xC02:  # rows of 32-bit integers
                sys.exit(f"{path} is QMNIST's. {QMNIST_ADVICE}")
            if code != 0x801 + len(shape) or tuple(sides) != shape:
                raise ValueError(f"not an IDX file of {'28 x 28 images' if shape else 'labels'}")
            if not 0 < count <= MAX_SAMPLES:
                raise ValueError(f"it claims {count} samples, and the limit is 1 to {MAX_SAMPLES}")
            length = count * math.prod(shape)
            content = file.read(length + 1)
            if len(content) != length:
                raise ValueError(f"its length does not match its {count} samples")
            return np.frombuffer(content, np.uint8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is truncated or corrupt ({error}). Get a new copy.")


def check_data(data: Data, classes: int) -> None:
    """Exit if the samples would silently spoil training, or if the ranks have different data."""
    faults = []
    prints = []
    for name, (images, labels) in zip(("training", "validation"), data):
        faults += [f"The {name} data {fault}." for fault in data_faults(images, labels, classes)]
        prints += [fingerprint(images), fingerprint(labels)]
    reports = hvd.allgather_object({"faults": faults, "prints": prints})
    for rank, report in enumerate(reports):
        if report["faults"]:
            sys.exit(f"On rank {rank}: {' '.join(report['faults'])}")
        if not all(map(same_fingerprint, report["prints"], reports[0]["prints"])):
            sys.exit(
                f"Ranks 0 and {rank} have different data. All must load the same samples in the "
                "same order: check each host's files, sort any list of files, and seed any split."
            )


def data_faults(images: np.ndarray, labels: np.ndarray, classes: int) -> Iterator[str]:
    if len(labels) == 0 or len(labels) != len(images):
        yield f"has {len(images)} samples and {len(labels)} labels"
        return
    for array in (images, labels):
        rows = np.asarray(array).reshape(len(array), -1)
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            first = np.isfinite(rows).all(axis=1).argmin()
            yield f"has NaN or infinity in sample {first}. Fill it in, or leave that sample out"
    is_classifier = classes > 1 and np.ndim(labels) == 1
    if is_classifier and not np.isin(labels, range(classes)).all():
        unknown = np.setdiff1d(labels, range(classes))
        yield f"has the label {unknown[0]}, and the model's classes are 0 to {classes - 1}"


def fingerprint(array: np.ndarray) -> np.ndarray:
    """A few weighted sums of the data. Unlike a checksum, they tolerate rounding differences."""
    rows = np.asarray(array).reshape(len(array), -1 if len(array) else 1)
    if rows.dtype.kind not in "biuf":  # such as the names of files
        rows = np.array([[zlib.crc32(str(row).encode())] for row in rows.tolist()])
    rng = np.random.default_rng(0)
    samples = rows @ rng.standard_normal(rows.shape[1], np.float32)
    return rng.standard_normal((8, len(samples))) @ samples


def same_fingerprint(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.linalg.norm(ours - theirs) <= 1e-5 * np.linalg.norm(theirs))


def log_start(args: Namespace, data: Data, gpu: int | None, threads: int) -> None:
    training, validation = [len(labels) for _, labels in data]
    samples = f"{args.data_dir}: {training} training and {validation} validation samples"
    log_devices(samples, gpu, threads, args.no_cuda)


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and append them to metrics.jsonl unless it already has them."""
    append_metrics(folder, metrics)
    text = (
        "epoch {epoch}  loss {train_loss:.4f}  val loss {val_loss:.4f}  "
        "accuracy {val_accuracy:.2%}  {images_per_second:.0f} images/s"
    )
    log(text.format(**metrics))


def check_same_data(metrics: dict, data: Data, folder: Path) -> None:
    """Without --data-dir, a run that was trained on other data would continue on the sample."""
    _, (_, labels) = data
    if folder == find_sample() and metrics.get("val_samples", len(labels)) != len(labels):
        sys.exit(f"This run was not trained on {folder}. Pass the --data-dir that it started with.")


def open_run(args: Namespace, data: Data, load: Callable[[Path], dict]) -> dict:
    """Start or resume a run. Only rank 0 reads the folder, so no shared disk is needed."""
    folder = args.output_dir
    path = folder / CHECKPOINT

    def look() -> dict:
        lock_folder(folder)
        if not path.exists():
            if has_epochs(folder):
                raise FileNotFoundError("it is missing, though metrics.jsonl holds a run")
            if args.resume:
                log(f"No checkpoint, so starting afresh. Writing to {folder}")
            else:
                log(f"Writing to {folder}")
            return {"metrics": {"epoch": 0, "step": 0}}
        if not args.resume:
            raise FileExistsError("it exists, and --resume was not given")
        saved = load(path)
        check_same_data(saved["metrics"], data, args.data_dir)
        log(f"Resuming from {path}")
        if saved["metrics"]["epoch"]:  # the job may have died before logging these
            log_epoch(folder, saved["metrics"])
        return saved

    return on_rank_0("run", path, look, advice="Fix that, or change --output-dir.")

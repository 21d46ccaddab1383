"""What the short recipes share."""


def shard(count: int, batch_size: int, epoch: int) -> np.ndarray:
    """The indices of this rank's samples in one epoch, with a row for each step."""
    whole = hvd.size() * batch_size
    steps = count // whole
    if steps == 0:
        sys.exit(f"A global batch of {whole} is more than all {count} samples. Lower --batch-size.")
    order = np.random.default_rng(epoch).permutation(count)  # Horovod: alike on all ranks
    global_batches = order[: steps * whole].reshape(steps, hvd.size(), batch_size)
    return global_batches[:, hvd.rank()]


def load_digits(split: str) -> Split:
    """Flat images from 0 to 1, and their labels. The split is train or t10k."""
    folder = find_sample()
    try:
        images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
        digits = np.frombuffer(labels, np.uint8, offset=8)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot read {folder}: {error}. `hvdbook new` copies a recipe with its data.")
    return Split(pixels / np.float32(255), digits.astype(np.int64))


def has_metrics(folder: Path) -> bool:
    path = folder / "metrics.jsonl"
    return path.exists() and path.stat().st_size > 0


def require_new_folder(parser: ArgumentParser, args: Namespace) -> None:
    if has_metrics(args.output_dir):
        parser.error(f"{args.output_dir} holds a run already. Change --output-dir.")


def require_new_folder_or_resume(parser: ArgumentParser, args: Namespace) -> None:
    is_used = has_metrics(args.output_dir) or (args.output_dir / CHECKPOINT).exists()
    if is_used and not args.resume:
        parser.error(f"{args.output_dir} holds a run already. Add --resume, or change the folder.")


def open_folder(folder: Path) -> Path:
    """Rank 0 makes and locks its output folder. All get that path, as each has another default."""

    def lock() -> Path:
        lock_folder(folder)
        return folder

    return on_rank_0("folder", folder, lock, advice="Check --output-dir.")


def log_epoch(folder: Path, metrics: dict) -> None:
    """Print the metrics, and add them to metrics.jsonl, unless they are there."""
    if not all(map(math.isfinite, metrics.values())):
        sys.exit(f"The loss is not finite in epoch {metrics['epoch']}. Lower --lr.")
    folder.mkdir(parents=True, exist_ok=True)
    if append_metrics(folder, metrics):
        words = [f"{name} {round(value, 4)}" for name, value in metrics.items()]
        print("  ".join(words), flush=True)


def check_replicas(weights: Iterable[np.ndarray]) -> None:
    compare_weights(weights)

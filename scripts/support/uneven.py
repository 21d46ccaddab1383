"""What the three recipes for files of unequal length share."""


def agree_on_steps(paths: list[Path], batch_size: int) -> tuple[int, int]:
    """Return the largest number of steps that any rank needs, and the total number of samples."""
    steps = 0
    samples = 0
    for path in paths:
        with np.load(path) as file:
            size = len(file["labels"])  # the images stay on disk
        steps += math.ceil(size / batch_size)
        samples += size
    all_steps = hvd.allgather_object(steps, name="steps")
    all_samples = hvd.allgather_object(samples, name="samples")
    return max(all_steps), sum(all_samples)


def padded(batches: Iterator[Split], steps: int, batch_size: int) -> Iterator[tuple]:
    """Yield exactly `steps` full batches, with a weight for each sample: 1, or 0 for padding."""
    nothing = Split(np.zeros((0, 784), np.float32), np.zeros(0, np.int64))
    for _ in range(steps):
        # Horovod: a rank that is out of data still takes the step, and contributes zero gradients.
        images, labels = next(batches, nothing)
        weights = np.ones(len(labels), np.float32)
        gap = (0, batch_size - len(labels))  # rows to add before, and after
        yield np.pad(images, [gap, (0, 0)]), np.pad(labels, gap), np.pad(weights, gap)


def write_files(folder: Path, sizes: list[int]) -> list[Path]:
    """Split the sample into files, and return this rank's. With real data, just list your files."""
    folder.mkdir(parents=True, exist_ok=True)
    images, labels = load_digits("train")
    paths = []
    for number in range(hvd.rank(), len(sizes), hvd.size()):  # Horovod: one rank per file
        first = sum(sizes[:number])
        part = slice(first, first + sizes[number])
        path = folder / f"part-{number}.npz"
        np.savez(path, images=images[part], labels=labels[part])
        paths.append(path)
    return paths


def read_batches(paths: list[Path], batch_size: int, epoch: int) -> Iterator[Split]:
    """Read one file at a time. The last batch of each file may be short."""
    rng = np.random.default_rng([epoch, hvd.rank()])
    for number in rng.permutation(len(paths)):
        with np.load(paths[number]) as file:
            images = file["images"]
            labels = file["labels"]
        order = rng.permutation(len(labels))
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            yield Split(images[batch], labels[batch])


def parse_args() -> Namespace:
    run = new_run_folder()
    parser = ArgumentParser(formatter_class=ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--file-sizes", type=int, nargs="+", default=[900, 2600, 1500, 1001], help="in samples")
    add("--output-dir", type=Path, default=run, help="folder for data files, metrics and the model")
    add("--epochs", type=int, default=5, help="passes over the data")
    add("--batch-size", type=int, default=64, help="samples per process in a batch")
    add("--lr", type=float, default=0.02, help="learning rate for one process")
    add("--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    require_positive(parser, args, "epochs", "batch_size", "lr")
    if min(args.file_sizes) < 0 or not 0 < sum(args.file_sizes) <= 6001:
        parser.error("--file-sizes must not be negative, and must add up to 1 to 6001 samples")
    require_new_folder(parser, args, MODEL, "files")
    return args

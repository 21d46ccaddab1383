"""RecordIO, for MXNet's ImageNet scripts."""

RECORD_MAGIC = b"\x0a\x23\xd7\xce"


def list_photos(source: Path, classes: list[str]) -> tuple[list[str], Listing]:
    if source.is_file():
        return list_records(source, classes)
    return list_folder(source, classes)


def load_data(args: Namespace) -> tuple[list[str], Data]:
    """The classes and the datasets. Horovod: only rank 0 lists files, so all ranks share a list."""
    if args.train_dir and args.train_dir.is_file() != args.val_dir.is_file():
        sys.exit(f"{args.train_dir} and {args.val_dir} must both be RecordIO files, or neither.")
    if args.train_dir and args.train_dir.is_file():
        on_rank_0("labels", args.val_dir, partial(check_same_labels, args.train_dir, args.val_dir))
    classes = classes_to_score(args)
    if args.synthetic:
        return synthetic_data(classes, args)
    data = {}
    for split, source in (("train", args.train_dir), ("val", args.val_dir)):
        if source:
            classes, data[split] = list_on_rank_0(split, source, classes, args)
    return classes, data


def labels_by_folder(source: Path) -> dict[str, set[float]]:
    """Read the list that im2rec packed the file from, if it is still there."""
    path = source.with_suffix(".lst")
    labels: dict[str, set[float]] = {}
    for line in path.read_bytes().splitlines() if path.exists() else []:
        if line.count(b"\t") == 2:
            _, label, image = os.fsdecode(line).split("\t")
            folder = os.path.basename(os.path.dirname(image))
            labels.setdefault(folder, set()).add(float(label))
    return labels


def check_same_labels(train_file: Path, val_file: Path) -> None:
    """im2rec numbers each split's folders by itself, so one stray folder shifts the labels."""
    training = labels_by_folder(train_file)
    for folder, labels in sorted(labels_by_folder(val_file).items()):
        if labels.isdisjoint(training.get(folder, labels)):
            raise ValueError(
                f"the class {folder!r} has another label in {train_file}. "
                "Give both splits the same class folders, and pack them again"
            )


def open_photo(source: Path, name: str) -> BinaryIO:
    if source.is_file():
        return open_record(source, name)
    return (source / name).open("rb")


def read_record(file: BinaryIO, limit: int = 2**29) -> tuple[mx.recordio.IRHeader, bytes]:
    """Read the record at the current position.

    MXNet's own readers cannot skip an image's data, and are not thread-safe.
    """
    parts = []
    while True:  # a record is stored in parts wherever the magic number occurs in it
        magic, word = struct.unpack("<4sI", file.read(8))
        if magic != RECORD_MAGIC:
            raise ValueError("no record starts there")
        kind, length = divmod(word, 2**29)
        padding = -length % 4
        end = file.tell() + length + padding
        parts.append(file.read(min(length, limit)))
        file.seek(end)
        if kind in (0, 3):  # whole, or the last part
            return mx.recordio.unpack(RECORD_MAGIC.join(parts))


def list_records(source: Path, classes: list[str]) -> tuple[list[str], Listing]:
    """Like list_folder, but an image's name is its byte offset, and classes are numbers."""
    positions: list[int] = []
    labels = []
    size = source.stat().st_size
    label_limit = len(classes) or 1_000_000
    with source.open("rb", buffering=4096) as file:  # network disks default to megabytes
        while file.tell() < size or not positions:
            position = file.tell()
            try:
                header, _ = read_record(file, limit=64)
                label = np.asarray(header.label).item()
                if file.tell() > size:
                    raise ValueError("it is truncated")
                if not (0 <= label < label_limit and label == int(label)):
                    raise ValueError(f"its label, {label}, is not a valid class")
            except (ValueError, struct.error) as error:
                raise ValueError(f"at byte {position}: {error}. Rebuild the file.") from None
            positions.append(position)
            labels.append(int(label))
    count = max(labels) + 1
    if count < len(classes):
        raise ValueError(f"it has fewer than {len(classes)} classes. Pack it with all of them.")
    classes = classes or [f"label {number}" for number in range(count)]
    return classes, Listing(np.array(positions).astype(bytes), np.array(labels))


def open_record(source: Path, position: str) -> BinaryIO:
    with source.open("rb", buffering=4096) as file:
        file.seek(int(position))
        _, photo = read_record(file)
    return io.BytesIO(photo)

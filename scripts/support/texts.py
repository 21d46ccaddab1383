"""What the recipes for text share."""

LARGEST_FILE = 2**28  # in bytes. Every rank holds the whole text in memory


def find_text(name: str) -> Path:
    """Find a file of the shipped text sample, next to this script or in a parent folder."""
    for folder in Path(__file__).resolve().parents:
        if (folder / "data/text-sample" / name).exists():
            return folder / "data/text-sample" / name
    return Path("data/text-sample", name)


def read_text(path: Path) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"it is larger than {LARGEST_FILE // 2**20} MiB")
    check_not_placeholder(path)
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError("it is not text in UTF-8")
    return text


def is_header(line: str) -> bool:
    names = {cell.strip().strip('"').strip() for cell in re.split(r"[,;\t|]", line.lower())}
    return {"text", "label"} <= names


def read_rows(path: Path) -> dict[int, list[str]]:
    """A CSV file's rows from the header on, by line number. The header sets the delimiter."""
    lines = io.StringIO(read_text(path)).readlines()
    title_lines = next((number for number, line in enumerate(lines) if is_header(line)), None)
    if title_lines is None:
        raise ValueError("no line of it names the columns `text` and `label`")
    table = lines[title_lines:]
    separator = max(",;\t|", key=table[0].count)
    csv.field_size_limit(LARGEST_FILE)
    # Without strict=True, an unclosed quotation mark would swallow the rows after it.
    reader = csv.reader(table, delimiter=separator, skipinitialspace=True, strict=True)
    rows = {}
    line = title_lines + 1
    try:
        for row in reader:
            rows[line] = [cell.strip() for cell in row]
            line = title_lines + reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"in line {line}, a quotation mark starts a cell and does not end it. "
            "Put the whole cell in quotation marks, and double those inside it"
        ) from None
    return {line: row for line, row in rows.items() if any(row)}


def read_table(path: Path) -> tuple[list[str], list[str]]:
    """The texts and the labels of a CSV file."""
    rows = read_rows(path)
    header = [name.lower() for name in rows.pop(min(rows))]
    if header.count("text") != 1 or header.count("label") != 1:
        raise ValueError("its header must name one column `text` and one column `label`")
    texts = []
    labels = []
    are_equally_long = len(set(map(len, rows.values()))) == 1  # as with trailing commas
    for line, row in rows.items():
        surplus = row[len(header) :]
        if any(surplus) or (surplus and not are_equally_long):
            raise ValueError(f"line {line} has {len(row)} cells, not {len(header)}")
        cells = dict(zip(header, row))
        if "text" not in cells or not cells.get("label"):
            raise ValueError(f"line {line} lacks its text or its label")
        texts.append(cells["text"])
        labels.append(cells["label"])
    check_labels(labels)
    if not any(texts):
        raise ValueError("its column `text` is empty")
    return texts, labels


def check_labels(labels: list[str]) -> None:
    if not 2 <= len(set(labels)) <= len(labels) / 2:
        raise ValueError(
            f"its {len(labels)} rows have {len(set(labels))} different label(s). "
            "It needs two or more, and at least twice as many rows"
        )
    spellings: dict[str, str] = {}
    for label in labels:
        first = spellings.setdefault(label.casefold(), label)
        if label != first:
            raise ValueError(f"it has both {first!r} and {label!r}. Spell each label in one way")


def hold_out(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows 80/20 into training and validation. Shuffle, as a file may be sorted."""
    order = np.random.default_rng(0).permutation(count)
    return order[count // 5 + 1 :], order[: count // 5 + 1]

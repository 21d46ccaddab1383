"""Reads a table of texts and labels, as spreadsheets and other programs save it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvd_utils.texts.decoding import LARGEST_FILE, read_text

TABLE_ADVICE = "--data takes a CSV file, with the columns text and label."
MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n")  # as R, Excel, pandas and SQL write
QUOTING_ADVICE = "Put the whole cell in quotation marks, and double those inside it"

Rows = dict[int, list[str]]  # by the number of the line on which each starts


def is_header(cells: list[str]) -> bool:
    return {"text", "label"} <= {cell.strip().lower() for cell in cells}


def find_header(lines: list[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter that divides the header."""
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return number, delimiter
    raise ValueError("no line of it names the columns `text` and `label`")


def parse_rows(lines: list[str], first_line: int, delimiter: str, quoting: Any) -> Rows:
    # Without strict=True, an unclosed quotation mark would swallow the rows after it.
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows = {}
    line = first_line
    try:
        for row in reader:
            rows[line] = [cell.strip() for cell in row]
            line = first_line + reader.line_num
    except csv.Error:
        raise ValueError(
            f"in line {line}, a quotation mark starts a cell and does not end it. {QUOTING_ADVICE}"
        ) from None
    return {line: row for line, row in rows.items() if any(row)}


def read_rows(path: Path) -> Rows:
    """A table's rows from the header on."""
    text = read_text(path).replace("\ufeff", "")  # joined exports have this mark in the middle
    text = unicodedata.normalize("NFC", text)  # an accent can be spelt in two ways
    lines = io.StringIO(text).readlines()
    csv.field_size_limit(LARGEST_FILE)
    title_lines, delimiter = find_header(lines)
    parse = partial(parse_rows, lines[title_lines:], title_lines + 1, delimiter)
    if delimiter in ",;":
        return parse(csv.QUOTE_MINIMAL)

    # With tabs or bars, many programs quote nothing, so a quotation mark may belong to the text.
    unquoted = parse(csv.QUOTE_NONE)
    header = [name.lower() for name in unquoted[title_lines + 1]]
    shortest = min(map(len, unquoted.values()))
    if not is_header(header[:shortest]):  # some line is not a row, so cells are quoted
        return parse(csv.QUOTE_MINIMAL)
    try:
        quoted = parse(csv.QUOTE_MINIMAL)
    except ValueError:
        return unquoted
    swallowed = [line for line in unquoted.keys() - quoted.keys() if set(unquoted[line]) != {'""'}]
    if swallowed:
        raise ValueError(
            f"line {min(swallowed)} may be a row, or may continue a quotation from line "
            f"{min(swallowed) - 1}. {QUOTING_ADVICE}"
        )
    return quoted


def read_table(path: Path) -> tuple[list[str], list[str]]:
    """The texts and the labels of a table."""
    rows = read_rows(path)
    lengths = {len(row) for row in rows.values() if not is_header(row)}
    texts = []
    labels = {}
    for line, row in rows.items():
        if is_header(row):  # joined exports have one each
            header = [name.lower() for name in row]
            if header.count("text") != 1 or header.count("label") != 1:
                raise ValueError(f"line {line} must name one column `text` and one column `label`")
            continue
        surplus = row[len(header) :]
        if any(surplus) or (surplus and len(lengths) > 1):  # all rows may have a trailing comma
            raise ValueError(f"line {line} has {len(row)} cells, not {len(header)}")
        cells = dict(zip(header, row))
        if "text" not in cells or not cells.get("label"):
            raise ValueError(f"line {line} lacks its text or its label")
        texts.append(cells["text"])
        labels[line] = re.sub(r"^(-?\d+)[.,]00?$", r"\1", cells["label"])  # 1.0 is the class 1
    check_labels(labels)
    if not any(texts):
        raise ValueError("its column `text` is empty")
    return texts, list(labels.values())


def check_labels(labels: dict[int, str]) -> None:
    """`labels` has each line's label."""
    spellings: dict[str | Decimal, str] = {}
    for line, label in labels.items():
        if label.casefold() in MISSING:
            raise ValueError(
                f"line {line} has the label {label!r}, which marks a missing value. "
                "Remove such rows, or rename the class"
            )
        is_number = re.fullmatch(r"[-+]?\d*\.?\d+", label)
        word = unicodedata.normalize("NFKC", label).casefold()  # without case or full-width letters
        first = spellings.setdefault(Decimal(label) if is_number else word, label)
        if label != first:
            raise ValueError(
                f"it has both {first!r} and {label!r}, in line {line}. Spell each label in one way"
            )
    if not 2 <= len(spellings) <= len(labels) / 2:
        raise ValueError(
            f"its {len(labels)} rows have {len(spellings)} different label(s). "
            "It needs two or more, and at least twice as many rows"
        )


def hold_out(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows 80/20 into training and validation. Shuffle, as a file may be sorted."""
    order = np.random.default_rng(0).permutation(count)
    return order[count // 5 + 1 :], order[: count // 5 + 1]

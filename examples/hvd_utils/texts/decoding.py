"""Reads a text file in any common encoding."""

from __future__ import annotations

from pathlib import Path

import chardet

from hvd_utils.files import check_not_placeholder

LARGEST_FILE = 2**28  # in bytes. Every rank holds the whole text in memory

# Unicode, and the code pages in which Excel saves a plain CSV file in each part of the world.
ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16"),
    *(f"cp{number}" for number in range(1250, 1259)),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
]


def read_text(path: Path) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"it is larger than {LARGEST_FILE // 2**20} MiB")
    check_not_placeholder(path)
    content = path.read_bytes()
    guess = chardet.detect(content, max_bytes=LARGEST_FILE, include_encodings=ENCODINGS)
    if not guess["encoding"]:
        raise ValueError("it is not text. Save it as UTF-8")
    if not guess["encoding"].lower().startswith("utf"):
        check_not_partly_utf8(content)
    return path.read_text(guess["encoding"])


def check_not_partly_utf8(content: bytes) -> None:
    """Joined exports may differ in encoding. Any one encoding would then garble a part."""
    for number, line in enumerate(content.splitlines(), start=1):
        is_utf8 = line.decode(errors="ignore").encode() == line
        if is_utf8 and not line.isascii():
            raise ValueError(f"line {number} is UTF-8, but others are not. Save it all as UTF-8")

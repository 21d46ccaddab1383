"""Keeps the same part of the four minimal scripts in a page, and shows it in tabs on the site.

The code lies in the page as plain Markdown, between `<!-- Code: PIECE; PIECE -->` and
`<!-- End -->`, so that a git host shows it too. `make excerpts` writes it there.

A piece is a text to find in each script. In a line of code, it stands for that line. In a comment,
it stands for the lines below the comment, as far as the next blank line. `TEXT until OTHER` goes on
as far as the line that holds OTHER.
"""

from __future__ import annotations

import os
import re
from itertools import takewhile
from pathlib import Path

from sphinx.application import Sphinx

ROOT = Path(__file__).parents[2]
SCRIPTS = {
    "PyTorch": ROOT / "examples/pytorch/pytorch_minimal.py",
    "Keras": ROOT / "examples/tensorflow/keras_minimal.py",
    "Gluon": ROOT / "examples/mxnet/gluon_minimal.py",
    "Module": ROOT / "examples/mxnet/module_minimal.py",
}
EXCERPT = re.compile(r"(?ms)^<!-- Code: (?P<pieces>[^\n]*) -->\n(?P<body>.*?)^<!-- End -->$")
ONE_API = re.compile(r"(?ms)^\[(?P<api>\w+)\]\((?P<link>\S+)\):\n\n(?P<code>```python\n.*?^```)$")


def line_with(text: str, lines: list[str]) -> int:
    for number, line in enumerate(lines):
        if text in line:
            return number
    raise ValueError(f"A minimal script has no line with {text!r}.")


def cut(piece: str, script: Path) -> str:
    start, _, end = piece.partition(" until ")
    lines = script.read_text().splitlines()
    first, *below = lines[line_with(start, lines) :]
    if not first.startswith("#"):
        return first
    if end:
        return "\n".join(below[: line_with(end, below)]).strip()
    return "\n".join(takewhile(bool, below))


def refreshed(page: Path) -> str:
    """The page's text, with the code that the scripts have now."""

    def excerpt(found: re.Match[str]) -> str:
        parts = [f"<!-- Code: {found['pieces']} -->"]
        for api, script in SCRIPTS.items():
            code = "\n\n".join(cut(piece, script) for piece in found["pieces"].split("; "))
            parts += [
                f"[{api}]({os.path.relpath(script, page.parent)}):",
                f"```python\n{code}\n```",
            ]
        return "\n\n".join([*parts, "<!-- End -->"])

    return EXCERPT.sub(excerpt, page.read_text())


def pages() -> list[Path]:
    return [page for page in sorted(ROOT.glob("docs/**/*.md")) if EXCERPT.search(page.read_text())]


def as_tabs(excerpt: re.Match[str]) -> str:
    """In the marks of plain_markdown, which runs next."""
    tabs = [
        f"**{api}**\n\n{code}\nFrom [`{Path(link).name}`]({link})."
        for api, link, code in ONE_API.findall(excerpt["body"])
    ]
    return "\n\n".join(["<!-- Tabs -->", *tabs, "<!-- End of tabs -->"])


def on_source_read(app: Sphinx, docname: str, source: list[str]) -> None:
    source[0] = EXCERPT.sub(as_tabs, source[0])


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", on_source_read)
    return {"parallel_read_safe": True}


if __name__ == "__main__":
    for page in pages():
        page.write_text(refreshed(page))

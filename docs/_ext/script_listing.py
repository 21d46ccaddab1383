"""A script's outline and its listing, as HTML in which every line and every part has an address.

A line's address, such as `#L42`, moves when the script changes. A part's address does not:
`#section-model`, `#build_model`, `#lesson-4`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from sphinx.highlighting import PygmentsBridge

SECTION = re.compile(r"# ---- (.+) ----")
LESSON = re.compile(r"Horovod (\d)/5: ([\w ]+)")


class Part(NamedTuple):
    line: int
    kind: str  # "section", "name" or "lesson"
    anchor: str
    label: str  # HTML

    @property
    def link(self) -> str:
        return f'<a href="#{self.anchor}">{self.label}</a>'


def marked_by_comments(source: str) -> Iterator[Part]:
    for line, text in enumerate(source.splitlines(), 1):
        if section := SECTION.fullmatch(text):
            words = re.findall(r"\w+", section[1].lower())
            yield Part(line, "section", "-".join(["section", *words]), section[1])
        elif lesson := LESSON.search(text):
            yield Part(line, "lesson", f"lesson-{lesson[1]}", f"{lesson[1]}.&nbsp;{lesson[2]}")


def named(source: str) -> Iterator[Part]:
    """Functions and classes, and the model of a minimal script, which is in no function."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name = node.name
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "model":
            name = "model"
        else:
            continue
        yield Part(node.lineno, "name", name, f'<code class="literal">{name}</code>')


def parts_of(source: str) -> list[Part]:
    """In the script's order. Of two parts with one address, the first is kept."""
    parts: dict[str, Part] = {}
    for part in sorted([*marked_by_comments(source), *named(source)]):
        parts.setdefault(part.anchor, part)
    return list(parts.values())


def outline(source: str) -> str:
    parts = parts_of(source)
    title = '<a href="#L1">Top</a>'
    lessons = [part.link for part in parts if part.kind == "lesson"]
    rows: dict[str, list[str]] = {title: []}
    for part in parts:
        if part.kind == "section":
            title = part.link
            rows[title] = []
        elif part.kind == "name":
            rows[title].append(part.link)
    if lessons:
        rows["Horovod"] = lessons
    items = [f"<dt>{title}</dt><dd>{', '.join(links)}</dd>" for title, links in rows.items()]
    return f'<dl class="outline">{"".join(items)}</dl>'


def listing(source: str) -> str:
    """The style sheet draws the line numbers, so that they are never copied with the code."""
    anchors = {part.line: part.anchor for part in parts_of(source)}
    lines = []
    coloured = PygmentsBridge().highlight_block(source, "python", nowrap=True)
    for line, code in enumerate(coloured.splitlines(keepends=True), 1):
        number = (
            f'<a href="#L{line}" data-line="{line}" aria-label="Line {line}" tabindex="-1"></a>'
        )
        if line in anchors:
            code = f'<span id="{anchors[line]}">{code}</span>'
        lines.append(f'<span class="line" id="L{line}">{number}{code}</span>')
    block = f'<div class="highlight"><pre>{"".join(lines)}</pre></div>'
    return f'<div class="highlight-python listing">{block}</div>'

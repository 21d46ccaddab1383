"""Turns marks in plain Markdown into directives, which JupyterLab and a git host would show raw.

docs/authoring.md lists the marks.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable

from sphinx.application import Sphinx


def as_tabs(found: re.Match[str]) -> str:
    _, *parts = re.split(r"(?m)^\*\*(\w+)\*\*$", found[1])
    lines = ["::::{tab-set}", ":sync-group: api"]
    for api, content in zip(parts[::2], parts[1::2], strict=True):
        lines += [f":::{{tab-item}} {api}", f":sync: {api.lower()}", content, ":::"]
    return "\n".join([*lines, "::::"])


def as_a_glossary(found: re.Match[str]) -> str:
    entries = re.findall(r"(?ms)^\*\*(.+?)\*\*: (.+?)(?=\n\n|\Z)", found[1])
    terms = [f"{term}\n{textwrap.indent(meaning, '  ')}\n" for term, meaning in entries]
    return "\n".join(["```{glossary}", "", *terms, "```"])


DIRECTIVES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"(?m)^<!-- Diagram: (\S+) -->$": r"```{raw} html\n:file: \1\n```",
    r"(?ms)^<!-- Menu:\n(.*?)^-->$": r"```{toctree}\n:hidden:\n\n\1```",
    r"(?m)^Code: \[`(\S+)`\]\((\S+)\)$": r"```{literalinclude} \2\n:pyobject: \1\n```",
    r"(?m)^Script: \[`\S+`\]\((\S+)\)$": r"```{literalinclude} \1\n:language: bash\n```",
    r"(?ms)^<!-- Tabs -->$(.*?)^<!-- End of tabs -->$": as_tabs,
    r"(?ms)^<!-- Glossary -->$(.*)": as_a_glossary,
}


def on_source_read(app: Sphinx, docname: str, source: list[str]) -> None:
    for mark, directive in DIRECTIVES.items():
        source[0] = re.sub(mark, directive, source[0])


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", on_source_read)
    return {"parallel_read_safe": True}

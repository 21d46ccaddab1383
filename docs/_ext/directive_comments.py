"""Turns two kinds of HTML comment into directives, which a git host would show as code.

`<!-- Diagram: FILE.svg -->` puts a drawing into the page, where it takes the theme's colours.
`<!-- Menu:`, with a page on each of the next lines and then `-->`, lists those pages below this one
in the sidebar.
"""

from __future__ import annotations

import re

from sphinx.application import Sphinx

DIRECTIVES = {
    r"(?m)^<!-- Diagram: (\S+) -->$": r"```{raw} html\n:file: \1\n```",
    r"(?ms)^<!-- Menu:\n(.*?)^-->$": r"```{toctree}\n:hidden:\n\n\1```",
}


def on_source_read(app: Sphinx, docname: str, source: list[str]) -> None:
    for comment, directive in DIRECTIVES.items():
        source[0] = re.sub(comment, directive, source[0])


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", on_source_read)
    return {"parallel_read_safe": True}

"""Turns `<!-- Index: one; another -->` into index entries for the section that holds the comment.

A comment is invisible on a git host too, which a directive is not. The site's search treats each
entry as another heading of its section: see docs/_static/search.js.
"""

from __future__ import annotations

import re
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.transforms import SphinxTransform

COMMENT = re.compile(r"(?s)<!-- Index: (.*?) -->\s*")


class IndexComments(SphinxTransform):
    default_priority = 800  # before Sphinx collects the index

    def apply(self, **options: Any) -> None:
        for raw in list(self.document.findall(nodes.raw)):
            if comment := COMMENT.fullmatch(raw.astext()):
                anchor = raw.parent["ids"][0]
                terms = [" ".join(term.split()) for term in comment[1].split(";")]
                entries = [("single", term, anchor, "main", None) for term in terms]
                raw.replace_self(addnodes.index(entries=entries))


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_transform(IndexComments)
    return {"parallel_read_safe": True}

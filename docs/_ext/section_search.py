"""Writes the text of every section to sections.js, which docs/_static/search.js searches.

Sphinx's own index knows only which pages hold a word, so it cannot rank them, and it drops numbers,
as in "Keras 2". The file is a script, and not JSON, so that a site on disk works with no server.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

# The front page repeats the README. The rest only list other pages.
LEFT_OUT = ("index", "docs/menu/")
# What these pages say of a subject is seldom the answer that a user is looking for.
ABOUT_THE_PROJECT = ("CHANGELOG", "docs/authoring", "docs/contributing", "docs/testing")


def own_text(node: nodes.Node) -> str:
    """Without the heading, the subsections and raw HTML, such as a script's listing."""
    if isinstance(node, nodes.section | nodes.title | nodes.raw | nodes.comment):
        return ""
    if isinstance(node, nodes.Text):
        return node.astext()
    text = "".join(map(own_text, node.children))
    return text if isinstance(node, nodes.Inline) else f"{text} "


def index_terms(section: nodes.section) -> list[str]:
    indexes = [child for child in section.children if isinstance(child, addnodes.index)]
    return [entry[1] for index in indexes for entry in index["entries"]]


def keys_in(node: nodes.Node) -> Iterator[str]:
    """What a reader looks up here: a glossary's terms, and the code in a row's first two cells."""
    if isinstance(node, nodes.term):
        yield node.astext()
    elif isinstance(node, nodes.row):
        for cell in node.children[:2]:
            names = [code.astext() for code in cell.findall(nodes.literal)]
            if names and cell.astext().startswith(names[0]):
                yield from names
    elif not isinstance(node, nodes.section):
        for child in node.children:
            yield from keys_in(child)


def sections_of(app: Sphinx, docname: str) -> Iterator[dict[str, object]]:
    address = app.builder.get_target_uri(docname)
    is_script = Path(app.env.doc2path(docname)).suffix == ".py"  # siblings say much the same
    for section in app.env.get_doctree(docname).findall(nodes.section):
        is_top = isinstance(section.parent, nodes.document)
        yield {
            "address": address if is_top else f"{address}#{section['ids'][0]}",
            "page": "" if is_top else app.env.titles[docname].astext(),
            "heading": section[0].astext(),
            "terms": index_terms(section),
            "keys": [key for child in section.children for key in keys_in(child)],
            "text": " ".join("".join(map(own_text, section.children)).split()),
            "minor": docname in ABOUT_THE_PROJECT or is_script,
        }


def on_build_finished(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.format != "html":
        return
    pages = [name for name in sorted(app.env.found_docs) if not name.startswith(LEFT_OUT)]
    sections = [section for name in pages for section in sections_of(app, name)]
    Path(app.outdir, "sections.js").write_text(f"const SECTIONS = {json.dumps(sections)};\n")


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("build-finished", on_build_finished)
    return {"parallel_read_safe": True}

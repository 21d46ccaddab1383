"""Puts a link to download each notebook directly below its title."""

from __future__ import annotations

import json
from pathlib import Path

from sphinx.application import Sphinx


def on_source_read(app: Sphinx, docname: str, source: list[str]) -> None:
    path = Path(app.env.doc2path(docname))
    if path.suffix != ".ipynb":
        return
    notebook = json.loads(source[0])
    first_cell = notebook["cells"][0]
    title, _, introduction = "".join(first_cell["source"]).partition("\n")
    download = (
        f"{{download}}`Download this notebook <{path.name}>`, "
        f"or open `notebooks/{path.name}` in your clone."
    )
    first_cell["source"] = f"{title}\n\n<!-- Index: {path.stem} -->\n\n{download}\n{introduction}"
    source[0] = json.dumps(notebook)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", on_source_read)
    return {"parallel_read_safe": True}

"""The `each-api` directive: the same part of four sibling scripts, in tabs that switch together.

Its argument is `minimal` or `mnist`, and its options are literalinclude's. `also` gives a text,
and the first line of the script that contains it is shown above the part.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from docutils.nodes import Node
from docutils.parsers.rst.directives import unchanged_required
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

SCRIPTS = {
    "PyTorch": "examples/pytorch/pytorch_{kind}.py",
    "Keras": "examples/tensorflow/keras_{kind}.py",
    "Gluon": "examples/mxnet/gluon_{kind}.py",
    "Module": "examples/mxnet/module_{kind}.py",
}


def include(script: str, options: dict[str, str]) -> list[str]:
    settings = [f":{name}: {value!r}" if value else f":{name}:" for name, value in options.items()]
    return [f"```{{literalinclude}} /{script}", ":language: python", *settings, "```"]


class EachApi(SphinxDirective):
    required_arguments = 1
    option_spec: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("pyobject", "start-at", "end-at", "end-before", "also"), unchanged_required
    )

    def run(self) -> list[Node]:
        options = {**self.options, "dedent": ""}
        also = options.pop("also", None)
        lines = ["::::{tab-set}", ":sync-group: api"]
        for api, pattern in SCRIPTS.items():
            script = pattern.format(kind=self.arguments[0])
            lines += [f":::{{tab-item}} {api}", f":sync: {api.lower()}", ""]
            if also:
                lines += include(script, {"start-at": also, "end-at": also})
            lines += [*include(script, options), f"From [`{Path(script).name}`](/{script}).", ":::"]
        return self.parse_text_to_nodes("\n".join([*lines, "::::"]))


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("each-api", EachApi)
    return {"parallel_read_safe": True}

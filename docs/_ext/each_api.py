"""The `each-api` directive: the same part of the four MNIST scripts, in tabs that switch together.

Its options are literalinclude's. `also` names a class or function that is shown first, in the
scripts that have one of that name.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, ClassVar

from docutils.nodes import Node
from docutils.parsers.rst.directives import unchanged_required
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

SCRIPTS = {
    "PyTorch": "examples/pytorch/pytorch_mnist.py",
    "Keras": "examples/tensorflow/keras_mnist.py",
    "Gluon": "examples/mxnet/gluon_mnist.py",
    "Module": "examples/mxnet/module_mnist.py",
}


def include(script: str, options: dict[str, str]) -> list[str]:
    settings = [f":{name}: {value!r}" if value else f":{name}:" for name, value in options.items()]
    return [f"```{{literalinclude}} /{script}", ":language: python", *settings, "```"]


class EachApi(SphinxDirective):
    option_spec: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("pyobject", "start-at", "end-at", "end-before", "also"), unchanged_required
    )

    def run(self) -> list[Node]:
        options = {**self.options, "dedent": ""}
        also = options.pop("also", None)
        lines = ["::::{tab-set}", ":sync-group: api"]
        for api, script in SCRIPTS.items():
            lines += [f":::{{tab-item}} {api}", f":sync: {api.lower()}", ""]
            source = Path(self.env.srcdir, script).read_text()
            if also and re.search(rf"(?m)^(class|def) {also}\b", source):
                lines += include(script, {"pyobject": also})
            lines += [*include(script, options), f"From [`{Path(script).name}`](/{script}).", ":::"]
        return self.parse_text_to_nodes("\n".join([*lines, "::::"]))


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("each-api", EachApi)
    return {"parallel_read_safe": True}

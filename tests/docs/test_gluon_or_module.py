"""The code in docs/concepts/gluon-or-module.md is that of the scripts."""

import ast

from tests.support.jobs import MINIMAL
from tests.support.pages import blocks


def without_comments(code):
    return f"\n{ast.unparse(ast.parse(code))}\n"


def test_each_block_is_an_unbroken_piece_of_its_script():
    shown = blocks("docs/concepts/gluon-or-module.md")
    for name, block in zip(["gluon_minimal", "module_minimal"], shown, strict=True):
        assert without_comments(block.text) in without_comments(MINIMAL[name].path.read_text())

"""Changes a copy of an example at its marks, for the benchmarks' baselines and for the tests.

An edit that finds nothing to change is an error, so no figure can come from an unedited copy.
"""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Callable
from pathlib import Path

from hvdbook import marks
from hvdbook.errors import UserError

Change = Callable[[ast.AST], "ast.AST | None"]  # gives a node's replacement, if it has one


class Rewriter(ast.NodeTransformer):
    def __init__(self, change: Change):
        self.change = change
        self.count = 0

    def visit(self, node: ast.AST) -> ast.AST:
        replacement = self.change(node)
        if replacement is None:
            return self.generic_visit(node)
        self.count += 1
        return replacement


def expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


class Copy:
    """A script's text. Each edit returns the copy, so that several can follow each other."""

    def __init__(self, path: Path):
        self.name = path.name
        self.text = marks.read(path)

    def statement(self, mark: str) -> str:
        place = marks.only(self.text, mark, self.name)
        lines = self.text.split("\n")[place.start - 1 : place.stop - 1]
        return textwrap.dedent("\n".join(lines))

    def replace(self, mark: str, code: str) -> Copy:
        place = marks.only(self.text, mark, self.name)
        lines = self.text.split("\n")
        first = lines[place.start - 1]
        indent = first.removesuffix(first.lstrip())
        lines[place.start - 1 : place.stop - 1] = [textwrap.indent(code, indent)]
        self.text = "\n".join(lines)
        return self

    def remove(self, mark: str) -> Copy:
        return self.replace(mark, "pass")

    def rewritten(self, mark: str, sought: str, change: Change) -> str:
        rewriter = Rewriter(change)
        tree = rewriter.visit(ast.parse(self.statement(mark)))
        if rewriter.count != 1:
            raise UserError(
                f"The statement with `# mark: {mark}` in {self.name} must have {sought} once, "
                f"but has it {rewriter.count} times."
            )
        return ast.unparse(tree)

    def replace_name(self, mark: str, name: str, code: str) -> Copy:
        def change(node: ast.AST) -> ast.AST | None:
            return expression(code) if isinstance(node, ast.Name) and node.id == name else None

        return self.replace(mark, self.rewritten(mark, f"the name {name}", change))

    def without_call(self, mark: str, function: str, template: str) -> str:
        """The statement, with the template replacing the call. {0} is its first argument."""

        def change(node: ast.AST) -> ast.AST | None:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == function:
                return expression(template.format(*map(ast.unparse, node.args)))
            return None

        return self.rewritten(mark, f"a call of {function}", change)

    def replace_call(self, mark: str, function: str, template: str) -> Copy:
        return self.replace(mark, self.without_call(mark, function, template))

    def drop_keyword(self, mark: str, keyword: str) -> Copy:
        def change(node: ast.AST) -> ast.AST | None:
            if not isinstance(node, ast.Call):
                return None
            kept = [each for each in node.keywords if each.arg != keyword]
            return ast.Call(node.func, node.args, kept) if kept != node.keywords else None

        return self.replace(mark, self.rewritten(mark, f"the argument {keyword}=", change))

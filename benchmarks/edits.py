"""Changes a copy of an example, for the benchmarks' baselines and for the tests.

A place is a piece of code, such as "hvd.broadcast_parameters", and stands for the innermost
statement that holds it. "train: optimizer.step" looks only in the function or class `train`.
An edit that finds nothing to change is an error, so no figure can come from an unedited copy.
"""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

from hvdbook.content.catalog import ROOT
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


def innermost(nodes: list, code: str) -> Iterator[ast.stmt]:
    """The statements that hold the code, other than imports and docstrings."""
    for node in nodes:
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_text or isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        if code in ast.unparse(node):
            parts = ("body", "handlers", "orelse", "finalbody")
            inner = [each for part in parts for each in getattr(node, part, [])]
            is_inside = any(code in ast.unparse(each) for each in inner)
            yield from innermost(inner, code) if is_inside else [node]


class Copy:
    """A script's text. Each edit returns the copy, so that several can follow each other."""

    def __init__(self, path: Path):
        self.name = path.name
        self.text = path.read_text()

    def save(self, path: Path) -> Path:
        """Writes the copy, with a link to hvd_utils beside it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text)
        link = path.with_name("hvd_utils")
        if not link.exists():
            link.symlink_to(ROOT / "examples" / "hvd_utils")
        return path

    def lines_of(self, place: str) -> slice:
        scoped = re.fullmatch(r"(\w+): (.*)", place, re.DOTALL)
        statements = ast.parse(self.text).body
        if scoped:
            statements = [node for node in statements if getattr(node, "name", "") == scoped[1]]
        code = scoped[2] if scoped else place
        found = list(innermost(statements, code.replace('"', "'")))
        if len(found) != 1:
            raise UserError(f"{self.name} must have `{place}` once, but has it {len(found)} times.")
        decorators = getattr(found[0], "decorator_list", [])
        return slice(min(node.lineno for node in [*found, *decorators]) - 1, found[0].end_lineno)

    def statement(self, place: str) -> str:
        return textwrap.dedent("\n".join(self.text.split("\n")[self.lines_of(place)]))

    def before(self, place: str, code: str) -> Copy:
        return self.replace(place, f"{code}\n{self.statement(place)}")

    def after(self, place: str, code: str) -> Copy:
        return self.replace(place, f"{self.statement(place)}\n{code}")

    def replace(self, place: str, code: str) -> Copy:
        span = self.lines_of(place)
        lines = self.text.split("\n")
        first = lines[span.start]
        indent = first.removesuffix(first.lstrip())
        lines[span] = [textwrap.indent(code, indent)]
        self.text = "\n".join(lines)
        return self

    def remove(self, place: str) -> Copy:
        return self.replace(place, "pass")

    def rewritten(self, place: str, sought: str, change: Change) -> str:
        rewriter = Rewriter(change)
        tree = rewriter.visit(ast.parse(self.statement(place)))
        if rewriter.count != 1:
            raise UserError(
                f"The statement with `{place}` in {self.name} must have {sought} once, "
                f"but has it {rewriter.count} times."
            )
        return ast.unparse(tree)

    def replace_name(self, place: str, name: str, code: str) -> Copy:
        def change(node: ast.AST) -> ast.AST | None:
            return expression(code) if isinstance(node, ast.Name) and node.id == name else None

        return self.replace(place, self.rewritten(place, f"the name {name}", change))

    def without_call(self, place: str, function: str, template: str) -> str:
        """The statement, with the template replacing the call. {0} is its first argument."""

        def change(node: ast.AST) -> ast.AST | None:
            if isinstance(node, ast.Call) and ast.unparse(node.func) == function:
                return expression(template.format(*map(ast.unparse, node.args)))
            return None

        return self.rewritten(place, f"a call of {function}", change)

    def replace_call(self, place: str, function: str, template: str) -> Copy:
        return self.replace(place, self.without_call(place, function, template))

    def drop_keyword(self, place: str, keyword: str) -> Copy:
        def change(node: ast.AST) -> ast.AST | None:
            if not isinstance(node, ast.Call):
                return None
            kept = [each for each in node.keywords if each.arg != keyword]
            return ast.Call(node.func, node.args, kept) if kept != node.keywords else None

        return self.replace(place, self.rewritten(place, f"the argument {keyword}=", change))

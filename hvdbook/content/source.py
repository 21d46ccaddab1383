"""Finds a script's imports and calls by parsing it, so comments and strings do not count."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator

from hvdbook import marks

# An IPython magic in a notebook's cell. It may follow an assignment's `=`.
MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+= *)?[%!].*")
TIMING = re.compile(r"^([ \t]*(?:[\w, ]+= *)?)%time(?:it)? +")
# Templates that make a single line parse: a block's header needs a body, a decorator a function.
FRAMES = ("{}", "{} pass", "{}\ndef decorated(): pass")


def parse(text: str) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they will appear when the script runs
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def without_magics(text: str) -> str:
    """Removes IPython magics. Keeps continuation lines such as `% value`, and what %time runs."""
    kept = ""
    for line in text.splitlines(keepends=True):
        if MAGIC.match(line) and ends_a_statement(kept):
            line = MAGIC.sub(r"\1pass", TIMING.sub(r"\1", line))
        kept += line
    return kept


def ends_a_statement(text: str) -> bool:
    """Whether no bracket and no string is open at its end."""
    lines = list(marks.logical_lines(f"{text}pass\n"))
    return bool(lines) and lines[-1].first == text.count("\n") + 1


def readable_parts(text: str) -> Iterator[ast.Module]:
    """Parses line by line, because the script may be written for a newer Python than this one."""
    for line in marks.logical_lines(without_magics(text)):
        code = " ".join(token.string for token in line.tokens)
        attempts = (parse(frame.format(code)) for frame in FRAMES)
        yield next(filter(None, attempts), None) or names_and_strings(line)


def names_and_strings(line: marks.Line) -> ast.Module:
    """Recovers the calls and the words from the tokens of a line that does not parse."""
    words = [token.string for token in line.tokens]
    code = " ".join("''" if word[-1:] in ("'", '"') else word for word in words)
    calls = re.findall(r"\w+(?: \. \w+)*(?= \()", code)
    strings = ", ".join(repr(word.strip("'\"")) for word in words)
    nodes = [parse(f"{call}({strings})") for call in calls] + [parse(f"[{strings}]")]
    return ast.Module([node.body[0] for node in nodes if node], type_ignores=[])


def imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        return [f"{module}.{alias.name}" for alias in node.names]
    return []


class Source:
    """A script's text, or a notebook's cells."""

    def __init__(self, *texts: str) -> None:
        self.imports: set[str] = set()  # `from a import b` gives "a.b"
        self.sure_imports: set[str] = set()  # those outside any `if`, `try` or function
        self.strings: set[str] = set()
        self.sought: set[object] = set()  # `"a" in b` gives "a"
        self.origins: dict[str, str] = {}  # `from a import b as c` gives {"c": "a.b"}
        self.calls: list[ast.expr] = []  # decorators too
        self.is_whole = True  # whether all of it parses
        for text in texts:
            whole = parse(text) or parse(without_magics(text))
            self.is_whole &= bool(whole)
            for statement in whole.body if whole else ():
                self.sure_imports.update(imported_by(statement))
            for part in [whole] if whole else readable_parts(text):
                for node in ast.walk(part):
                    self.note(node)

    def note(self, node: ast.AST) -> None:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias, name in zip(node.names, imported_by(node)):
                self.imports.add(name)
                self.origins[alias.asname or alias.name] = name
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self.strings.add(node.value)
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            if isinstance(node.left, ast.Constant):
                self.sought.add(node.left.value)
        elif isinstance(node, ast.Call):
            self.calls.append(node)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            self.calls += node.decorator_list

    @property
    def packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self.imports}

    def full_name(self, call: ast.expr) -> str:
        """The dotted name of what is called, as it would be without `as` and `from`."""
        node = call.func if isinstance(call, ast.Call) else call
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        start = self.origins.get(node.id, node.id) if isinstance(node, ast.Name) else ""
        return ".".join([start, *attributes])

    def calls_to(self, *names: str) -> list[ast.expr]:
        """The calls and decorators whose full name ends in one of these."""
        endings = tuple(f".{name}" for name in names)
        return [call for call in self.calls if f".{self.full_name(call)}".endswith(endings)]

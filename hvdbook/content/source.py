"""What a script imports and calls, from its syntax. A comment or a string is neither."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator

from hvdbook import marks

# IPython's, in a notebook's cell. It may follow an assignment's `=`.
MAGIC = re.compile(r"^([ \t]*)(?:[\w, ]+= *)?[%!].*")
TIMING = re.compile(r"^([ \t]*(?:[\w, ]+= *)?)%time(?:it)? +")
# What a single line may need around it: a block's head needs a body, and a decorator a function.
FRAMES = ("{}", "{} pass", "{}\ndef decorated(): pass")


def parse(text: str) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they will come when it runs
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def without_magics(text: str) -> str:
    """Keeps a line that goes on from the one before, as `% value` may, and what %time runs."""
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
    """Line by line, for a text that does not parse: the script's Python may be newer than this."""
    for line in marks.logical_lines(without_magics(text)):
        code = " ".join(token.string for token in line.tokens)
        attempts = (parse(frame.format(code)) for frame in FRAMES)
        yield next(filter(None, attempts), None) or names_and_strings(line)


def names_and_strings(line: marks.Line) -> ast.Module:
    """Of a line that does not parse, what its tokens still tell: the calls, and the words."""
    words = [token.string for token in line.tokens]
    code = " ".join("''" if word[-1:] in ("'", '"') else word for word in words)
    calls = re.findall(r"\w+(?: \. \w+)*(?= \()", code)
    strings = ", ".join(repr(word.strip("'\"")) for word in words)
    nodes = [parse(f"{call}({strings})") for call in calls] + [parse(f"[{strings}]")]
    return ast.Module([node.body[0] for node in nodes if node], type_ignores=[])


class Source:
    """A script's text, or a notebook's cells."""

    def __init__(self, *texts: str) -> None:
        self.imports: set[str] = set()  # `from a import b` gives "a.b"
        self.strings: set[str] = set()
        self.origins: dict[str, str] = {}  # `from a import b as c` gives {"c": "a.b"}
        self.calls: list[ast.expr] = []  # decorators too
        self.is_whole = True  # whether all of it parses
        for text in texts:
            whole = parse(text) or parse(without_magics(text))
            self.is_whole &= bool(whole)
            for part in [whole] if whole else readable_parts(text):
                for node in ast.walk(part):
                    self.note(node)

    def note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self.imports.add(alias.name)
                if alias.asname:
                    self.origins[alias.asname] = alias.name
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                self.imports.add(f"{module}.{alias.name}")
                self.origins[alias.asname or alias.name] = f"{module}.{alias.name}"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self.strings.add(node.value)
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

"""The scripts that can be run: the shipped examples, and the user's own."""

from __future__ import annotations

import ast
import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from hvdbook.errors import UserError
from hvdbook.recipes import FRAMEWORKS

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the examples and the sample in share/; in a clone they lie beside the package.
ROOT = PACKAGE / "share" if (PACKAGE / "share").is_dir() else PACKAGE.parent
SAMPLE = Path("data", "mnist-sample")
FRAMEWORK_OF_MODULE = {recipe.module: name for name, recipe in FRAMEWORKS.items()}
FRAMEWORK_OF_MODULE["keras"] = "tensorflow"


@dataclass(frozen=True)
class Script:
    path: Path
    framework: str

    @property
    def summary(self) -> str:
        """The first line of its docstring."""
        return (ast.get_docstring(ast.parse(self.path.read_bytes())) or "").partition("\n")[0]

    @property
    def uses_sample(self) -> bool:
        return SAMPLE.name.encode() in self.path.read_bytes()


def examples() -> dict[str, Script]:
    return {
        path.stem: Script(path, framework)
        for framework in FRAMEWORKS
        for path in sorted((ROOT / "examples" / framework).rglob("*.py"))
    }


def find_example(name: str) -> Script:
    known = examples()
    if script := known.get(name.removesuffix(".py")):
        return script
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`hvdbook list` shows them all."
    raise UserError(f"there is no example named {name!r}. {hint}")


def detect_framework(path: Path) -> str:
    """By the part of Horovod that the file imports or, failing that, by the framework.

    The text is searched, not parsed: it may be written for a newer Python than this one.
    """
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    start = r"(?m)(?:^|;)[ \t]*(?:import|from)\s+"
    for pattern in (start + r"horovod(?:\.|\s+import\s+)(\w+)", start + r"(\w+)"):
        modules = set(re.findall(pattern, text)) & FRAMEWORK_OF_MODULE.keys()
        found = {FRAMEWORK_OF_MODULE[module] for module in modules}
        if len(found) == 1:
            return found.pop()
    raise UserError(
        f"cannot tell from its imports which framework {path} uses. "
        f"Say it with --framework {'|'.join(FRAMEWORKS)}."
    )


def find_script(name: str, framework: str | None = None) -> Script:
    """A bare stem means an example; anything that looks like a path is the user's own file."""
    path = Path(name)
    if name not in examples() and path.is_file():
        return Script(path, framework or detect_framework(path))
    if "/" in name or name.endswith(".py"):
        hint = f" For the example, say {path.stem}." if path.stem in examples() else ""
        raise UserError(f"there is no file {name}.{hint}")
    example = find_example(name)
    return Script(example.path, framework or example.framework)

"""What can be run: the shipped examples and notebooks, and the user's own."""

from __future__ import annotations

import ast
import contextlib
import difflib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from hvdbook.errors import UserError
from hvdbook.recipes import FRAMEWORKS

PACKAGE = Path(__file__).resolve().parent
# A wheel carries examples, notebooks and sample in share/; in a clone they lie beside the package.
INSTALLED = (PACKAGE / "share").is_dir()
ROOT = PACKAGE / "share" if INSTALLED else PACKAGE.parent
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
    def is_recipe(self) -> bool:
        return self.path.parent.name == "recipes"

    @property
    def uses_sample(self) -> bool:
        return SAMPLE.name.encode() in self.path.read_bytes()

    def mentions(self, pattern: str) -> bool:
        """In a script, and outside its comments."""
        text = self.path.read_text("utf-8-sig", errors="replace")
        return self.path.suffix != ".ipynb" and bool(re.search(rf"(?m)^[^#\n]*({pattern})", text))

    @property
    def is_elastic(self) -> bool:
        return self.mentions(r"@[\w.]*elastic\.run\b|\belastic\.run\(")

    @property
    def uses_torchrun(self) -> bool:
        """It sets up torch.distributed, and not from what horovodrun or mpirun would tell it."""
        ours = r"(import|from)\s+(horovod|mpi4py)|(HOROVOD|COMM_WORLD|PMI)_RANK|group\([^)]*\bmpi\b"
        return self.mentions(r"\binit_process_group\(") and not self.mentions(ours)


class Notebook(Script):
    @property
    def summary(self) -> str:
        """Its title."""
        return cells(self.path, "markdown").partition("\n")[0].lstrip("# ")

    @property
    def starts_ranks(self) -> bool:
        """Such a notebook must not itself run under horovodrun."""
        return bool(re.search(r"(?m)^[^#\n]*\bhorovod\.run\(", cells(self.path, "code")))


def cells(path: Path, kind: str) -> str:
    """The text of all of a notebook's cells of one kind."""
    try:
        found = json.loads(path.read_bytes())["cells"]
        return "\n".join("".join(cell["source"]) for cell in found if cell["cell_type"] == kind)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is no notebook of format 4 ({type(error).__name__}: {error}). "
            "Look for a merge conflict in it, or save it again from Jupyter."
        ) from None


def examples() -> dict[str, Script]:
    return {
        path.stem: Script(path, framework)
        for framework in FRAMEWORKS
        for pattern in ("*.py", "recipes/*.py")
        for path in sorted((ROOT / "examples" / framework).glob(pattern))
    }


def notebooks() -> dict[str, Notebook]:
    found = {}
    for path in sorted((ROOT / "notebooks").glob("[!.]*.ipynb")):
        # One that a user has added or broken must not stop the rest.
        with contextlib.suppress(UserError, OSError):
            found[path.stem] = Notebook(path, detect_framework(path))
    return found


def everything() -> dict[str, Script]:
    scripts = examples()
    return {**scripts, **{name: n for name, n in notebooks().items() if name not in scripts}}


def find_example(name: str) -> Script:
    known = everything()
    if script := known.get(name.removesuffix(".py").removesuffix(".ipynb")):
        return script
    if (unfit := ROOT / "notebooks" / f"{name}.ipynb").is_file():
        detect_framework(unfit)  # which says what is wrong with it
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`hvdbook list` shows them all."
    raise UserError(f"there is no example named {name!r}. {hint}")


def detect_framework(path: Path) -> str:
    """By the part of Horovod that the file imports or, failing that, by the framework.

    The text is searched, not parsed: it may be written for a newer Python than this one.
    """
    notebook = path.suffix == ".ipynb"
    text = cells(path, "code") if notebook else path.read_text("utf-8-sig", errors="replace")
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
    if name not in everything() and path.is_file():
        kind = Notebook if path.suffix == ".ipynb" else Script
        return kind(path, framework or detect_framework(path))
    if "/" in name or name.endswith((".py", ".ipynb")):
        hint = f" For the example, say {path.stem}." if path.stem in everything() else ""
        raise UserError(f"there is no file {name}.{hint}")
    example = find_example(name)
    return replace(example, framework=framework or example.framework)

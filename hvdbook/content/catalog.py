"""What can be run: the shipped examples and notebooks, and the user's own."""

from __future__ import annotations

import ast
import contextlib
import difflib
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hvdbook import marks
from hvdbook.content.source import Source
from hvdbook.envs.specs import FRAMEWORKS
from hvdbook.errors import UserError
from hvdbook.files import PACKAGE

# A wheel carries examples, notebooks and sample in share/; in a clone they lie beside the package.
INSTALLED = (PACKAGE / "share").is_dir()
ROOT = PACKAGE / "share" if INSTALLED else PACKAGE.parent
SAMPLE = Path("data", "mnist-sample")
SAMPLES = {"digit": SAMPLE, "text": Path("data", "text-sample")}
READERS = {  # what shows that a script reads a sample: its name, or a loader in hvd_utils
    "digit": re.compile(b"mnist-sample|load_digits|load_tensors"),
    "text": re.compile(b"text-sample"),
}
FRAMEWORK_OF_MODULE = {spec.module: name for name, spec in FRAMEWORKS.items()}
FRAMEWORK_OF_MODULE["keras"] = "tensorflow"
SINGLE_KERNEL_SUFFIX = "-single"  # of the kernels that stay one process under `lab -np N`
RANK_VARIABLE = re.compile(r"\w*(HOROVOD|COMM_WORLD|PMI)_RANK")  # set by horovodrun or mpirun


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
    def samples(self) -> dict[str, Path]:
        """Those of the shipped data that it reads."""
        content = self.path.read_bytes()
        return {kind: path for kind, path in SAMPLES.items() if READERS[kind].search(content)}

    @cached_property
    def source(self) -> Source:
        """What decides how a script is launched. A notebook's runner takes none of it."""
        return Source() if self.path.suffix == ".ipynb" else source_of(self.path)

    def takes(self, flag: str) -> bool:
        return flag in self.source.strings

    @property
    def is_elastic(self) -> bool:
        return bool(self.source.calls_to("elastic.run"))

    @property
    def starts_ranks(self) -> bool:
        """Through Ray or Spark. One that imports those only on request has another way too."""
        modules = {".".join(name.split(".")[:2]) for name in self.source.sure_imports}
        calls = self.source.calls_to(
            "RayExecutor", "ElasticRayExecutor", "spark.run", "run_elastic"
        )
        return bool(calls and modules & {"horovod.ray", "horovod.spark"})

    @property
    def asks_if_it_is_a_rank(self) -> bool:
        """By `"HOROVOD_RANK" in os.environ`. A worker that only reads its rank does not count."""
        return "HOROVOD_RANK" in self.source.sought

    @property
    def uses_torch_distributed(self) -> bool:
        """Instead of Horovod, whichever launcher starts it."""
        sets_it_up = bool(self.source.calls_to("init_process_group"))
        return sets_it_up and "horovod" not in self.source.packages

    @property
    def uses_torchrun(self) -> bool:
        """It sets up torch.distributed, and not from what horovodrun or mpirun would tell it."""
        if not self.uses_torch_distributed or "mpi4py" in self.source.packages:
            return False
        if any(map(names_mpi, self.source.calls_to("init_process_group"))):
            return False
        return not any(map(RANK_VARIABLE.fullmatch, self.source.strings))


class Notebook(Script):
    @property
    def summary(self) -> str:
        """Its title."""
        return cells(self.path, "markdown").partition("\n")[0].lstrip("# ")

    @property
    def starts_ranks(self) -> bool:
        """Such a notebook must not itself run under horovodrun."""
        if source_of(self.path).calls_to("horovod.run", "horovod.runner.run"):
            return True
        return kernel_of(self.path).endswith(SINGLE_KERNEL_SUFFIX)


def names_mpi(call: ast.expr) -> bool:
    """Whether "mpi" or Backend.MPI is among a call's arguments."""
    for node in ast.walk(call):
        if isinstance(node, ast.Constant) and str(node.value).lower() == "mpi":
            return True
        if isinstance(node, ast.Attribute) and node.attr == "MPI":
            return True
    return False


def cell_texts(path: Path, kind: str) -> list[str]:
    try:
        found = json.loads(path.read_bytes())["cells"]
        return ["".join(cell["source"]) for cell in found if cell["cell_type"] == kind]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is no notebook of format 4 ({type(error).__name__}: {error}). "
            "Look for a merge conflict in it, or save it again from Jupyter."
        ) from None


def kernel_of(path: Path) -> str:
    """The name of a notebook's kernel, which is empty if the notebook names none."""
    try:
        return str(json.loads(path.read_bytes())["metadata"]["kernelspec"]["name"])
    except (KeyError, TypeError):
        return ""


def cells(path: Path, kind: str) -> str:
    """The text of all of a notebook's cells of one kind."""
    return "\n".join(cell_texts(path, kind))


def source_of(path: Path) -> Source:
    texts = cell_texts(path, "code") if path.suffix == ".ipynb" else [marks.read(path)]
    return Source(*texts)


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
    stem = name.removesuffix(".py").removesuffix(".ipynb")
    if script := examples().get(stem):  # first, as every notebook must be parsed to be listed
        return script
    known = everything()
    if stem in known:
        return known[stem]
    if (unfit := ROOT / "notebooks" / f"{name}.ipynb").is_file():
        detect_framework(unfit)  # which says what is wrong with it
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`hvdbook list` shows them all."
    raise UserError(f"there is no example named {name!r}. {hint}")


def detect_framework(path: Path) -> str:
    """By the part of Horovod that the file imports or, failing that, by the framework."""
    source = source_of(path)
    parts = {name.split(".")[1] for name in source.imports if name.startswith("horovod.")}
    for modules in (parts, source.packages):
        found = {FRAMEWORK_OF_MODULE[name] for name in modules if name in FRAMEWORK_OF_MODULE}
        if len(found) == 1:
            return found.pop()
    doubt = "" if source.is_whole else "It may have a syntax error. "
    raise UserError(
        f"cannot tell from its imports which framework {path} uses. {doubt}"
        f"Say it with --framework {'|'.join(FRAMEWORKS)}."
    )


def find_script(name: str, framework: str | None = None) -> Script:
    """A bare stem means an example; anything that looks like a path is the user's own file."""
    path = Path(name)
    if path.is_file() and name not in everything():
        kind = Notebook if path.suffix == ".ipynb" else Script
        return kind(path, framework or detect_framework(path))
    if "/" in name or name.endswith((".py", ".ipynb")):
        hint = f" For the example, say {path.stem}." if path.stem in everything() else ""
        raise UserError(f"there is no file {name}.{hint}")
    example = find_example(name)
    return replace(example, framework=framework or example.framework)

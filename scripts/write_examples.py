"""Writes what the examples share into each of them, from its one source in scripts/support.

    python -m scripts.write_examples [--check]

A script has a part for the reader, and then a block of support. In the first part, a function,
class or constant is replaced if one of the script's sources has one of that name. The block is
written anew: it gets all else that the script uses. Imports are left alone, and ruff checks them.
"""

from __future__ import annotations

import argparse
import ast
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUPPORT = """\
# ---- Support: you need not read on ----
# In the cookbook, `make examples` writes this block from scripts/support. A copy is yours to edit.
"""
ENTRY = "__main__"  # our name for the `if` that ends a script


@dataclass(frozen=True)
class Sources:
    """Where one script gets its shared parts from."""

    files: str  # names in scripts/support, or of an example. A later one overrules an earlier one
    own: str = ""  # names that the script defines in its own way
    unused: str = ""  # names that it offers though it does not use them
    words: dict[str, str] = field(default_factory=dict)  # to replace in all that it gets


PYTORCH_MNIST = "ranks files mnist pytorch pytorch_mnist"
TWIN = f"{PYTORCH_MNIST} examples/pytorch/pytorch_mnist"
MXNET_IMAGENET = "ranks files imagenet records mxnet mxnet_imagenet"
PYTORCH_RECIPE = "ranks files mnist pytorch recipes pytorch_recipes"
TEXT_RECIPE = f"{PYTORCH_RECIPE} texts"
KERAS_RECIPE = "ranks files mnist keras recipes keras_recipes"
RECORD_FLAGS = {
    '"--train-dir", type=Path, help="training images, one folder per class"': (
        '"--train-dir", "--rec-train", type=Path, help="a folder per image class, or RecordIO"'
    ),
    '"--val-dir", type': '"--val-dir", "--rec-val", type',
}
DDP_WORDS = {
    "hvd.rank()": "RANK",
    "hvd.size()": "SIZE",
    "hvd.allgather_object": "gather",
    "hvd.broadcast_object": "broadcast_object",
    "Horovod:": "DDP:",
}
SCRIPTS = {
    "pytorch/pytorch_mnist": Sources(PYTORCH_MNIST),
    "tensorflow/keras_mnist": Sources("ranks files mnist keras keras_mnist"),
    "mxnet/gluon_mnist": Sources("ranks files mnist mxnet mxnet_mnist gluon", unused="clip_norm"),
    "mxnet/module_mnist": Sources("ranks files mnist mxnet mxnet_mnist module"),
    "pytorch/pytorch_imagenet": Sources(
        "ranks files imagenet pytorch pytorch_imagenet", own="random_crop centre_crop load"
    ),
    "tensorflow/keras_imagenet": Sources("ranks files imagenet keras keras_imagenet"),
    "mxnet/gluon_imagenet": Sources(
        f"{MXNET_IMAGENET} gluon", unused="clip_norm", words=RECORD_FLAGS
    ),
    "mxnet/module_imagenet": Sources(f"{MXNET_IMAGENET} module", words=RECORD_FLAGS),
    "pytorch/recipes/pytorch_fast_mnist": Sources(TWIN, own="main build_model"),
    "pytorch/recipes/pytorch_ddp_mnist": Sources(f"{TWIN} ddp", own="main train", words=DDP_WORDS),
    "pytorch/recipes/pytorch_adasum": Sources(PYTORCH_RECIPE, own="parse_args"),
    "pytorch/recipes/pytorch_amp": Sources(PYTORCH_RECIPE, own="parse_args take_step"),
    "pytorch/recipes/pytorch_contrastive": Sources(
        PYTORCH_RECIPE, own="parse_args build_model score"
    ),
    "pytorch/recipes/pytorch_elastic": Sources(f"{PYTORCH_RECIPE} elastic", own="parse_args"),
    "pytorch/recipes/pytorch_finetune": Sources(
        TEXT_RECIPE, own="parse_args take_step save_model Data"
    ),
    "pytorch/recipes/pytorch_gan": Sources(PYTORCH_RECIPE, own="parse_args take_step"),
    "pytorch/recipes/pytorch_lightning_mnist": Sources(PYTORCH_RECIPE, own="parse_args CHECKPOINT"),
    "pytorch/recipes/pytorch_preemption": Sources(
        PYTORCH_RECIPE, own="parse_args save_checkpoint load_checkpoint"
    ),
    "pytorch/recipes/pytorch_prepare_once": Sources(PYTORCH_RECIPE, own="parse_args"),
    "pytorch/recipes/pytorch_process_sets": Sources(PYTORCH_RECIPE, own="parse_args build_model"),
    "pytorch/recipes/pytorch_ray": Sources(f"{PYTORCH_RECIPE} launched", own="parse_args"),
    "pytorch/recipes/pytorch_sharded_embedding": Sources(
        TEXT_RECIPE, own="parse_args take_step Data"
    ),
    "pytorch/recipes/pytorch_sharded_optimizer": Sources(
        PYTORCH_RECIPE, own="parse_args build_model take_step save_checkpoint load_checkpoint"
    ),
    "pytorch/recipes/pytorch_spark": Sources(f"{PYTORCH_RECIPE} launched", own="parse_args"),
    "pytorch/recipes/pytorch_transformer": Sources(
        TEXT_RECIPE,
        own="parse_args build_model take_step learning_rate save_checkpoint load_checkpoint",
    ),
    "pytorch/recipes/pytorch_uneven": Sources(f"{PYTORCH_RECIPE} uneven"),
    "tensorflow/recipes/keras_custom_loop": Sources(KERAS_RECIPE, own="parse_args"),
    "tensorflow/recipes/keras_elastic": Sources(f"{KERAS_RECIPE} elastic", own="parse_args"),
    "tensorflow/recipes/keras_uneven": Sources(f"{KERAS_RECIPE} uneven"),
    "mxnet/recipes/gluon_uneven": Sources("ranks files mnist mxnet recipes gluon_recipes uneven"),
}


@dataclass(frozen=True)
class Part:
    """A top-level function, class or constant, with the comments right above it."""

    text: str
    lines: slice


def name_of(node: ast.stmt) -> str | None:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return node.name
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        return node.targets[0].id
    if isinstance(node, ast.If) and ENTRY in ast.unparse(node.test):
        return ENTRY
    return None


def parts_of(source: str) -> dict[str, Part]:
    lines = source.splitlines(keepends=True)
    parts = {}
    for node in ast.parse(source).body:
        name = name_of(node)
        if name is None:
            continue
        decorators = getattr(node, "decorator_list", [])
        first = min(each.lineno for each in [node, *decorators]) - 1
        while lines[first - 1].startswith("#") and not lines[first - 1].startswith("# ----"):
            first -= 1
        place = slice(first, node.end_lineno)
        parts[name] = Part("".join(lines[place]), place)
    return parts


def readers_part(path: Path) -> str:
    return path.read_text().partition(SUPPORT)[0].rstrip() + "\n"


def shared_texts(sources: Sources, root: Path) -> dict[str, str]:
    texts = {}
    for file in sources.files.split():
        path = root / f"{file}.py" if "/" in file else root / f"scripts/support/{file}.py"
        for name, part in parts_of(readers_part(path)).items():
            texts[name] = part.text
            for old, new in sources.words.items():
                texts[name] = texts[name].replace(old, new)
    return {name: text for name, text in texts.items() if name not in sources.own.split()}


def names_in(source: str) -> set[str]:
    """Those that the code reads, without each function's arguments and variables."""
    names: set[str] = set()
    for statement in ast.parse(source).body:
        nodes = list(ast.walk(statement))
        variables = [node for node in nodes if isinstance(node, ast.Name)]
        local = {node.id for node in variables if isinstance(node.ctx, ast.Store)}
        local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        names |= {node.id for node in variables} - local
    return names


def support_block(top: str, shared: dict[str, str], unused: str) -> str:
    missing = shared.keys() - parts_of(top).keys()
    needed: set[str] = set()
    found = (names_in(top) | {ENTRY, *unused.split()}) & missing
    while found:
        needed |= found
        found = (names_in("".join(shared[name] for name in found)) & missing) - needed
    texts = [text for name, text in shared.items() if name in needed and name != ENTRY]
    constants = [text for text in texts if isinstance(ast.parse(text).body[0], ast.Assign)]
    # A constant that names a class has to follow it.
    early = [text for text in constants if not names_in(text) & needed]
    rest = [text for text in texts if text not in early]
    return SUPPORT + "\n" + "".join(early) + "\n\n" + "\n\n".join([*rest, shared[ENTRY]])


def written(name: str, root: Path = ROOT) -> str:
    """The script as it should be."""
    sources = SCRIPTS[name]
    shared = shared_texts(sources, root)
    top = readers_part(root / f"examples/{name}.py")
    lines = top.splitlines(keepends=True)
    for key, part in reversed(parts_of(top).items()):
        if key in shared:
            lines[part.lines] = [shared[key]]
    top = "".join(lines)
    return top + "\n\n" + support_block(top, shared, sources.unused)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if it would")
    args = parser.parse_args()
    outdated = []
    for name in SCRIPTS:
        path = ROOT / f"examples/{name}.py"
        text = written(name)
        if text != path.read_text():
            outdated.append(path.name)
            if not args.check:
                path.write_text(text)
    if outdated and args.check:
        sys.exit(
            f"Not as their sources in scripts/support have it: {', '.join(outdated)}. "
            "Make your change there, and run `make examples`."
        )


if __name__ == "__main__":
    main()

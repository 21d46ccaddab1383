"""Turns each example into a page: its docstring, its outline, its flags, and the whole file.

The script is parsed and never run, so the site needs no framework.
"""

from __future__ import annotations

import ast
import os
import re
import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.errors import ExtensionError

from docs._ext.script_listing import listing, outline
from hvdbook.content import catalog, scaffold

# Defaults that a script works out as it starts, by the name of the variable that holds them.
COMPUTED = {
    "sample": "`data/mnist-sample`",
    "run": "a new folder under `runs/`",
    "workers": "the rank's share of the cores",
}
# What a download can hold beside the script, by its folder.
PACKED = {"hvd_utils": "its part of `hvd_utils`", "data": "its data"}
# Added to a framework's README here, because a git host would show it as code.
MENU_OF_SCRIPTS = "\n```{toctree}\n:hidden:\n:glob:\n\n*\n```\n"


def escape(text: str) -> str:
    """Plain text as Markdown. Its flags, and what it has between backticks, become code."""

    def as_markdown(found: re.Match[str]) -> str:
        return f"`{found['code'].strip('`')}`" if found["code"] else f"\\{found[0]}"

    return re.sub(r"(?P<code>`[^`]+`|--[a-z][a-z0-9-]*)|[\\`*_<>|\[\]{}#]", as_markdown, text)


def default_of(node: ast.expr | None) -> str:
    if node is None:
        return ""
    if isinstance(node, ast.Name) and node.id in COMPUTED:
        return COMPUTED[node.id]
    try:
        return f"`{ast.literal_eval(node)}`"
    except ValueError:
        raise ExtensionError(f"Describe the default {ast.unparse(node)} in COMPUTED.") from None


def flag_rows(tree: ast.Module) -> Iterator[str]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args]
    for call in sorted(calls, key=lambda call: call.lineno):
        names = [str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)]
        adds = ast.unparse(call.func).rpartition(".")[2] in ("add", "add_argument")
        if adds and names and names[0].startswith("--"):
            options = {keyword.arg: keyword.value for keyword in call.keywords}
            meaning = escape(ast.literal_eval(options["help"]))
            if "choices" in options:
                meaning += ": " + ", ".join(f"`{c}`" for c in ast.literal_eval(options["choices"]))
            flags = ", ".join(f"`{name}`" for name in names)
            yield f"| {flags} | {default_of(options.get('default'))} | {meaning} |"


def commands(launch_lines: str) -> Iterator[str]:
    """A block for each command that runs from a clone, so that the copy button copies only one."""
    lines = re.split(r"(?<!\\)\n", textwrap.dedent(launch_lines))
    from_a_clone = [line.partition("  # ")[0].strip() for line in lines if "-m hvdbook" in line]
    if not from_a_clone:  # a script that predicts needs no launcher
        yield f"<!-- Not run in CI: needs a checkpoint. -->\n```sh\n{lines[0]}\n```"
        return
    first, *others = from_a_clone
    yield f"Run it from a clone:\n\n```sh\n{first}\n```"
    for other in others:
        yield f"Or with other settings:\n\n```sh\n{other}\n```"


def paragraphs(docstring: str) -> Iterator[str]:
    for text in docstring.split("\n\n"):
        if text.startswith("    "):
            yield from commands(text)
        else:
            yield escape(text)


def pack(path: Path, folder: Path) -> Path:
    """A zip file of what `new` would copy, so that the download runs as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder / f"{path.stem}.zip"
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for place, source in sorted(scaffold.files_of(catalog.examples()[path.stem]).items()):
            file.write(source, path.stem / place)
    return archive


def how_to_get(path: Path, archives: Path) -> str:
    if path.stem not in catalog.examples():
        return "The download of each MNIST and ImageNet script includes it."
    archive = os.path.relpath(pack(path, archives), path.parent)
    folders = {place.parts[0] for place in scaffold.files_of(catalog.examples()[path.stem])}
    extras = " and ".join(words for folder, words in PACKED.items() if folder in folders)
    return (
        f"{{download}}`Download it <{archive}>` with {extras}, or copy the same files: "
        f"`python3 -m hvdbook new {path.stem} DIR`. Other pages explain "
        "[GPUs](/docs/how-to/gpus.md) and [several hosts](/docs/how-to/hosts.md)."
    )


def page(path: Path, source: str, archives: Path) -> str:
    tree = ast.parse(source)
    recipe = path.parent.name == "recipes"
    in_menu = not recipe and path.parent.name != "predict"  # the others are reached by links
    rows = list(flag_rows(tree))
    table = "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *rows])
    parts = [
        *["---\norphan: true\n---"] * (not in_menu),
        f"# {escape(path.name)}",
        f"<!-- Index: {path.stem} -->",
        *paragraphs(ast.get_docstring(tree) or ""),
        *[f"[The recipe's page](/docs/recipes/{path.stem}.md) explains it."] * recipe,
        how_to_get(path, archives),
        "## Outline",
        f"```{{raw}} html\n{outline(source)}\n```",
        *["## Flags", table] * bool(rows),
        "## The script",
        "Each line's number is a link to that line.",
        f"```{{raw}} html\n{listing(source)}\n```",
    ]
    return "\n\n".join(parts) + "\n"


def on_source_read(app: Sphinx, docname: str, source: list[str]) -> None:
    if (path := Path(app.env.doc2path(docname))).suffix == ".py":
        source[0] = page(path, source[0], Path(app.doctreedir, "archives"))
    elif docname.startswith("examples/") and any(path.parent.glob("*.py")):
        source[0] += MENU_OF_SCRIPTS


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", on_source_read)
    return {"parallel_read_safe": True}

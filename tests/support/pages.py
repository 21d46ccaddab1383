"""Reads the pages' code blocks, and follows them as a reader would. See docs/authoring.md."""

import ast
import re
import shlex
from typing import NamedTuple

import jupytext

from docs._ext import script_pages
from tests.support import photos
from tests.support.jobs import ALL_IMAGENET, ROOT, hvdbook, write
from tests.support.sources import with_functions

PATTERNS = ("*.md", "docs/**/*.md", "examples/*/*.md", "examples/**/*.py", "notebooks/*.[mp][dy]")
PAGES = [str(path.relative_to(ROOT)) for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]
FENCED = re.compile(r"(?ms)^(?:<!-- ([^\n]*) -->\n)?```(\S*)[^\n]*\n(.*?)^```$")


class Block(NamedTuple):
    comment: str  # on the line above the fence
    language: str
    text: str

    @property
    def is_run(self):
        return not re.match(r"Not run in CI: \w", self.comment)

    @property
    def status(self):
        return 1 if self.comment == "Exits with 1" else 0


def blocks_in(text):
    return [Block(*found) for found in FENCED.findall(text)]


def blocks(page):
    text = (ROOT / page).read_text()
    if page.startswith("examples") and page.endswith(".py"):
        text = "\n\n".join(script_pages.paragraphs(ast.get_docstring(ast.parse(text)) or ""))
    elif page.endswith(".py"):
        text = "\n".join(cell.source for cell in jupytext.reads(text, "py:percent").cells)
    return blocks_in(text)


def stall_warning():
    (block,) = blocks("docs/how-to/troubleshooting.md")
    return block


def shortening(words):
    """The flags that make one of a page's commands quick."""
    if words[0] == "make":  # CI calls these itself, and this test is part of one
        return ["--dry-run"] * (words[1] in ("lint", "docs") or words[1].startswith("test"))
    if "pytest" in words:
        return ["--collect-only"]
    if "hvdbook" not in words:
        return []
    command, name = [*words[words.index("hvdbook") + 1 :], ""][:2]
    if command == "lab":  # which would serve for ever; test_lab.py talks to it
        return ["--version"]
    if command == "check":
        is_short = "--steps" in words or name.startswith("mine/train_")
        return [] if is_short else ["--steps", "5"]
    if command == "scale":
        return ["--ranks", "1", "--rounds", "1", "--epochs", "1", "--batch-size", "500"]
    if command == "run" and name.endswith(("_mnist", "_mnist.py")):
        return [] if "--epochs" in words else ["--epochs", "1", "--batch-size", "500"]
    if command == "run" and name == "pytorch_gan":
        return ["--epochs", "1"]
    if command == "run" and name in ALL_IMAGENET:
        model = photos.SMALL_MODEL[ALL_IMAGENET[name].framework]
        flags = ["--image-size", "32", "--batch-size", "4", "--workers", "0", "--epochs", "1"]
        return [
            *flags,
            "--steps-per-epoch",
            "2",
            *([] if "--model" in words else ["--model", model]),
        ]
    return []


def shortened(block):
    if block.language != "sh" or not block.is_run:
        return
    for line in block.text.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            yield " ".join([re.sub(r"\s+# .*", "", line), *shortening(words)])


def without_figures(text):
    return re.sub(r"\s+", " ", re.sub(r"\d+(\.\d+)?", "0", text)).strip()


def assert_was_printed(block, output):
    """Figures and line breaks may differ, and an ellipsis stands for what the page leaves out."""
    for piece in re.split(r"\n|…", block.text):
        assert without_figures(piece) in without_figures(output), f"{piece}\nis not in\n{output}"


def follow(block, root, around=()):
    """Returns what the block's commands printed."""
    if block.language == "python" and (name := re.match(r"# (In )?(\S+\.py)\n", block.text)):
        if not name[1]:
            write(root / name[2], block.text)
        for path in [*root.glob(name[2])] if name[1] else ():
            path.write_text(with_functions(path.read_text(), block.text))
    script = "\n".join(shortened(block))
    if not script:
        return ""
    # timeout passes a signal on to all that the shell has started.
    run = hvdbook(script, command=[*around, "timeout", 600, "bash", "-exc"], root=root, timeout=630)
    assert run.status == block.status, run.output
    return run.output

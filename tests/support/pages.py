"""Reads the pages' code blocks, and follows them as a reader would. See docs/authoring.md."""

import re
import shlex

import jupytext

from docs._ext import script_pages
from tests.support import photos
from tests.support.jobs import ALL_IMAGENET, ROOT, hvdbook, write
from tests.support.sources import with_functions

PATTERNS = ("*.md", "docs/**/*.md", "examples/*/*.md", "examples/**/*.py", "notebooks/*.[mp][dy]")
PAGES = [str(path.relative_to(ROOT)) for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]
MARK = r"(?ms)^# Not run in CI: \w.*"


def blocks(page):
    """Each fenced block's language and text."""
    text = (ROOT / page).read_text()
    if page.startswith("examples") and page.endswith(".py"):
        text = script_pages.page(ROOT / page, text)
    elif page.endswith(".py"):
        text = "\n".join(cell.source for cell in jupytext.reads(text, "py:percent").cells)
    return re.findall(r"(?ms)^```(\S*)[^\n]*\n(.*?)^```$", text)


def shortening(words):
    """The flags that make one of a page's commands quick."""
    if words[0] == "make":  # CI calls these itself, and this test is part of one
        return ["--dry-run"] * (
            words[1] in ("lint", "docs", "examples") or words[1].startswith("test")
        )
    if "pytest" in words and "--nbval" not in words:
        return ["--collect-only"]
    if "hvdbook" not in words:
        return []
    command, name = [*words[words.index("hvdbook") + 1 :], ""][:2]
    if command == "lab":  # which would serve for ever; test_lab.py talks to it
        return ["--version"]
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
    lines = re.sub(MARK, "", block).replace("\\\n", " ").splitlines()
    for line in lines:
        if words := shlex.split(line, comments=True):
            yield " ".join([re.sub(r"\s+# .*", "", line), *shortening(words)])


def follow(language, block, root):
    """Returns what the block's commands printed."""
    if language == "python" and (name := re.match(r"# (In )?(\S+\.py)\n", block)):
        if not name[1]:
            write(root / name[2], block)
        for path in [*root.glob(name[2])] if name[1] else ():
            path.write_text(with_functions(path.read_text(), block))
    if language != "sh":
        return ""
    script = "\n".join(['hvdbook() { python3 -m hvdbook "$@"; }', *shortened(block)])
    # timeout passes a signal on to all that the shell has started.
    return (
        hvdbook(script, command=["timeout", 600, "bash", "-exc"], root=root, timeout=630)
        .ok()
        .output
    )

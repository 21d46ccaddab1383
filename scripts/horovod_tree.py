"""Turns the patches into a git tree of Horovod's source, and that tree back into patches.

python3 -m scripts.horovod_tree tree [FOLDER]       a commit for each patch
python3 -m scripts.horovod_tree patches [FOLDER]    a patch for each commit
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from hvdbook.envs import changes, install
from hvdbook.envs.specs import PINS, SPECS

ROOT = Path(__file__).resolve().parents[1]
BASE = "before-the-patches"  # a tag
NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
# These commits never leave the tree, so they need no real author, hook or signature.
SETTINGS = ["user.name=hvdbook", "user.email=", "commit.gpgsign=false", "core.hooksPath=/dev/null"]
DIFF = ["diff-tree", "--patch", "--unified=1", "--no-commit-id", "--no-renames"]


def git(tree: Path, *words: str | Path) -> str:
    settings = [word for setting in SETTINGS for word in ("-c", setting)]
    return subprocess.check_output(["git", *settings, *words], cwd=tree, text=True)


def commit(tree: Path, message: str) -> None:
    git(tree, "add", "--all", "--force")
    git(tree, "commit", "--quiet", "--cleanup=whitespace", "--message", message)


def unpack_the_release(tree: Path) -> None:
    pip = install.ensure(SPECS["tools"]).program("pip")
    release = ["--no-deps", "--no-binary", "horovod", "-r", str(PINS / "horovod.txt")]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([pip, "download", "--quiet", "--dest", folder, *release], check=True)
        (archive,) = Path(folder).iterdir()
        tree.mkdir(parents=True)
        subprocess.run(["tar", "-xf", archive, "--strip-components=1", "-C", tree], check=True)


def write_tree(tree: Path) -> None:
    if tree.exists():
        sys.exit(f"{tree} exists, and may hold your work. Remove it to start again.")
    unpack_the_release(tree)
    git(tree, "init", "--quiet")
    commit(tree, "Horovod's release")
    for target, path in changes.overlay().items():
        link = tree / target
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(path)
    commit(tree, "The overlay, as links to its files")
    git(tree, "tag", BASE)
    for patch in changes.patches():
        git(tree, "apply", "--whitespace=nowarn", patch)
        name = patch.stem.partition("-")[2]
        reason = patch.read_text().partition("--- a/")[0]
        commit(tree, f"{name}\n\n{reason}")


def patch_of(tree: Path, revision: str) -> tuple[str, str]:
    """A commit's subject is the patch's name, and the rest of its message is the reason."""
    name, _, reason = git(tree, "log", "-1", "--format=%B", revision).strip().partition("\n\n")
    if not (NAME.fullmatch(name) and reason):
        sys.exit(f"Reword the commit {name!r}: a name-like-this, an empty line, and its reason.")
    for line in git(
        tree, "diff-tree", "-r", "--name-status", "--no-commit-id", revision
    ).splitlines():
        status, target = line.split("\t")
        if status != "M" or target in changes.overlay():
            sys.exit(f"{name} adds, removes or replaces {target}. Whole files go into the overlay.")
    diff = git(tree, *DIFF, revision)
    diff = re.sub(r"(?m)^(diff --git|index) .*\n", "", diff)
    diff = re.sub(r"(?m)^(@@ .*? @@).*", r"\1", diff)  # git quotes a line of Horovod's there
    return name, f"{reason}\n\n{diff}"


def write_patches(tree: Path, folder: Path = changes.PATCHES) -> None:
    if not (tree / ".git").is_dir():
        sys.exit(f"{tree} is missing. Write it first: make horovod-tree")
    if git(tree, "status", "--porcelain", "--untracked-files=no"):
        sys.exit(f"{tree} has changes that are in no commit. Commit them first.")
    if not git(tree, "branch", "--show-current"):
        sys.exit(f"{tree} is not on its branch. Finish the rebase first.")
    revisions = git(tree, "rev-list", "--reverse", f"{BASE}..HEAD").split()
    patches = [patch_of(tree, revision) for revision in revisions]
    for outdated in folder.glob("*.patch"):
        outdated.unlink()
    for number, (name, text) in enumerate(patches, start=1):
        (folder / f"{number:02}-{name}.patch").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("write", choices=["tree", "patches"])
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / "build/horovod")
    args = parser.parse_args()
    write = write_tree if args.write == "tree" else write_patches
    write(args.folder.resolve())


if __name__ == "__main__":
    main()

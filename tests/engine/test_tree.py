"""The patches become a git tree, and that tree becomes the same patches."""

import subprocess

import pytest

from hvdbook.envs import changes
from scripts import horovod_tree
from scripts.horovod_tree import git

pytestmark = pytest.mark.more


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree") / "horovod"
    horovod_tree.write_tree(tree)
    return tree


@pytest.fixture
def tree(written, tmp_path):
    subprocess.run(["cp", "-a", written, tmp_path], check=True)
    return tmp_path / written.name


def contents(paths):
    return {path.name: path.read_text() for path in paths}


def test_the_patches_come_back_unchanged_and_a_new_commit_after_them(tree, tmp_path):
    with open(tree / "setup.py", "a") as file:
        file.write("# more\n")
    horovod_tree.commit(tree, "one-more\n\nIts reason.")
    horovod_tree.write_patches(tree, tmp_path)
    *ours, new = sorted(tmp_path.glob("*.patch"))
    assert contents(ours) == contents(changes.patches())
    assert new.name == f"{len(ours) + 1}-one-more.patch"
    assert changes.sections(new)[0][0] == "setup.py"


@pytest.mark.parametrize(
    ("file", "message", "complaint"),
    [
        ("setup.py", None, "in no commit"),
        ("setup.py", "Fix it", "Reword"),
        ("new.py", "new-file\n\nIts reason.", "into the overlay"),
    ],
)
def test_a_tree_that_cannot_be_written_back_costs_no_patch(
    file, message, complaint, tree, tmp_path
):
    earlier = tmp_path / "01-earlier.patch"
    earlier.touch()
    (tree / file).write_text("changed\n")
    if message:
        horovod_tree.commit(tree, message)
    with pytest.raises(SystemExit, match=complaint):
        horovod_tree.write_patches(tree, tmp_path)
    assert list(tmp_path.glob("*.patch")) == [earlier]


def test_no_patch_rewrites_what_another_adds(written):
    """Then every line that a patch adds is still in the end result."""

    def lines_added(*command):
        return sum(int(line.split()[0]) for line in git(written, *command).splitlines() if line)

    by_each = lines_added("log", "--numstat", "--format=", f"{horovod_tree.BASE}..HEAD")
    assert by_each == lines_added("diff", "--numstat", horovod_tree.BASE, "HEAD")

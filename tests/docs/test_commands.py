"""Every command on every page is run, or is marked as one that CI cannot run."""

import json
import re
import shutil

import pytest

from hvdbook.content import catalog
from tests.conftest import set_up
from tests.support import photos
from tests.support.jobs import CHOSEN, ROOT, copy_project, hvdbook
from tests.support.pages import MARK, PAGES, blocks, follow, shortened

# These have tests of their own, which also check what they make: imagenet/test_docs.py,
# test_minimal.py, and for a notebook's own command, launch/test_notebooks.py.
ELSEWHERE = r"LOC_val|im2rec|run \w+_minimal"
MAKE_WEIGHTS = """
import safetensors.torch, torchvision
safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), "model.safetensors")
"""
YOUR_OWN, IMAGENET = "docs/your-own.md", "docs/imagenet.md"


def commands(page):
    return [line for kind, block in blocks(page) if kind == "sh" for line in shortened(block)]


def case(page):
    # The command in a script, a notebook or a recipe's page launches that file, which other
    # tests do in CI.
    slow = page.endswith(".py") or (page.startswith("docs/recipes/") and "README" not in page)
    if slow or page == "docs/doctor.md":
        return pytest.param(page, marks=pytest.mark.full)
    return pytest.param(
        page, marks=pytest.mark.cluster if page == "docs/mpi.md" else pytest.mark.more
    )


@pytest.fixture
def clone(tmp_path):
    root = copy_project(tmp_path / "clone")
    for name in ("tests", "scripts", "benchmarks"):
        shutil.copytree(ROOT / name, root / name)
    shutil.copytree(ROOT / ".ci", root / ".ci")
    shutil.copy(ROOT / "Makefile", root)
    return root


def read_through(page, root):
    """Follows a page from top to bottom, and returns what each block printed."""
    text = " ".join(commands(page))
    needed = {s.framework for name, s in catalog.everything().items() if name in text}
    needed |= {name for name in ("mxnet", "pytorch", "tensorflow") if f" {name}" in text}
    if not needed <= set(CHOSEN):
        pytest.skip(f"needs {needed}")
    for name in needed:
        set_up(name)
    if page == IMAGENET:
        for folder in (root, root / "mine"):
            photos.write_digits(folder, train=40, val=11)
        hvdbook("exec", "pytorch", "--", "python", "-c", MAKE_WEIGHTS, cwd=root).ok()
    return [follow(*block, root) for block in blocks(page) if not re.search(ELSEWHERE, block[1])]


@pytest.mark.parametrize("page", [case(p) for p in PAGES if commands(p) and p != YOUR_OWN])
def test_a_pages_commands_run(page, clone):
    traced = re.findall(r"(?m)^\+ \S", "".join(read_through(page, clone)))
    assert traced, "the shell ran nothing"


@pytest.mark.more
def test_your_own_model_and_data_give_what_the_page_promises(clone):
    output = "".join(read_through(YOUR_OWN, clone))
    accuracies = re.findall(r"epoch 10 .* accuracy ([\d.]+)%", output)
    assert len(accuracies) == 4 and min(map(float, accuracies)) > 95
    one, two = map(json.loads, output.splitlines()[-2:])
    assert [(run["world_size"], run["val_samples"]) for run in (one, two)] == [(1, 601), (2, 601)]
    assert one["val_loss"] == pytest.approx(two["val_loss"], rel=1e-4)


@pytest.mark.parametrize("page", PAGES)
def test_no_command_hides_from_the_test(page):
    for language, block in blocks(page):
        assert language in ("sh", "python") or language.startswith("{"), block
        assert len(re.findall("(?i)not run", block)) == len(re.findall(MARK, block)), block


def test_a_broken_command_is_caught_unless_it_is_marked(clone):
    block = "hvdbook list  # fine\n{}hvdbook run no_such_example\ntrue\n"
    with pytest.raises(AssertionError, match="no example named"):
        follow("sh", block.format(""), clone)
    assert "pytorch_mnist" in follow("sh", block.format("# Not run in CI: a reason.\n"), clone)

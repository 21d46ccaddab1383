"""Every command on every page is run, or is marked as one that CI cannot run."""

import re
import shutil

import pytest

from hvdbook.content import catalog
from tests.conftest import set_up
from tests.support import photos
from tests.support.jobs import CHOSEN, RECIPES, ROOT, copy_project, hvdbook, write
from tests.support.pages import (
    PAGES,
    assert_was_printed,
    blocks,
    blocks_in,
    follow,
    shortened,
    stall_warning,
)
from tests.support.recipes import IN_ITS_OWN_NETWORK, without_a_network

# These have tests of their own, which also check what they make: imagenet/test_docs.py,
# test_minimal.py, and for a notebook's own command, lab/test_notebooks.py.
ELSEWHERE = r"LOC_val|im2rec|run \w+_minimal"
MAKE_WEIGHTS = """
import safetensors.torch, torchvision
safetensors.torch.save_file(torchvision.models.resnet18().state_dict(), "model.safetensors")
"""
STALL = """
import horovod.torch as hvd, time, torch
hvd.init()
hvd.allreduce(torch.ones(1), name="loss") if hvd.rank() == 0 else time.sleep(30)
"""
YOUR_OWN = "docs/tutorials/your-own.md"
BRING_YOUR_OWN = "docs/tutorials/bring-your-own.md"
IMAGENET = "docs/how-to/imagenet.md"
# Slow pages, whose commands other tests run in CI in much the same form.
LEFT_OUT_OF_CI = {
    IMAGENET,
    "docs/concepts/shared-memory.md",
    "docs/how-to/check.md",
    "docs/how-to/doctor.md",
    "docs/how-to/gpus.md",
    "docs/how-to/scaling.md",
    "docs/how-to/timeline.md",
    "docs/recipes/README.md",
    "docs/reference/scripts.md",
    "docs/testing.md",
    "docs/tutorials/course.md",
    "notebooks/README.md",
}


def commands(page):
    return [line for block in blocks(page) for line in shortened(block)]


def case(page):
    # The command in a script, a notebook or a recipe's page launches that file, which other
    # tests do in CI.
    slow = page.endswith(".py") or (page.startswith("docs/recipes/") and "README" not in page)
    if slow or page in LEFT_OUT_OF_CI:
        return pytest.param(page, marks=pytest.mark.full)
    return pytest.param(
        page, marks=pytest.mark.cluster if page == "docs/how-to/mpi.md" else pytest.mark.more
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
    """Follows a page from top to bottom, and returns what each block of commands printed."""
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
    isolated = [s for name, s in RECIPES.items() if s.starts_ranks and f"run {name}" in text]
    for recipe in isolated:
        without_a_network(recipe)
    around = IN_ITS_OWN_NETWORK if isolated else []
    outputs = []
    for block in blocks(page):
        if block.language == "text":  # what the commands above it print
            assert_was_printed(block, outputs[-1])
        elif not re.search(ELSEWHERE, block.text) and (output := follow(block, root, around)):
            outputs.append(output)
    return outputs


@pytest.mark.parametrize(
    "page", [case(p) for p in PAGES if commands(p) and p not in (YOUR_OWN, BRING_YOUR_OWN)]
)
def test_a_pages_commands_run(page, clone):
    traced = re.findall(r"(?m)^\+ \S", "".join(read_through(page, clone)))
    assert traced, "the shell ran nothing"


def reports_in(outputs):
    return [output for output in outputs if output.startswith("+ python3 -m hvdbook check")]


def is_clean(report):
    return report.endswith("0 error(s), 0 warning(s).\n")


@pytest.mark.full
def test_your_own_model_and_data_give_what_the_page_promises(clone):
    outputs = read_through(YOUR_OWN, clone)
    accuracies = re.findall(r"epoch 10 .* val_accuracy ([\d.]+)", "".join(outputs))
    assert len(accuracies) == 4 and min(map(float, accuracies)) > 0.95
    (by_hand,) = [output for output in outputs if "module_mnist.py -np 1" in output]
    one, two = map(float, re.findall(r"val_loss ([\d.]+)", by_hand))
    assert one == pytest.approx(two, abs=1e-4)
    reports = reports_in(outputs)
    assert len(reports) == 4 and all(map(is_clean, reports)), reports
    for report in reports[:3]:
        assert "it equals one process" in report and "Not checked" not in report, report


@pytest.mark.full
def test_each_inherited_script_has_the_two_mistakes_until_it_is_fixed(clone):
    reports = reports_in(read_through(BRING_YOUR_OWN, clone))
    assert len(reports) == 8
    for report in reports[:4]:
        findings = re.findall(r"(?m)^(?:ERROR|WARNING) (\S+)", report)
        assert sorted(findings) == ["no-broadcast", "shared-file"], report
    for report in reports[4:]:
        assert is_clean(report), report


def test_troubleshooting_shows_the_stall_warning_as_it_is_printed(pytorch, tmp_path):
    script = write(tmp_path / "stall.py", STALL)
    times = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 4}
    run = hvdbook("run", script, env=times, timeout=120)
    assert_was_printed(stall_warning(), run.output)


@pytest.mark.parametrize("page", PAGES)
def test_no_command_hides_from_the_test_or_needs_more_than_a_clone(page):
    assert not re.search(r"(?m)^ +```", (ROOT / page).read_text()), "an indented block is not run"
    for block in blocks(page):
        assert block.language in ("sh", "python", "text") or block.language.startswith("{"), block
        assert "not run in" not in block.text.lower(), "readers would see this"
        assert not re.search(r"(?m)^hvdbook ", block.text), "a clone has no such command"


def test_the_readme_shows_lines_of_the_minimal_script():
    (block,) = [block for block in blocks("README.md") if block.language == "python"]
    source = catalog.examples()["pytorch_minimal"].path.read_text()
    lines = [line for line in block.text.splitlines() if line and not line.startswith("#")]
    assert len(lines) > 4 and all(line in source for line in lines)


def test_a_broken_command_is_caught_unless_it_is_marked(clone):
    fenced = "```sh\npython3 -m hvdbook run no_such_example\ntrue\n```\n"
    broken, marked = blocks_in(f"{fenced}\n<!-- Not run in CI: a reason -->\n{fenced}")
    with pytest.raises(AssertionError, match="no example named"):
        follow(broken, clone)
    assert follow(marked, clone) == ""


def test_an_output_that_was_not_printed_is_caught():
    (block,) = blocks_in("```text\nepoch 1  loss 0.52\n…\nThe ranks are equal.\n```\n")
    assert_was_printed(block, "epoch 3 loss 1.5\nepoch 4 loss 1.2\nThe ranks are equal.\n")
    with pytest.raises(AssertionError, match="The ranks are equal"):
        assert_was_printed(block, "epoch 3 loss 1.5\nThe ranks differ.\n")

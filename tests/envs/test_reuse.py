"""What a change to Horovod makes set-up do again, and what it takes from earlier set-ups."""

import os
import shutil

import pytest

from hvdbook.envs import changes, install, machine, specs
from hvdbook.envs.environments import Environment
from hvdbook.errors import UserError
from tests.support.jobs import copy_project, hvdbook, write

PYTHON = machine.Python("/a", "3.11", True, True, True)
PATCH = "A reason.\n\n--- a/{0}\n+++ b/{0}\n@@ -1 +1 @@\n-old\n+new\n"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the pins, the patches and the overlay, which set-up reads in the place of ours."""
    for module, name in ((specs, "PINS"), (changes, "PATCHES"), (changes, "OVERLAY")):
        copy = shutil.copytree(getattr(module, name), tmp_path / name.lower())
        monkeypatch.setattr(module, name, copy)
    return tmp_path


def identity():
    environment = Environment(specs.FRAMEWORKS["pytorch"], PYTHON, None)
    record = environment.record()
    return {"name": environment.path.name, "packages": record.packages, "compiled": record.compiled}


@pytest.mark.parametrize(
    ("file", "text", "renewed"),
    [
        ("overlay/horovod/torch/ours.py", "x = 1", {"name"}),
        ("patches/99-a.patch", PATCH.format("horovod/torch/ours.py"), {"name"}),
        ("overlay/horovod/common/ours.cc", "int x;", {"name", "compiled"}),
        ("patches/99-a.patch", PATCH.format("horovod/common/common.h"), {"name", "compiled"}),
        ("patches/99-a.patch", PATCH.format("setup.py"), {"name", "compiled"}),
        (
            "patches/99-a.patch",
            PATCH.format("horovod/a.py") + PATCH.format("CMakeLists.txt"),
            {"name", "compiled"},
        ),
        ("pins/horovod.txt", "horovod==0.28.2", {"name", "compiled"}),
        ("pins/pytorch.txt", "torch==9.9", {"name", "packages", "compiled"}),
        ("pins/common.in", "another-package", {"name", "packages"}),
        ("overlay/horovod/__pycache__/ours.pyc", "", set()),
        ("overlay/horovod/.ours.py.swp", "", set()),
    ],
)
def test_a_change_renews_only_what_it_goes_into(package, file, text, renewed):
    before = identity()
    write(package / file, text)
    assert {part for part, value in identity().items() if value != before[part]} == renewed


def test_a_patch_that_the_overlay_would_undo_is_refused(package):
    changes.check_no_patch_is_covered()
    write(package / "overlay/horovod/a.py", "")
    write(package / "patches/99-a.patch", PATCH.format("horovod/a.py"))
    with pytest.raises(UserError, match=r"99-a\.patch changes horovod/a\.py"):
        changes.check_no_patch_is_covered()


PROGRAM = """
import horovod.{module} as hvd
from horovod.common import ours
hvd.init()
print(ours.ANSWER, hvd.allgather_object(hvd.rank()), flush=True)
"""


@pytest.fixture
def second_home(any_framework, tmp_path, monkeypatch):
    """A home with a copy of the real environment, so that the real one is never at stake."""
    real = install.ensure(specs.FRAMEWORKS[any_framework])
    compiled = real.path.parent / "compiled" / real.record().compiled
    monkeypatch.setenv("HVDBOOK_HOME", str(tmp_path / "home"))
    copy = Environment.locate(real.spec)
    shutil.copytree(compiled, tmp_path / "home/compiled" / compiled.name)
    same_disk = real.path.stat().st_dev == tmp_path.stat().st_dev
    copy_file = os.link if same_disk else shutil.copy2
    shutil.copytree(real.path, copy.path, symlinks=True, copy_function=copy_file)
    for script in copy.path.glob("bin/*"):
        if not script.is_symlink() and bytes(real.path) in script.read_bytes():
            text = script.read_bytes().replace(bytes(real.path), bytes(copy.path))
            script.unlink()  # it may be a link to the real one
            script.write_bytes(text)
            script.chmod(0o755)
    copy.mark_ready()
    yield copy
    shutil.rmtree(tmp_path / "home")


def test_a_module_of_ours_arrives_with_no_compiler_and_no_index(second_home, tmp_path):
    earlier, spec = second_home.path, second_home.spec
    clone = copy_project(tmp_path / "clone")
    write(clone / "hvdbook/engine/overlay/horovod/common/ours.py", "ANSWER = 42\n")
    bare = {"CXX": "false", "CC": "false", "PIP_NO_INDEX": 1}
    output = hvdbook("setup", spec.name, root=clone, env=bare).ok().output
    assert "share the packages" in output and "cached libraries" in output
    assert not list(earlier.glob("lib/*/site-packages/horovod/common/ours.py"))
    assert list(earlier.glob("lib/*/site-packages/horovod/*/mpi_lib*.so"))

    assert f"Removed {earlier.name}" in hvdbook("envs", "--prune", root=clone).ok().output
    assert not earlier.exists()
    program = write(tmp_path / "uses_it.py", PROGRAM.format(module=spec.module))
    run = hvdbook("run", program, root=clone, env=bare).ok()
    assert run.lines(0) == run.lines(1) == ["42 [0, 1]"]


def test_a_failed_smoke_test_keeps_the_build_for_the_next_try(second_home):
    second_home.marker.rename(second_home.untested_marker)
    fault = write(second_home.site_packages / "sitecustomize.py", "import os; os._exit(1)")
    hvdbook("setup", second_home.spec.name).fails_with("test a two-rank", "The build is kept")
    assert not second_home.ready

    fault.unlink()
    output = hvdbook("setup", second_home.spec.name).ok().output
    assert "[1/1] test" in output and second_home.ready

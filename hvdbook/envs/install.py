"""Creates an environment: installs packages, builds the patched Horovod, and tests the build."""

from __future__ import annotations

import contextlib
import errno
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from hvdbook.envs import changes, cuda, machine, reuse
from hvdbook.envs.environments import Environment, Record, downloads, gpu_choice, home, log_path
from hvdbook.envs.plans import FROM_NOTHING, SMOKE_TEST_TITLE, all_steps, smoke_test_step
from hvdbook.envs.specs import SPECS, Spec
from hvdbook.envs.steps import DISK_FULL, Progress, Step, clock, say
from hvdbook.errors import UserError
from hvdbook.launcher_variables import ALLOCATION_PREFIXES

# These would send packages elsewhere, or make pip skip some.
FOREIGN = {"PYTHONPATH", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_NO_DEPS"}


def clean_variables(environment: Environment, scratch: Path) -> dict[str, str]:
    """The user's variables, without any that would affect the build or its test."""
    inherited = environment.variables()
    return {
        **{
            name: value
            for name, value in inherited.items()
            if name not in FOREIGN and not name.startswith(("HOROVOD_", *ALLOCATION_PREFIXES))
        },
        "HOROVOD_CMAKE": inherited.get("HOROVOD_CMAKE") or environment.program("cmake"),
        "MAKEFLAGS": f"-j{machine.build_jobs()}",
        "TMPDIR": str(scratch),  # /tmp is often too small for PyTorch's wheels
        "PYTHONUNBUFFERED": "1",
    }


def build_variables(
    environment: Environment, scratch: Path, compiles: bool = True
) -> dict[str, str]:
    return {
        **clean_variables(environment, scratch),
        **environment.build_options(),
        **(cuda.build_variables(environment) if compiles else {}),
    }


def check_nothing_has_changed(environment: Environment, record: Record) -> None:
    """Otherwise a build from the old files would be stored under the digest of the new ones."""
    now = replace(environment)  # a copy recomputes its cached path
    if (now.path, now.record()) != (environment.path, record):
        raise UserError("the pins or Horovod's changes were edited during set-up. Try again.")


def build(
    environment: Environment, steps: Sequence[Step], progress: Progress, compiles: bool
) -> None:
    """Does everything but the two-rank test. On failure, the environment is removed."""
    record = environment.record()
    environment.path.mkdir()
    try:
        scratch = Path(tempfile.mkdtemp(prefix="build-", dir=environment.path))
        progress.run(steps, scratch, build_variables(environment, scratch, compiles))
        check_nothing_has_changed(environment, record)
        if compiles:
            reuse.keep_compiled(environment, scratch)
        shutil.rmtree(scratch)
        shutil.rmtree(downloads(environment.spec), ignore_errors=True)
        environment.untested_marker.touch()
    except BaseException:
        shutil.rmtree(environment.path, ignore_errors=True)
        raise


def run_smoke_test(environment: Environment, steps: Sequence[Step], progress: Progress) -> None:
    progress.run(steps, environment.path, clean_variables(environment, environment.path))
    environment.mark_ready()
    environment.untested_marker.unlink()


def make(environment: Environment, log: TextIO, earlier: reuse.Reuse = FROM_NOTHING) -> None:
    spec = environment.spec
    if environment.untested_marker.exists() and spec.module:
        return run_smoke_test(
            environment, [smoke_test_step(environment, earlier)], Progress(1, log)
        )
    compiles = bool(spec.module) and not earlier.compiled
    if spec.module:
        changes.check_no_patch_is_covered()
    if compiles:
        machine.check_compiler(spec, log)
    if compiles and spec.cuda:
        cuda.find_toolkit(spec)
        say(cuda.requirements(spec))
    environment.marker.unlink(missing_ok=True)  # first, as the removal may be interrupted
    shutil.rmtree(environment.path, ignore_errors=True)
    if not earlier.packages:
        machine.check_disk(spec, home())
    steps = all_steps(environment, earlier)
    progress = Progress(len(steps), log)
    build(
        environment, [step for step in steps if step.title != SMOKE_TEST_TITLE], progress, compiles
    )
    run_smoke_test(
        environment, [step for step in steps if step.title == SMOKE_TEST_TITLE], progress
    )


@contextlib.contextmanager
def locked(spec: Spec) -> Iterator[None]:
    """Allows one set-up per name at a time. The kernel frees the lock however its holder exits."""
    import fcntl  # Windows has none, and must get as far as the platform check

    with (home() / f"{spec.name}.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another set-up of {spec.name}. Its log: {log_path(spec)}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def logged(path: Path) -> Iterator[TextIO]:
    """Adds the log's path to any UserError raised inside the block."""
    with path.open("w") as log:
        try:
            yield log
        except UserError as error:
            print(f"\n{error}", file=log)
            raise UserError(f"{error}\nLog: {log.name}") from None


def set_up(environment: Environment, earlier: reuse.Reuse = FROM_NOTHING) -> None:
    spec, started = environment.spec, time.monotonic()
    say(f"Setting up {spec.name} on Python {environment.base.version}. This happens once.")
    with logged(log_path(spec)) as log:
        print(environment, file=log, flush=True)
        make(environment, log, earlier)
    say(f"Set up {spec.name} in {clock(time.monotonic() - started)}.")
    if environment.siblings():
        say(f"There are other environments of {spec.name}. `hvdbook envs` lists and removes them.")


def choose(name: str, gpu: bool, force: bool = False) -> Environment:
    """Make a framework's name mean its GPU build, or its CPU build, from now on."""
    if not gpu:
        gpu_choice(name).unlink(missing_ok=True)
        return ensure(SPECS[name], force)
    environment = ensure(cuda.spec_for(name), force)
    gpu_choice(name).touch()  # only now: a failed build must leave the choice as it was
    return environment


@contextlib.contextmanager
def working_in_the_home(spec: Spec) -> Iterator[None]:
    """Holds the name's lock, and explains a home that is full or cannot be written."""
    try:
        home().mkdir(parents=True, exist_ok=True)
        with locked(spec):
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"{DISK_FULL}\nLog: {log_path(spec)}") from None
        raise UserError(
            f"cannot set up in {home()}: {error}. Set HVDBOOK_HOME to a folder that you can write."
        ) from None


def ensure(spec: Spec, force: bool = False) -> Environment:
    """The spec's environment, made first if it is not ready."""
    environment = Environment.locate(spec)
    if environment.ready and not force:
        return environment
    with working_in_the_home(environment.spec):
        if force:
            environment.untested_marker.unlink(missing_ok=True)
            set_up(environment)
            reuse.drop_compiled_of_others(environment)
        elif not environment.ready:  # whoever held the lock may have made it
            set_up(environment, reuse.find(environment))
    return environment

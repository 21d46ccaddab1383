"""Makes an environment: packages, Horovod's patched build, and the proof that it works."""

from __future__ import annotations

import contextlib
import errno
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from hvdbook.envs import changes, cuda, machine, reuse
from hvdbook.envs.environments import Environment, Record, gpu_choice, home, log_path
from hvdbook.envs.plans import FROM_NOTHING, all_steps
from hvdbook.envs.specs import SPECS, Spec
from hvdbook.envs.steps import DISK_FULL, clock, run_step, say
from hvdbook.errors import UserError

# These would send packages elsewhere, or make pip skip some.
FOREIGN = {"PYTHONPATH", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_NO_DEPS"}


def build_variables(
    environment: Environment, scratch: Path, compiles: bool = True
) -> dict[str, str]:
    """The user's variables, less any that would make this build differ from its name."""
    inherited = environment.variables()
    return {
        **{k: v for k, v in inherited.items() if k not in FOREIGN and not k.startswith("HOROVOD_")},
        **environment.build_options(),
        **(cuda.build_variables(environment) if compiles else {}),
        "HOROVOD_CMAKE": inherited.get("HOROVOD_CMAKE") or environment.program("cmake"),
        "MAKEFLAGS": f"-j{machine.build_jobs()}",
        "TMPDIR": str(scratch),  # /tmp is often too small for PyTorch's wheels
        "OMPI_MCA_orte_tmpdir_base": tempfile.gettempdir(),  # a socket's path must be short
        "PYTHONUNBUFFERED": "1",
    }


def check_nothing_has_changed(environment: Environment, record: Record) -> None:
    """Or what was built from the old files would be kept under the name of the new ones."""
    now = replace(environment)  # a copy works out its path afresh
    if (now.path, now.record()) != (environment.path, record):
        raise UserError("the pins or Horovod's changes were edited during set-up. Try again.")


def make(environment: Environment, log: TextIO, earlier: reuse.Reuse = FROM_NOTHING) -> None:
    """It is ready at the end, or gone."""
    spec = environment.recipe
    record = environment.record()
    compiles = bool(spec.module) and not earlier.compiled
    if spec.module:
        changes.check_no_patch_is_covered()
    if compiles:
        machine.check_compiler(spec, log)
    if compiles and spec.cuda:
        cuda.find_toolkit(spec)
    environment.marker.unlink(missing_ok=True)  # first, as the removal may be interrupted
    shutil.rmtree(environment.path, ignore_errors=True)
    if not earlier.packages:
        machine.check_disk(spec, home())
    environment.path.mkdir()
    try:
        scratch = Path(tempfile.mkdtemp(prefix="build-", dir=environment.path))
        variables = build_variables(environment, scratch, compiles)
        steps = all_steps(environment, earlier)
        for number, step in enumerate(steps, 1):
            run_step(step, f"  [{number}/{len(steps)}] {step.title}", scratch, variables, log)
        check_nothing_has_changed(environment, record)
        if compiles:
            reuse.keep_compiled(environment, scratch)
        shutil.rmtree(scratch)
        environment.mark_ready()
    except BaseException:
        shutil.rmtree(environment.path, ignore_errors=True)
        raise


@contextlib.contextmanager
def locked(recipe: Spec) -> Iterator[None]:
    """One set-up of a name at a time. The kernel frees the lock however its holder ends."""
    import fcntl  # Windows has none, and must get as far as the platform check

    with (home() / f"{recipe.name}.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another set-up of {recipe.name}. Its log: {log_path(recipe)}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def set_up(environment: Environment, earlier: reuse.Reuse = FROM_NOTHING) -> None:
    recipe, started = environment.recipe, time.monotonic()
    say(f"Setting up {recipe.name} on Python {environment.base.version}. This happens once.")
    with log_path(recipe).open("w") as log:
        print(environment, file=log, flush=True)
        try:
            make(environment, log, earlier)
        except UserError as error:
            print(f"\n{error}", file=log)
            raise UserError(f"{error}\nLog: {log.name}") from None
    say(f"Set up {recipe.name} in {clock(time.monotonic() - started)}.")
    if environment.siblings():
        say(
            f"There are other environments of {recipe.name}. `hvdbook envs` lists and removes them."
        )


def choose(name: str, gpu: bool, force: bool = False) -> Environment:
    """Make a framework's name mean its GPU build, or its CPU build, from now on."""
    if not gpu:
        gpu_choice(name).unlink(missing_ok=True)
        return ensure(SPECS[name], force)
    environment = ensure(cuda.recipe_for(name), force)
    gpu_choice(name).touch()  # only now: a failed build must leave the choice as it was
    return environment


def ensure(recipe: Spec, force: bool = False) -> Environment:
    """The spec's environment, made first if it is not ready."""
    environment = Environment.locate(recipe)
    if environment.ready and not force:
        return environment
    try:
        home().mkdir(parents=True, exist_ok=True)
        with locked(environment.recipe):
            if force:
                set_up(environment)
                reuse.drop_compiled_of_others(environment)
            elif not environment.ready:  # whoever held the lock may have made it
                set_up(environment, reuse.find(environment))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"{DISK_FULL}\nLog: {log_path(recipe)}") from None
        raise UserError(
            f"cannot set up in {home()}: {error}. Set HVDBOOK_HOME to a folder that you can write."
        ) from None
    return environment

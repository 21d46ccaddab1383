"""Makes an environment: packages, Horovod's patched build, and the proof that it works."""

from __future__ import annotations

import contextlib
import errno
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hvdbook import cuda, machine
from hvdbook.environments import Environment, gpu_choice, home, log_path
from hvdbook.errors import UserError
from hvdbook.recipes import PINS, RECIPES, Recipe, patches
from hvdbook.steps import DISK_FULL, Step, clock, run_step, say

SOURCE = "horovod-0.28.1"
PROBE = Path(__file__).resolve().parent / "probes" / "allreduce.py"
CHECK_NETWORK = "Check that pip reaches its index (`pip config list`), and try again."
# These would send packages elsewhere, or make pip skip some.
FOREIGN = {"PYTHONPATH", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_NO_DEPS"}


def package_steps(environment: Environment) -> list[Step]:
    recipe = environment.recipe
    # The pins are constraints, so a CPU wheel of PyTorch brings none of the NVIDIA packages.
    pip = [environment.program("pip"), "install", "--no-compile", "-c", str(recipe.pins)]
    commands = [
        [environment.base.path, "-m", "venv", str(environment.path)],
        [*pip, "-r", str(recipe.wanted)],
        *([*pip, "--no-deps", name] for name in recipe.bare),
    ]
    return [Step("install the pinned packages", commands, CHECK_NETWORK)]


def source_steps(environment: Environment) -> list[Step]:
    """Leave Horovod's patched source in the working folder."""
    python = environment.program("python")
    download = [environment.program("pip"), "download", "--no-deps", "--no-build-isolation"]
    download += ["--no-binary", "horovod", "--require-hashes", "-r", str(PINS / "horovod.txt")]
    return [
        Step(
            f"fetch {SOURCE}",
            [download, [python, "-m", "tarfile", "--extract", f"{SOURCE}.tar.gz", "."]],
            CHECK_NETWORK,
        ),
        Step(
            "patch Horovod",
            [[python, "-m", "patch_ng", "-d", SOURCE, str(patch)] for patch in patches()],
            "A patch no longer applies. Restore hvdbook/patches, or mend the last one in the log.",
        ),
    ]


def all_steps(environment: Environment) -> list[Step]:
    python, module = environment.program("python"), environment.recipe.module
    # On all cores, where pip would use one. Files that are no valid Python are of no concern.
    code = "import compileall, sys; compileall.compile_dir(sys.prefix, quiet=2, workers=0)"
    # From Python 3.12 its workers need a socket, whose path must be shorter than our TMPDIR may be.
    compile_all = ["env", "-u", "TMPDIR", python, "-c", code]
    precompile = Step("precompile, for quick starts", [compile_all], "Try again.")
    if module is None:
        return [*package_steps(environment), precompile]

    controllers = ["Gloo", "MPI"] if environment.mpi else ["Gloo"]
    without_mpi = " If MPI is at fault, set HOROVOD_WITHOUT_MPI=1." if environment.mpi else ""
    build = [environment.program("pip"), "install", "--verbose", "--no-deps", "--no-cache-dir"]
    launch = [environment.program("horovodrun"), "-np", "2"]
    gpu = bool(environment.recipe.cuda)
    prove = [python, str(PROBE), module, *["nccl"] * gpu]
    return [
        *package_steps(environment),
        precompile,
        *source_steps(environment),
        Step(
            f"compile Horovod with {' and '.join(controllers + ['NCCL'] * gpu)}",
            [*cuda.link_libraries(environment), [*build, "--no-build-isolation", f"./{SOURCE}"]],
            "Name a compiler that is known to work (gcc 12 or 15) in CC and CXX." + without_mpi,
        ),
        Step(
            "prove a two-rank allreduce",
            [[*launch, f"--{name.lower()}", *prove] for name in controllers],
            "Check that processes may connect to each other on 127.0.0.1." + without_mpi,
            timeout=300,
        ),
    ]


def build_variables(environment: Environment, scratch: Path) -> dict[str, str]:
    """The user's variables, less any that would make this build differ from its name."""
    inherited = environment.variables()
    return {
        **{k: v for k, v in inherited.items() if k not in FOREIGN and not k.startswith("HOROVOD_")},
        **environment.build_options(),
        **cuda.build_variables(environment),
        "HOROVOD_CMAKE": inherited.get("HOROVOD_CMAKE") or environment.program("cmake"),
        "MAKEFLAGS": f"-j{machine.build_jobs()}",
        "TMPDIR": str(scratch),  # /tmp is often too small for PyTorch's wheels
        "OMPI_MCA_orte_tmpdir_base": tempfile.gettempdir(),  # a socket's path must be short
        "PYTHONUNBUFFERED": "1",
    }


def make(environment: Environment, log: TextIO) -> None:
    """Make it from nothing. It is ready at the end, or gone."""
    recipe = environment.recipe
    if recipe.module:
        machine.check_compiler(recipe, log)
    if recipe.cuda:
        cuda.find_toolkit(recipe)
    environment.marker.unlink(missing_ok=True)  # first, as the removal may be interrupted
    shutil.rmtree(environment.path, ignore_errors=True)
    machine.check_disk(recipe, home())
    environment.path.mkdir()
    try:
        scratch = Path(tempfile.mkdtemp(prefix="build-", dir=environment.path))
        variables, steps = build_variables(environment, scratch), all_steps(environment)
        for number, step in enumerate(steps, 1):
            run_step(step, f"  [{number}/{len(steps)}] {step.title}", scratch, variables, log)
        shutil.rmtree(scratch)
        environment.marker.touch()
    except BaseException:
        shutil.rmtree(environment.path, ignore_errors=True)
        raise


@contextlib.contextmanager
def locked(recipe: Recipe) -> Iterator[None]:
    """One set-up of a name at a time. The kernel frees the lock however its holder ends."""
    import fcntl  # Windows has none, and must get as far as the platform check

    with (home() / f"{recipe.name}.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another set-up of {recipe.name}. Its log: {log_path(recipe)}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def set_up(environment: Environment) -> None:
    recipe, started = environment.recipe, time.monotonic()
    say(f"Setting up {recipe.name} on Python {environment.base.version}. This happens once.")
    with log_path(recipe).open("w") as log:
        print(environment, file=log, flush=True)
        try:
            make(environment, log)
        except UserError as error:
            print(f"\n{error}", file=log)
            raise UserError(f"{error}\nLog: {log.name}") from None
    say(f"Set up {recipe.name} in {clock(time.monotonic() - started)}.")
    for other in environment.siblings():
        say(f"Made from other pins, Python or MPI; delete it if you no longer use it: {other}")


def choose(name: str, gpu: bool, force: bool = False) -> Environment:
    """Make a framework's name mean its GPU build, or its CPU build, from now on."""
    if not gpu:
        gpu_choice(name).unlink(missing_ok=True)
        return ensure(RECIPES[name], force)
    environment = ensure(cuda.recipe_for(name), force)
    gpu_choice(name).touch()  # only now: a failed build must leave the choice as it was
    return environment


def ensure(recipe: Recipe, force: bool = False) -> Environment:
    """The recipe's environment, made first if it is not ready."""
    environment = Environment.locate(recipe)
    if environment.ready and not force:
        return environment
    try:
        home().mkdir(parents=True, exist_ok=True)
        with locked(recipe):
            if force or not environment.ready:  # whoever held the lock may have made it
                set_up(environment)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"{DISK_FULL}\nLog: {log_path(recipe)}") from None
        raise UserError(
            f"cannot set up in {home()}: {error}. Set HVDBOOK_HOME to a folder that you can write."
        ) from None
    return environment

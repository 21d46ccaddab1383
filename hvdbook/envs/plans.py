"""The steps of a set-up, as commands. They run in a scratch folder inside the new environment."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from hvdbook.envs import changes, cuda
from hvdbook.envs.environments import Environment, downloads
from hvdbook.envs.reuse import RELEASE, Reuse
from hvdbook.envs.specs import PINS
from hvdbook.envs.steps import Step
from hvdbook.files import PACKAGE

SOURCE = RELEASE  # the folder that the release unpacks to
SMOKE_TEST = PACKAGE / "envs/in_env/smoke_test.py"
UV = PACKAGE / "envs/in_env/install_with_uv.py"
PRECOMPILE = PACKAGE / "envs/in_env/precompile.py"
CHECK_NETWORK = "Check that pip reaches its index (`pip config list`), and try again."
CHECK_LOOPBACK = "Check that processes may connect to each other on 127.0.0.1."
SMOKE_TEST_TITLE = "test a two-rank training step"
SMOKE_TEST_SECONDS = 300
FROM_NOTHING = Reuse()


def start_afresh(environment: Environment) -> str:
    spec = environment.spec
    flags = "--gpu --force" if spec.cuda else "--force"
    return f"To rebuild from scratch: hvdbook setup {spec.framework} {flags}"


def install_pins(environment: Environment) -> list[list[str]]:
    """Installs a framework's large packages with uv, which fetches and unpacks them in parallel."""
    spec = environment.spec
    # The pins are constraints, so a CPU wheel of PyTorch brings none of the NVIDIA packages.
    pinned = ["-c", str(spec.pins)]
    pip = [environment.program("pip"), "install", "--no-compile", *pinned]
    if not spec.module:
        return [[*pip, "-r", str(spec.wanted)]]
    uv = [environment.program("python"), str(UV), "--cache-dir", str(downloads(spec)), *pinned]
    bare = [[*uv, "--no-deps", name] for name in spec.bare]
    return [[*pip, "uv"], [*uv, "-r", str(spec.wanted)], *bare]


def package_steps(environment: Environment) -> list[Step]:
    make_venv = [environment.base.path, "-m", "venv", str(environment.path)]
    commands = [make_venv, *install_pins(environment)]
    return [Step("install the pinned packages", commands, CHECK_NETWORK)]


def precompile_step(environment: Environment) -> Step:
    python = environment.program("python")
    if environment.spec.module:
        command = [python, str(PRECOMPILE), environment.spec.module]
    else:  # uses all cores, unlike pip. Files that are not valid Python are ignored
        code = "import compileall, sys; compileall.compile_dir(sys.prefix, quiet=2, workers=0)"
        command = [python, "-c", code]
    return Step("precompile, for quick starts", [outside_the_scratch(command)], "Try again.")


def outside_the_scratch(command: list[str]) -> list[str]:
    """For a command that creates sockets in TMPDIR, because socket paths must be short."""
    return ["env", f"TMPDIR={tempfile.gettempdir()}", *command]


def sharing_step(environment: Environment, earlier: Path) -> Step:
    """Hard links cost no disk, and either environment can be removed without harm to the other.

    pip, uv and sed replace a file and never write into it, so the earlier one stays as it is.
    """
    parts = [str(path) for path in earlier.iterdir() if path.name != environment.marker.name]
    link_or_copy = ["sh", "-c", 'cp -al "$@" || cp -a "$@"', "cp", *parts, str(environment.path)]
    # These files contain their environment's path, for example in a shebang line.
    scripts = [
        str(environment.path / path.relative_to(earlier))
        for path in [earlier / "pyvenv.cfg", *earlier.glob("bin/*")]
        if path.is_file() and not path.is_symlink() and earlier.name.encode() in path.read_bytes()
    ]
    rename = ["sed", "-i", f"s/{earlier.name}/{environment.path.name}/g", *scripts]
    # There is nothing to install, unless someone has changed a pinned package in the earlier one.
    commands = [link_or_copy, rename, *install_pins(environment)]
    return Step(f"share the packages of {earlier.name}", commands, start_afresh(environment))


def unpack(environment: Environment, folder: Path) -> list[str]:
    archive = folder / f"{RELEASE}.tar.gz"
    return [environment.program("python"), "-m", "tarfile", "--extract", str(archive), "."]


def fetch_step(environment: Environment) -> Step:
    download = [environment.program("pip"), "download", "--no-deps", "--no-build-isolation"]
    download += ["--no-binary", "horovod", "--require-hashes", "-r", str(PINS / "horovod.txt")]
    return Step(f"fetch {RELEASE}", [download, unpack(environment, Path())], CHECK_NETWORK)


def patch_step(environment: Environment) -> Step:
    apply = [environment.program("python"), "-m", "patch_ng", "-d", SOURCE]
    commands = [[*apply, str(patch)] for patch in changes.patches()]
    for target, path in changes.overlay().items():
        commands.append(["install", "-D", "-m", "644", str(path), f"{SOURCE}/{target}"])
    fix = (
        "A patch no longer applies. Restore hvdbook/engine/patches, "
        "or fix the last patch in the log."
    )
    return Step("patch Horovod", commands, fix)


def source_steps(environment: Environment) -> list[Step]:
    """Leave Horovod's patched source in the working folder."""
    return [fetch_step(environment), patch_step(environment)]


def controllers(environment: Environment) -> list[str]:
    return ["Gloo", "MPI"] if environment.mpi else ["Gloo"]


def without_mpi(environment: Environment) -> str:
    return " If MPI is the cause, set HOROVOD_WITHOUT_MPI=1." if environment.mpi else ""


def install_horovod(environment: Environment) -> list[str]:
    flags = ["--verbose", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
    return [environment.program("pip"), "install", *flags, "--force-reinstall", f"./{SOURCE}"]


def compile_step(environment: Environment) -> Step:
    parts = controllers(environment) + (["NCCL"] if environment.spec.cuda else [])
    commands = [*cuda.link_libraries(environment), install_horovod(environment)]
    fix = "Set CC and CXX to a compiler that is known to work (gcc 12 or 15)."
    title = f"compile Horovod with {' and '.join(parts)}"
    return Step(title, commands, fix + without_mpi(environment))


def install_step(environment: Environment, compiled: Path) -> Step:
    """Copies the cached libraries into setuptools' build folder, so they are packaged as if new."""
    version = environment.base.version.replace(".", "")
    build_folder = f"{SOURCE}/build/lib.linux-x86_64-cpython-{version}"
    commands = [
        *cuda.link_libraries(environment),
        ["mkdir", f"{SOURCE}/build"],
        ["cp", "-R", str(compiled / "lib"), build_folder],
        ["env", "HOROVOD_SKIP_COMPILE=1", *install_horovod(environment)],
    ]
    return Step("install Horovod with its cached libraries", commands, start_afresh(environment))


def smoke_test_commands(
    environment: Environment, module: str, with_controllers: Sequence[str], with_nccl: bool
) -> list[list[str]]:
    launch = outside_the_scratch([environment.program("horovodrun"), "-np", "2"])
    test = [environment.program("python"), str(SMOKE_TEST), module, *["nccl"] * with_nccl]
    return [[*launch, f"--{name.lower()}", *test] for name in with_controllers]


def smoke_test_step(environment: Environment, reuse: Reuse = FROM_NOTHING) -> Step:
    spec = environment.spec
    commands = smoke_test_commands(
        environment, str(spec.module), controllers(environment), bool(spec.cuda)
    )
    fix = CHECK_LOOPBACK + without_mpi(environment)
    if reuse != FROM_NOTHING:
        fix += " Check any change under hvdbook/engine."
    fix += f" The build is kept, and the next set-up only tests it. {start_afresh(environment)}"
    return Step(SMOKE_TEST_TITLE, commands, fix, timeout=SMOKE_TEST_SECONDS)


def all_steps(environment: Environment, reuse: Reuse = FROM_NOTHING) -> list[Step]:
    if reuse.packages:
        steps = [sharing_step(environment, reuse.packages)]
    else:
        steps = [*package_steps(environment), precompile_step(environment)]
    if environment.spec.module is None:
        return steps
    if reuse.compiled:
        commands = [unpack(environment, reuse.compiled)]
        steps.append(Step(f"unpack {RELEASE}", commands, start_afresh(environment)))
        steps += [patch_step(environment), install_step(environment, reuse.compiled)]
    else:
        steps += [*source_steps(environment), compile_step(environment)]
    return [*steps, smoke_test_step(environment, reuse)]

"""The steps of a set-up, as commands. They run in a scratch folder inside the new environment."""

from __future__ import annotations

from pathlib import Path

from hvdbook.envs import changes, cuda
from hvdbook.envs.environments import Environment
from hvdbook.envs.reuse import RELEASE, Reuse
from hvdbook.envs.specs import PINS
from hvdbook.envs.steps import Step
from hvdbook.files import IN_ENV

SOURCE = RELEASE  # the folder that the release unpacks to
PROBE = IN_ENV / "allreduce.py"
CHECK_NETWORK = "Check that pip reaches its index (`pip config list`), and try again."
FROM_NOTHING = Reuse()


def start_afresh(environment: Environment) -> str:
    spec = environment.recipe
    flags = "--gpu --force" if spec.cuda else "--force"
    return f"To take nothing from earlier set-ups: hvdbook setup {spec.framework} {flags}"


def install_pins(environment: Environment) -> list[list[str]]:
    spec = environment.recipe
    # The pins are constraints, so a CPU wheel of PyTorch brings none of the NVIDIA packages.
    pip = [environment.program("pip"), "install", "--no-compile", "-c", str(spec.pins)]
    return [[*pip, "-r", str(spec.wanted)], *([*pip, "--no-deps", name] for name in spec.bare)]


def package_steps(environment: Environment) -> list[Step]:
    make_venv = [environment.base.path, "-m", "venv", str(environment.path)]
    commands = [make_venv, *install_pins(environment)]
    return [Step("install the pinned packages", commands, CHECK_NETWORK)]


def precompile_step(environment: Environment) -> Step:
    # On all cores, where pip would use one. Files that are no valid Python are of no concern.
    code = "import compileall, sys; compileall.compile_dir(sys.prefix, quiet=2, workers=0)"
    # From Python 3.12 its workers need a socket, whose path must be shorter than our TMPDIR may be.
    command = ["env", "-u", "TMPDIR", environment.program("python"), "-c", code]
    return Step("precompile, for quick starts", [command], "Try again.")


def sharing_step(environment: Environment, earlier: Path) -> Step:
    """Hard links cost no disk, and either environment can be removed without harm to the other.

    pip and sed replace a file and never write into it, so the earlier one stays as it is.
    """
    parts = [str(path) for path in earlier.iterdir() if path.name != environment.marker.name]
    link_or_copy = ["sh", "-c", 'cp -al "$@" || cp -a "$@"', "cp", *parts, str(environment.path)]
    # These name their environment, as a script does in its first line.
    scripts = [
        str(environment.path / path.relative_to(earlier))
        for path in [earlier / "pyvenv.cfg", *earlier.glob("bin/*")]
        if path.is_file() and not path.is_symlink() and earlier.name.encode() in path.read_bytes()
    ]
    rename = ["sed", "-i", f"s/{earlier.name}/{environment.path.name}/g", *scripts]
    # pip has nothing to do, unless someone has changed a pinned package in the earlier one.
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
    cure = (
        "A patch no longer applies. Restore hvdbook/engine/patches, "
        "or mend the last one in the log."
    )
    return Step("patch Horovod", commands, cure)


def source_steps(environment: Environment) -> list[Step]:
    """Leave Horovod's patched source in the working folder."""
    return [fetch_step(environment), patch_step(environment)]


def controllers(environment: Environment) -> list[str]:
    return ["Gloo", "MPI"] if environment.mpi else ["Gloo"]


def without_mpi(environment: Environment) -> str:
    return " If MPI is at fault, set HOROVOD_WITHOUT_MPI=1." if environment.mpi else ""


def install_horovod(environment: Environment) -> list[str]:
    flags = ["--verbose", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
    return [environment.program("pip"), "install", *flags, "--force-reinstall", f"./{SOURCE}"]


def compile_step(environment: Environment) -> Step:
    parts = controllers(environment) + (["NCCL"] if environment.recipe.cuda else [])
    commands = [*cuda.link_libraries(environment), install_horovod(environment)]
    cure = "Name a compiler that is known to work (gcc 12 or 15) in CC and CXX."
    title = f"compile Horovod with {' and '.join(parts)}"
    return Step(title, commands, cure + without_mpi(environment))


def install_step(environment: Environment, compiled: Path) -> Step:
    """What lies in setuptools' build folder goes into the package, as if it had just been made."""
    version = environment.base.version.replace(".", "")
    build_folder = f"{SOURCE}/build/lib.linux-x86_64-cpython-{version}"
    commands = [
        *cuda.link_libraries(environment),
        ["mkdir", f"{SOURCE}/build"],
        ["cp", "-R", str(compiled / "lib"), build_folder],
        ["env", "HOROVOD_SKIP_COMPILE=1", *install_horovod(environment)],
    ]
    return Step("install Horovod with its cached libraries", commands, start_afresh(environment))


def proof_step(environment: Environment, reuse: Reuse) -> Step:
    spec = environment.recipe
    launch = [environment.program("horovodrun"), "-np", "2"]
    prove = [environment.program("python"), str(PROBE), str(spec.module)]
    prove += ["nccl"] if spec.cuda else []
    commands = [[*launch, f"--{name.lower()}", *prove] for name in controllers(environment)]
    cure = "Check that processes may connect to each other on 127.0.0.1." + without_mpi(environment)
    if reuse != FROM_NOTHING:
        cure += f" Check any change under hvdbook/engine. {start_afresh(environment)}"
    return Step("prove a two-rank allreduce", commands, cure, timeout=300)


def all_steps(environment: Environment, reuse: Reuse = FROM_NOTHING) -> list[Step]:
    if reuse.packages:
        steps = [sharing_step(environment, reuse.packages)]
    else:
        steps = [*package_steps(environment), precompile_step(environment)]
    if environment.recipe.module is None:
        return steps
    if reuse.compiled:
        commands = [unpack(environment, reuse.compiled)]
        steps.append(Step(f"unpack {RELEASE}", commands, start_afresh(environment)))
        steps += [patch_step(environment), install_step(environment, reuse.compiled)]
    else:
        steps += [*source_steps(environment), compile_step(environment)]
    return [*steps, proof_step(environment, reuse)]

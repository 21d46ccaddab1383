"""Runs the script, with each observer ready for when the script imports its framework.

    python observe.py SETTINGS SCRIPT [flags]

SETTINGS is a JSON object; see hvdbook/check/watch.py. The sandbox may have moved the script and
the paths among its flags, so they are taken from its sandbox.json.
"""

from __future__ import annotations

import importlib
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

from hvdbook import wrapping
from hvdbook.check.in_env.imitation import hosts
from hvdbook.check.in_env.imitation.spawning import Spawning
from hvdbook.check.in_env.observer import collectives, loggers, reads
from hvdbook.check.in_env.observer.hooks import after_import
from hvdbook.check.in_env.observer.recorder import Recorder
from hvdbook.files import flush_text_files
from hvdbook.launcher_variables import own_rank
from hvdbook.wrapping import around

# For each package of ours, the module that acts once the script has imported another. It is
# imported only then, as the script may set variables that NumPy reads at its import.
FRAMEWORKS = {"torch": "pytorch", "tensorflow": "tensorflow", "mxnet": "mxnet"}
KERAS = {"keras": "keras", "tf_keras": "keras"}
OBSERVERS = FRAMEWORKS | KERAS | {"hvd_utils.images.loader": "threaded_loader"}
VARIABLES = {
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "2",  # its warning names a collective inside a graph
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0",
    "HDF5_USE_FILE_LOCKING": "FALSE",  # two writers would crash only now and then
    "TORCHDYNAMO_DISABLE": "1",  # torch.compile would trace the observer, and take minutes
}


def start_observer(name: str, recorder: Recorder, framework: ModuleType) -> None:
    with recorder.carefully("the framework"):
        importlib.import_module(f"hvdbook.check.in_env.{name}").observe(framework, recorder)


def observe_with(package: str, modules: dict[str, str], recorder: Recorder) -> None:
    for imported, module in modules.items():
        after_import(imported, partial(start_observer, f"{package}.{module}", recorder))


def without_our_frames(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1]), wrapping.__file__, "<frozen runpy>", runpy.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format())


def run_script(script: str, flags: list[str], recorder: Recorder) -> None:
    sys.argv = [script, *flags]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    spawning = Spawning(recorder) if "TORCHELASTIC_RUN_ID" in os.environ else None
    try:
        if not (spawning and recorder.settings["spawns"] and spawning.be_a_child(script)):
            _alive = runpy.run_path(script, run_name="__main__")  # keeps its objects alive
    except SystemExit as stop:
        if stop.code:
            raise
    if spawning:
        spawning.release_the_others()
    end(recorder)


def end(recorder: Recorder) -> None:
    if "mxnet" in sys.modules:
        sys.modules["mxnet"].nd.waitall()  # its collectives, and its errors, come late
    recorder.validation.end()
    flush_text_files()  # so that each writer is known
    recorder.emit("end")
    recorder.wait_for_the_others("the end of the script")


def exit_at_once(recorder: Recorder, original: Callable[[int], None], status: int) -> None:
    if status == 0 and recorder.is_the_rank:
        end(recorder)
    original(status)


def main() -> None:
    settings = json.loads(sys.argv[1])
    folder = Path(settings["folder"])
    script, *flags = json.loads((folder / "sandbox.json").read_text())["argv"]
    rank = own_rank()
    os.environ.update(VARIABLES)
    loggers.turn_off(folder / f"logger-{rank}")
    recorder = Recorder(folder, rank, settings)
    hosts.imitate(recorder)
    if flag := settings["local_rank_flag"]:
        flags.insert(0, f"{flag}={os.environ['LOCAL_RANK']}")
    observe_with("observer", OBSERVERS, recorder)
    if settings["imitates_gpus"]:
        observe_with("imitation", FRAMEWORKS, recorder)
    if settings["recording"]:
        observe_with("comparison", FRAMEWORKS | KERAS, recorder)
    reads.observe(recorder)
    collectives.observe(recorder)
    around(os, "_exit", partial(exit_at_once, recorder))
    try:
        run_script(script, flags, recorder)
    except SystemExit as stop:
        is_status = isinstance(stop.code, int)
        recorder.emit("crash", traceback="" if is_status else str(stop.code))
        raise
    except BaseException as error:
        recorder.emit("crash", traceback=without_our_frames(error))
        raise

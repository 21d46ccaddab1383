"""Runs in each rank, as `ranks.py PLAN`: several scripts in turn, as a launch is slow.

The plan is JSON: a `folder` for the notes, a `horovod` to put first on the path, and `runs`, each
with a name, a path, flags, and the step after which the last rank gets SIGTERM. A note holds how
the run ended, and the arrays of its model and of any EMA.
"""

import importlib.util
import json
import pickle
import signal
import sys
import traceback
from pathlib import Path


def arrays_of(model):
    """Copies, by name. A Keras variable has no lasting name, so there its position leads."""
    if hasattr(model, "state_dict"):
        return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    if hasattr(model, "collect_params"):
        return {name: each.data().asnumpy() for name, each in model.collect_params().items()}
    if hasattr(model, "get_params"):
        weights, statistics = model.get_params()
        return {name: array.asnumpy() for name, array in (weights | statistics).items()}
    if isinstance(model, dict):
        return {name: array.asnumpy() for name, array in model.items()}
    return {f"{index} {each.name}": each.numpy() for index, each in enumerate(model.weights)}


def watched(script, note, signal_at):
    class Watched(script.Run):
        def __init__(self, args, state, *more, **options):
            self.watched = state
            super().__init__(args, state, *more, **options)

        def begin_training(self):
            note.setdefault("start", arrays_of(self.watched["model"]))
            super().begin_training()

        def end_step(self):
            if self.updates + 1 == signal_at and script.hvd.rank() == script.hvd.size() - 1:
                signal.raise_signal(signal.SIGTERM)
            super().end_step()

        def finish(self):
            note["end"] = arrays_of(self.watched["model"])
            if "ema" in self.watched:
                note["ema"] = arrays_of(self.watched["ema"])
            super().finish()

    script.Run = Watched


def run(path, flags, signal_at):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    sys.modules["hvd_utils.preemption"].SECONDS_BETWEEN_VOTES = 0  # so that it stops at that step
    note = {"error": None}
    watched(script, note, signal_at)
    sys.argv = [str(path), *flags]
    try:
        script.main()
    except SystemExit as stop:
        note["error"] = str(stop)
    except Exception:
        note["error"] = traceback.format_exc()
    script.hvd.allgather_object(None, name="between runs")
    return script.hvd.rank(), note


plan = json.loads(Path(sys.argv[1]).read_text())
sys.path[:0] = [plan["horovod"], plan["folder"]]
for each in plan["runs"]:
    rank, note = run(Path(each["path"]), each["flags"], each["signal_at"])
    path = Path(plan["folder"], f"{each['name']}-{rank}.pickle")
    earlier = pickle.loads(path.read_bytes())["errors"] if path.exists() else []
    path.write_bytes(pickle.dumps(note | {"errors": [*earlier, note["error"]]}))

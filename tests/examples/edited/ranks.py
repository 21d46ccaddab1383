"""Runs in each rank, as `ranks.py PLAN`: several scripts in turn, as a launch is slow.

The plan is JSON: a `folder` for the notes, a `horovod` to put first on the path, and `runs`,
each with a name, a path and flags. A note holds how the run ended, and the model's arrays.
"""

import importlib.util
import json
import pickle
import sys
from pathlib import Path


def arrays_of(model):
    """By name. A Keras variable has no lasting name, so there its position leads."""
    if hasattr(model, "state_dict"):
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    if hasattr(model, "collect_params"):
        return {name: each.data().asnumpy() for name, each in model.collect_params().items()}
    if hasattr(model, "get_params"):
        weights, statistics = model.get_params()
        return {name: array.asnumpy() for name, array in (weights | statistics).items()}
    return {f"{index} {each.name}": each.numpy() for index, each in enumerate(model.weights)}


def run(path, flags):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    note = {"error": None}
    train = script.train

    def watched(model, *arguments):
        note["start"] = pickle.loads(pickle.dumps(arrays_of(model)))
        train(model, *arguments)
        note["end"] = arrays_of(model)

    script.train = watched
    sys.argv = [str(path), *flags]
    try:
        script.main()
    except SystemExit as stop:
        note["error"] = str(stop)
    script.hvd.allgather_object(None, name="between runs")
    return script.hvd.rank(), note


plan = json.loads(Path(sys.argv[1]).read_text())
sys.path.insert(0, plan["horovod"])
for each in plan["runs"]:
    rank, note = run(Path(each["path"]), each["flags"])
    Path(plan["folder"], f"{each['name']}-{rank}.pickle").write_bytes(pickle.dumps(note))

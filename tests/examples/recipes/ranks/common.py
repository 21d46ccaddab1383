"""For programs that run in each rank as `PROGRAM RECIPE FOLDER ...`, with the recipe unedited.

They call its main(), several times where that saves launches, and note what they see.
"""

import importlib.util
import pickle
import sys
from pathlib import Path

from benchmarks.edits import Copy
from tests.support.mlp import identify

PATH, FOLDER, REST = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
sys.path.insert(0, str(PATH.parent))  # for the hvd_utils beside the recipe
spec = importlib.util.spec_from_file_location(PATH.stem, PATH)
script = sys.modules[PATH.stem] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(script)
hvd = script.hvd
guards = importlib.import_module("hvd_utils.guards")
check_replicas = guards.check_replicas


def main(name, *flags):
    sys.argv = [str(PATH), "--no-cuda", "--output-dir", str(FOLDER / name), *map(str, flags)]
    script.main()


def note(name, **seen):
    (FOLDER / f"{name}-{hvd.rank()}.pickle").write_bytes(pickle.dumps(seen))


def after(name, then):
    """Shows `then` each result of one of the recipe's functions, and its arguments."""
    function = getattr(script, name)
    function = getattr(function, "original", function)

    def watched(*arguments, **options):
        result = function(*arguments, **options)
        then(result, *arguments, **options)
        return result

    watched.original = function
    setattr(script, name, watched)


def load(edit=None):
    """The recipe afresh, or a copy with a line changed. Its guard would stop some of those."""
    guards.check_replicas = (lambda weights: None) if edit else check_replicas
    copy = Copy(PATH)
    exec(compile((edit(copy) if edit else copy).text, PATH, "exec"), vars(script))


def built_by(name):
    """A list that gets what one of the recipe's functions returns."""
    results = []
    after(name, lambda result, *_, **__: results.append(result))
    return results


def arrays(tensors):
    return [tensor.detach().numpy().copy() for tensor in tensors]


class Torch:
    """The next model's first weights, and the samples of each batch that it trains on."""

    def __init__(self):
        self.batches = []
        after("build_model", self.built)

    def built(self, model):
        self.model, self.start = model, self.weights(model)
        model.register_forward_pre_hook(lambda model, inputs: self.forward(inputs[0]))

    def weights(self, model=None):
        return arrays((model or self.model).parameters())

    def forward(self, images):
        if self.model.training:
            self.batches.append(identify(images))

    def note(self, name, **more):
        note(name, start=self.start, batches=self.batches, end=self.weights(), **more)

"""Imports what the examples, notebooks and tests use, so that Python stores its bytecode.

That is a small part of all that is installed. Later runs could store it themselves, but not on a
read-only disk or under PYTHONDONTWRITEBYTECODE, and all ranks would do it at once.
"""

import contextlib
import importlib
import sys

OF_A_FRAMEWORK = {
    "torch": """
        torch torchvision torch._dynamo torch.distributed.run torch.utils.tensorboard
        safetensors.torch lightning
    """,
    "tensorflow": "tensorflow keras tf_keras h5py tensorboard.summary.writer.event_file_writer",
    "mxnet": "mxnet gluoncv",
}
OF_ALL = """
    PIL.Image pandas matplotlib.pyplot matplotlib.backends.backend_agg cloudpickle psutil yaml
    ipykernel.kernelapp ipykernel.debugger nbclient pytest nbval.plugin
"""


def main(module: str) -> None:
    sys.dont_write_bytecode = False
    for name in [*OF_A_FRAMEWORK[module].split(), *OF_ALL.split()]:
        with contextlib.suppress(Exception):  # the two-rank test checks the environment later
            importlib.import_module(name)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Tests a build of Horovod: on two ranks, 1 + 2 must be 3. Runs inside an environment.

An import is not enough, because horovod.torch only warns when its compiled part is missing.
"""

import importlib
import os
import sys


def main(module: str, *parts: str) -> None:
    """Horovod must have been built with the given parts, such as nccl. The sum runs on the CPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    framework = importlib.import_module(module)
    hvd = importlib.import_module(f"horovod.{module}")
    hvd.init()
    if missing := [part for part in parts if not getattr(hvd, f"{part}_built")()]:
        sys.exit(f"Error: Horovod was built without {missing}")
    mine = [hvd.rank() + 1.0]
    if module == "mxnet":
        total = hvd.allreduce(framework.nd.array(mine), op=hvd.Sum).asscalar()
    else:
        tensor = framework.tensor if module == "torch" else framework.constant
        total = float(hvd.allreduce(tensor(mine), op=hvd.Sum)[0])
    if (hvd.size(), total) != (2, 3):
        sys.exit(f"Error: expected a sum of 3 on 2 ranks, and got {total} on {hvd.size()}")
    print(f"rank {hvd.rank()} of 2: 1 + 2 = {total:g}")


if __name__ == "__main__":
    main(*sys.argv[1:])

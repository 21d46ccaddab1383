"""Both sides of each row in docs/reference/ddp.md give the value that is worked out by hand.

The code comes from the page's cells. Each column has one launch, by its own launcher.
"""

import json
import re
import shutil

import numpy as np

from hvdbook.launch.launcher import TORCHRUN
from tests.support.jobs import ROOT, hvdbook, write
from tests.support.ranks import VARIABLES

ROWS = re.findall(r"(?m)^\| (.*) \| (.*) \| (.*) \|$", (ROOT / "docs/reference/ddp.md").read_text())
SIDES = {"DDP": 1, "Horovod": 2}
BATCH_NORM = "BatchNorm over all ranks"
# On rank 0 and on rank 1, where x is [1, 2] and [10, 20].
EXPECTED = {
    "Rank": [0, 1],
    "World size": [2, 2],
    "Local rank": [0, 1],
    "Average gradients": [-1.5, -1.5],
    "Start from rank 0's weights": [7, 7],
    "Accumulate two batches": [[1, -16.5], [2, -16.5]],  # the first gradient is not yet averaged
    "Compress gradients": [-1.5, -1.5],
    "Uneven inputs": [-3.5, -3.5],
    "Sum, in place": [[11, 22], [11, 22]],
    "Mean, as a new tensor": [[[1, 2], [5.5, 11]], [[10, 20], [5.5, 11]]],
    "Gather": [[1, 2, 10, 20], [1, 2, 10, 20]],
    "Broadcast": [[1, 2], [1, 2]],
    "All to all": [[1, 10], [2, 20]],
    "Sum and scatter": [[11], [22]],
    "Gather objects": [["of 0", "of 1"], ["of 0", "of 1"]],
    "Broadcast an object": ["of 0", "of 0"],
    "Barrier": [True, True],
    "Make a group": [None, [10, 20]],
    "Sum in a group": [[11, 22], [11, 22]],
}


def cells_of(side):
    return {row[0]: "\n".join(re.findall(r"`(.*?)`", row[SIDES[side]])) for row in ROWS[1:]}


def launch(side, folder):
    cells = cells_of(side)
    write(folder / "cells.json", json.dumps(cells))
    shutil.copy(ROOT / "tests/docs/ranks/ddp_table.py", folder / "train.py")
    launcher, *words = cells["Launch"].split()
    on_loopback = ["python", TORCHRUN] if launcher == "torchrun" else [launcher]
    env = VARIABLES | {"CUDA_VISIBLE_DEVICES": ""}
    hvdbook("exec", "pytorch", "--", *on_loopback, *words, cwd=folder, env=env, timeout=120).ok()
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    return {job: [first[job], second[job]] for job in first}


def test_every_row_has_a_case():
    assert set(cells_of("DDP")) == {"Launch", "Init", BATCH_NORM, *EXPECTED}


def test_the_sides_agree_and_differ_as_the_page_says(pytorch, tmp_path):
    ddp, horovod = (launch(side, tmp_path / side) for side in SIDES)
    assert {job: ddp[job] for job in EXPECTED} == EXPECTED
    assert {job: horovod[job] for job in EXPECTED} == EXPECTED

    # PyTorch's layer refuses the CPU, so only Horovod's is compared with one process.
    assert all("to be on GPU" in message for message in ddp[BATCH_NORM])
    batch = np.array([[1, 2], [10, 20]])
    np.testing.assert_allclose(horovod[BATCH_NORM], (batch - batch.mean()) / batch.std(), rtol=1e-5)

    assert (ddp["wrapped weight"], horovod["wrapped weight"]) == ([7, 7], [7, 8])
    assert (ddp["buffer"], horovod["buffer"]) == ([7, 7], [7, 8])
    assert (ddp["has a gradient"], horovod["has a gradient"]) == ([False, False], [True, True])

"""Runs pytest on files of tests/engine/ranks, in every rank of a job."""

import re

from tests.support.jobs import ROOT, hvdbook


def assert_cases_pass(framework, files, ranks, options, variables):
    paths = [ROOT / "tests/engine/ranks" / f"{file}.py" for file in files]
    # Without -x, a rank whose case has failed would go on, and leave the others waiting.
    cases = ["python", "-m", "pytest", "-xq", "--noconftest", "-p", "no:cacheprovider", *paths]
    command = ["horovodrun", "-np", ranks, *options, *cases, "--color=no"]
    env = {"HOROVOD_DYNAMIC_PROCESS_SETS": 1, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    run = hvdbook("exec", framework, "--", *command, env=env | variables, timeout=600).ok()
    for rank in range(ranks):
        assert re.match(r"\d+ passed", run.lines(rank)[-1]), run.output

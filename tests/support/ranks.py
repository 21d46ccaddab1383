"""Runs pytest on files of tests/engine/ranks, in every rank of a job."""

import re

from tests.support.jobs import ROOT, hvdbook

VARIABLES = {"HOROVOD_DYNAMIC_PROCESS_SETS": 1, "OMP_NUM_THREADS": 1}


def command_for(files, ranks, options):
    paths = [ROOT / "tests/engine/ranks" / f"{file}.py" for file in files]
    # Without -x, a rank whose case has failed would go on, and leave the others waiting.
    cases = ["python", "-m", "pytest", "-xq", "--noconftest", "-p", "no:cacheprovider", *paths]
    return ["horovodrun", "-np", ranks, *options, *cases, "--color=no"]


def assert_cases_pass(framework, files, ranks, options, variables):
    env = VARIABLES | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = command_for(files, ranks, options)
    assert_all_passed(hvdbook("exec", framework, "--", *command, env=env, timeout=600), ranks)


def assert_all_passed(run, ranks):
    run.ok()
    for rank in range(ranks):
        assert re.match(r"\d+ passed", run.lines(rank)[-1]), run.output

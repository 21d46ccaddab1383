"""Runs Horovod's own tests on our build: python3 -m scripts.upstream_tests CHECKOUT FRAMEWORK..."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

PACKAGES = ["pytest==7.4.4", "mock==5.2.0", "parameterized==0.9.0"]
ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/upstream"  # for those packages, so that no environment changes
SECONDS_A_FILE = 1200


@dataclass(frozen=True)
class Suite:
    framework: str
    file: str
    failing: tuple[str, ...] = ()  # docs/testing.md gives the reasons
    variables: dict[str, str] = field(default_factory=dict)


SUITES = [
    Suite(
        "pytorch",
        "test_torch.py",
        failing=(
            "test_broadcast_state",
            "test_broadcast_state_no_grad",
            "test_broadcast_state_options",
            "test_force_allreduce",
            "test_horovod_grouped_reducescatter_grad",
            "test_horovod_reducescatter_grad",
            "test_horovod_reducescatter_grad_average",
        ),
    ),
    Suite("mxnet", "test_mxnet1.py"),
    Suite(
        "tensorflow",
        "test_tensorflow.py",
        failing=(
            "test_horovod_grouped_reducescatter_grad_cpu",
            "test_horovod_reducescatter_grad_cpu",
            "test_horovod_syncbn_cpu",
            "test_partial_distributed_gradient_tape",
        ),
    ),
    Suite("tensorflow", "test_tensorflow2_keras.py", variables={"TF_USE_LEGACY_KERAS": "1"}),
]


def inside(framework: str) -> list[str]:
    return [sys.executable, "-m", "hvdbook", "exec", framework, "--"]


def passes(suite: Suite, tests: Path) -> bool:
    """From the tests' own folder, or Python would import the checkout's Horovod."""
    pytest = ["python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:nbval"]
    pytest += ["--tb=line", "--disable-warnings", suite.file]
    launch = ["timeout", str(SECONDS_A_FILE), "horovodrun", "-np", "2", "--gloo"]
    variables = {**os.environ, **suite.variables, "PYTHONPATH": f"{FOLDER}:{ROOT}"}
    command = [*inside(suite.framework), *launch, *pytest]
    job = subprocess.run(command, cwd=tests, env=variables, capture_output=True, text=True)
    lines = job.stdout.splitlines()
    failed = {line.split()[1].rpartition("::")[2] for line in lines if "<stdout>:FAILED " in line}
    summaries = [line for line in lines if " passed" in line and " in " in line]
    as_expected = bool(summaries) and "error" not in summaries[0] and failed <= set(suite.failing)
    if not as_expected:
        print(job.stdout, job.stderr)
    print(suite.file, *summaries[:1], "(as expected)" if as_expected else "(NOT AS EXPECTED)")
    return as_expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("frameworks", nargs="+")
    args = parser.parse_args()
    tests = args.checkout.expanduser() / "test/parallel"
    if not (tests / "test_torch.py").is_file():
        sys.exit(f"There is no {tests}. Set HOROVOD to a checkout of Horovod's tag v0.28.1.")
    install = ["pip", "install", "--quiet", "--upgrade", "--target", str(FOLDER), *PACKAGES]
    subprocess.run([*inside("tools"), *install], check=True)
    results = [passes(suite, tests) for suite in SUITES if suite.framework in args.frameworks]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

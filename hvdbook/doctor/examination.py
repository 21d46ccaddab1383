"""Runs the probe as a real job, within a time limit, and makes one report of what comes back."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hvdbook.doctor import preflight
from hvdbook.doctor.report import as_json, finished, render
from hvdbook.envs.steps import say
from hvdbook.files import PACKAGE
from hvdbook.findings import Finding
from hvdbook.launch import hosts, launcher
from hvdbook.processes import supervised

PROBE = PACKAGE / "doctor/in_env/start.py"
LAUNCH_SECONDS = 20  # added to the probe's own timeout, so that it can report where it was stuck


def run_job(command: list[str], variables: dict[str, str], seconds: int) -> tuple[str, bool]:
    """Returns the job's output, and whether it ended before the timeout."""
    with tempfile.TemporaryFile() as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with supervised(command, env=variables, **streams) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            ended = process.returncode is not None
        log.seek(0)
        return log.read().decode(errors="replace"), ended


def reports_in(output: str) -> Iterator[dict]:
    for text in launcher.rank_outputs(output):
        for line in re.findall(r'\{"ranks": .*', text):
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def no_report(output: str, ended: bool, seconds: int) -> Finding:
    last = " | ".join(line.strip() for line in output.strip().splitlines()[-5:])[-600:]
    what = "failed before any rank reported" if ended else f"had not reported after {seconds} s"
    cause = f"The job {what}. Its last output: {last or 'none'}"
    fix = "Run the command above to see the full output. With several hosts, check for a firewall."
    return Finding("error", "failed" if ended else "timeout", cause, fix)


def examine(job: launcher.Job, seconds: int) -> dict:
    job = replace(job, arguments=[*job.arguments, "--json", f"--timeout={seconds}"])
    command, environment = launcher.prepare(job)
    survey = preflight.Survey()
    if job.hosts:
        names = list(hosts.parse(job.hosts, job.ranks))
        survey = preflight.survey(names, environment.program("python"), PROBE)
    if any(found.level == "error" for found in survey.findings):
        return {"findings": survey.findings}

    say(shlex.join(command))
    output, ended = run_job(command, environment.variables(), seconds + LAUNCH_SECONDS)
    reports = list(reports_in(output))
    findings = [Finding.from_json(found) for report in reports for found in report["findings"]]
    whole = next((report for report in reports if report["ranks"]), {})
    if not reports:
        findings = [] if job.interfaces else survey.unequal_interfaces()
        findings.append(no_report(output, ended, seconds))
    unique = {(found.name, found.cause): found for found in survey.findings + findings}
    return {**whole, "findings": list(unique.values())}


def run(job: launcher.Job, seconds: int, wants_json: bool) -> int:
    report = finished(examine(job, seconds))
    print(as_json(report) if wants_json else render(report))
    return int(not report["ok"])

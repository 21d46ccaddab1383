"""Adapts a general fix to the script at hand: to its library, and to the lines that it has."""

from __future__ import annotations

from dataclasses import replace

from hvdbook import marks
from hvdbook.check import ddp, fixes
from hvdbook.check.places import shortened
from hvdbook.check.watch import Observations
from hvdbook.content.catalog import Script
from hvdbook.findings import Finding, listed
from hvdbook.launch.launcher import Job

# A script that calls one of these has the fix's line, whatever it has named its variables.
DECISIVE_CALLS = (
    *("broadcast_parameters", "broadcast_optimizer_state", "broadcast_variables"),
    *("BroadcastGlobalVariablesCallback", "MetricAverageCallback", "set_epoch", "shard"),
    *("DistributedOptimizer", "DistributedGradientTape", "DistributedTrainer"),
)


def bare(line: str) -> str:
    return "".join(line.partition("#")[0].split())


def number_of(line: str, script: Script) -> int | None:
    """Of the script's line that says the same."""
    names = [name for name in DECISIVE_CALLS if f".{name}(" in line]
    if calls := script.source.calls_to(*names):
        return min(call.lineno for call in calls)
    lines = list(map(bare, marks.read(script.path).splitlines()))
    return lines.index(bare(line)) + 1 if bare(line) in lines else None


def without_known_lines(fix: str, script: Script) -> str:
    prose, *code = fix.split("\n")
    numbers = {line: number_of(line, script) for line in code}
    known = sorted(filter(None, numbers.values()))
    if not known:
        return fix
    places = listed(f"{shortened(script.path)}:{number}" for number in known)
    missing = [line for line in code if not numbers[line]]
    prose = f"{prose.rstrip(':.')}. Your script does this at {places}, but not for this case."
    return "\n".join([prose + " It may also need:" * bool(missing), *missing])


def fitted(finding: Finding, job: Job, seen: Observations) -> Finding:
    fix = finding.fix
    if fix == fixes.SHARDING["pytorch"]:
        fix = fixes.of_sharing_in(job.script.source)
    if job.script.source.calls_to("Module", "BucketingModule", "Module.load"):
        fix = fixes.FOR_MODULE.get(fix, fix)
    if job.uses_torchrun or (seen.library and seen.library.name == "torch.distributed"):
        fix = ddp.INSTEAD_OF.get(fix, fix)
    return replace(finding, fix=without_known_lines(fix, job.script))

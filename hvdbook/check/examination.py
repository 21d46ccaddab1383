"""A whole check: a run on several ranks, then a short one-rank run to compare learning rates."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from hvdbook.check import ddp, fixes, rates
from hvdbook.check.judge import judge
from hvdbook.check.limits import Limits
from hvdbook.check.pairs import are_each_alone
from hvdbook.check.verdict import Verdict
from hvdbook.check.watch import observe
from hvdbook.content.catalog import Notebook
from hvdbook.errors import UserError
from hvdbook.launch import launcher


def fitted(fix: str, job: launcher.Job) -> str:
    """Adapts a general fix to what this script uses."""
    if fix == fixes.SHARDING["pytorch"]:
        fix = fixes.of_sharing_in(job.script.source)
    if job.uses_torchrun or job.script.uses_torch_distributed:
        fix = ddp.INSTEAD_OF.get(fix, fix)
    return fix


def examine(job: launcher.Job, limits: Limits, own_environment: Path | None = None) -> Verdict:
    if isinstance(job.script, Notebook):
        raise UserError(
            f"{job.script.path.name} is a notebook, and `check` takes a script. "
            "Convert it with `jupyter nbconvert --to script`."
        )
    leaves_out_its_launcher = job.starts_its_own_ranks and job.script.asks_if_it_is_a_rank
    if leaves_out_its_launcher:
        job = replace(job, launcher="horovodrun")
    watched = replace(job, use_env=own_environment or job.use_env, runner=["-"])
    _, environment = launcher.prepare(watched)
    seen = observe(job, environment, limits)
    if are_each_alone(seen.ranks) and job.ranks == 2:  # two groups need four ranks
        seen = observe(replace(job, ranks=4), environment, limits)
    verdict = judge(seen, job.script.framework)
    if leaves_out_its_launcher:
        verdict.not_checked["launcher"] = "The check used horovodrun instead of Ray or Spark."
    if not verdict.errors:
        patience = 2 * seen.start_seconds + 10  # a script may wait for ranks that are not there
        briefly = limits._replace(steps=rates.STEPS_ALONE, seconds=0, timeout=patience)
        alone = observe(replace(job, ranks=1), environment, briefly)
        rates.judge_scaling(seen.ranks, alone.ranks[0], verdict)
    verdict.findings = [replace(found, fix=fitted(found.fix, job)) for found in verdict.findings]
    return verdict

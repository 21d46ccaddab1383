"""A whole check: a run on several ranks, any reruns that it calls for, and a run on one process."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from hvdbook import marks
from hvdbook.check import advice, fixes, one_process, writes
from hvdbook.check.endings import cause_of_the_crash
from hvdbook.check.judge import judge
from hvdbook.check.limits import Limits
from hvdbook.check.pairs import are_each_alone
from hvdbook.check.stage import OF_GPUS, first_stage, ranks_on_each_host, why_one_host
from hvdbook.check.verdict import Verdict
from hvdbook.check.watch import Ending, Observations, observe
from hvdbook.content.catalog import Notebook
from hvdbook.envs.environments import Environment
from hvdbook.errors import UserError
from hvdbook.launch import launcher


def refuse_a_notebook(job: launcher.Job) -> None:
    if isinstance(job.script, Notebook):
        raise UserError(
            f"{job.script.path.name} is a notebook, and `check` takes a script. "
            "Convert it with `jupyter nbconvert --to script`."
        )


def with_a_launcher(job: launcher.Job) -> launcher.Job:
    """One under which the ranks can be observed."""
    script, source = job.script, job.script.source
    if job.starts_its_own_ranks and script.asks_if_it_is_a_rank:
        return replace(job, launcher="horovodrun")
    is_set_up_elsewhere = not ("horovod" in source.packages or script.uses_torch_distributed)
    is_free = not (job.launcher or job.mpi)
    if is_free and is_set_up_elsewhere and source.calls_to("DistributedDataParallel"):
        return replace(job, launcher="torchrun")
    return job


def may_have_missed_a_gpu(seen: Observations, job: launcher.Job) -> bool:
    if seen.stage.imitates_gpus or seen.stage.gpus or "--no-cuda" in job.arguments:
        return False
    if seen.ending is Ending.CRASHED and OF_GPUS.search(cause_of_the_crash(seen)):
        return True
    has_given_up = not seen.steps and seen.ending in (Ending.CRASHED, Ending.FINISHED)
    return has_given_up and bool(OF_GPUS.search(marks.read(job.script.path)))


def may_have_tripped_over_the_hosts(seen: Observations) -> bool:
    """Imitated hosts share one disk, so they may spoil each other's downloads and caches."""
    has_met = any(rank.library for rank in seen.ranks)
    has_failed = seen.ending in (Ending.CRASHED, Ending.STALLED) and not seen.steps
    return len(seen.stage.hosts) > 1 and has_met and has_failed


def may_want_more_gpus(seen: Observations, job: launcher.Job) -> bool:
    """An imitated host has one GPU for each of its ranks."""
    has_given_up = len(seen.stage.hosts) > 1 and not (seen.steps or seen.library)
    counts_gpus = seen.stage.imitates_gpus and bool(job.script.source.calls_to("device_count"))
    return has_given_up and counts_gpus


def note_one_host(failed: Observations, verdict: Verdict) -> None:
    """For a script that trains on one host, and has failed on several."""
    if not failed.library:
        verdict.not_checked["two-hosts"] = (
            "The script wants more GPUs on each host, so it was checked on one host. Raise -np."
        )
        return
    if writes.clashes_of(failed.ranks):
        verdict.not_checked["two-hosts"] = (
            "Each host prepares files for itself, and the imitated hosts share one disk. The "
            "script failed there, so it was checked on one host."
        )
        return
    how = cause_of_the_crash(failed) if failed.ending is Ending.CRASHED else failed.standstill
    cause = f"The script trains on one host, but fails on {len(failed.stage.hosts)}. {how}"
    verdict.add("warning", "one-host-only", cause, fixes.ONE_HOST)


def judge_writes(
    seen: Observations,
    job: launcher.Job,
    environment: Environment,
    limits: Limits,
    verdict: Verdict,
) -> None:
    """A clash that vanishes on one host shows that each host writes the file once."""
    if not seen.sees_writes:
        verdict.not_checked["shared-file"] = "This kernel does not let seccomp report the writes."
        return
    clashes = writes.clashes_of(seen.ranks)
    if clashes and len(seen.stage.hosts) > 1:
        last = max(clash.first_step for clash in clashes)
        far_enough = limits._replace(steps=last + 2, seconds=math.inf)
        again = observe(job, environment, far_enough, seen.stage.on_one_host())
        remaining = writes.clashes_of(again.ranks)
        if not remaining and again.ending in (Ending.STEPS, seen.ending) and again.steps >= last:
            return writes.judge_by_host(clashes, verdict)
        clashes = remaining or clashes
    writes.judge(clashes, seen.ending is Ending.FINISHED, verdict)


def watch_the_ranks(
    job: launcher.Job, environment: Environment, limits: Limits
) -> tuple[Observations, Verdict]:
    seen = observe(job, environment, limits, first_stage(job, environment))
    if may_have_missed_a_gpu(seen, job):
        seen = observe(job, environment, limits, seen.stage.with_imitated_gpus())
    failed = None
    if may_have_tripped_over_the_hosts(seen) or may_want_more_gpus(seen, job):
        again = observe(job, environment, limits, seen.stage.on_one_host())
        if again.steps:
            failed, seen = seen, again
    if are_each_alone(seen.ranks) and job.ranks == 2:  # two groups need four ranks
        four = replace(job, ranks=4, hosts=None)
        seen = observe(four, environment, limits, first_stage(four, environment))

    verdict = judge(seen, job.script.framework)
    if seen.ending is not Ending.NOT_DISTRIBUTED:
        judge_writes(seen, job, environment, limits, verdict)
    if failed:
        note_one_host(failed, verdict)
    elif why_one_host(job):
        verdict.not_checked["two-hosts"] = why_one_host(job)
    return seen, verdict


def examine(
    asked: launcher.Job,
    limits: Limits,
    own_environment: Path | None = None,
    original: launcher.Job | None = None,
) -> Verdict:
    """The original, if there is one, takes the script's place as the one process."""
    jobs = [asked, *filter(None, [original])]
    for each in jobs:
        refuse_a_notebook(each)
    ranks_on_each_host(asked)  # so that a bad -H fails before any set-up
    job, *_ = jobs = list(map(with_a_launcher, jobs))
    for each in jobs:
        watched = replace(each, use_env=own_environment, runner=["-"], hosts=None)
        _, environment = launcher.prepare(watched)

    seen, verdict = watch_the_ranks(job, environment, limits)
    if asked.starts_its_own_ranks:
        verdict.not_checked["launcher"] = "The check used horovodrun instead of Ray or Spark."
    one_process.compare(seen, job, jobs[-1], environment, limits, verdict)
    verdict.findings = [advice.fitted(found, job, seen) for found in verdict.findings]
    return verdict

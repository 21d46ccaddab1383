"""Says what the script ran on, and where its result depends on Horovod's build."""

from __future__ import annotations

from hvdbook.check import fixes
from hvdbook.check.verdict import Verdict
from hvdbook.check.watch import Observations
from hvdbook.findings import listed


def describe(seen: Observations, verdict: Verdict) -> None:
    verdict.imitates_gpus = seen.has("imitated-gpu")
    if library := seen.library:
        build = "the Cookbook's " if library.is_ours else "a stock " * (library.name == "Horovod")
        verdict.library = f"{build}{library.name} {library.version}"
    if seen.has("imitated-batch-norm"):
        verdict.not_checked["local-batch-norm"] = (
            "PyTorch's SyncBatchNorm needs GPUs, so each rank normalised only its own batch."
        )


def judge(seen: Observations, verdict: Verdict) -> None:
    layers = list(dict.fromkeys(layer for rank in seen.ranks for layer in rank.native_batch_norms))
    native = f"{len(layers)} layer(s) ({listed(layers)}) are the framework's own synchronised"
    if not (seen.library and seen.library.is_ours):
        if layers:
            cause = (
                f"{native} BatchNorm. That layer ignores Horovod, so it normalises over one "
                "rank's batch only."
            )
            verdict.add("warning", "local-batch-norm", cause, fixes.BATCH_NORM)
        return
    causes = []
    cures = []
    if seen.has("keras-3-optimizer"):
        causes.append("A stock Horovod's DistributedOptimizer does not average under Keras 3.")
        cures.append("set TF_USE_LEGACY_KERAS=1")
    if layers:
        causes.append(f"{native} BatchNorm, which a stock Horovod does not synchronise.")
        cures.append("use Horovod's own synchronised BatchNorm")
    if causes:
        cause = f"This verdict holds only for the Cookbook's Horovod. {' '.join(causes)}"
        fix = f"Train with the Cookbook's Horovod. With a stock one, {' and '.join(cures)}."
        verdict.add("note", "cookbook-only", cause, fix)

"""Judges the ranks' weights: no-broadcast, not-averaged, and related findings."""

from __future__ import annotations

from collections.abc import Iterator

from hvdbook.check import fixes
from hvdbook.check.drift import Cause, Drift, History
from hvdbook.check.pairs import Pair
from hvdbook.check.places import at
from hvdbook.check.records import Rank, Tensor
from hvdbook.check.verdict import Verdict
from hvdbook.findings import listed

# The level and the name of each cause's finding, and its first sentence.
FINDINGS = {
    Cause.START: (
        "error",
        "no-broadcast",
        "On {ranks}, {tensors} differ before the first step{at}, by up to {share} of their size, "
        "and still differ {steps} steps later.",
    ),
    Cause.STATE: (
        "error",
        "no-broadcast",
        "On {ranks}, the optimizer's state differs before the first step{at}, and still differs "
        "after it. As a result, {tensors} diverge from step {step} on, despite equal gradients.",
    ),
    Cause.JOINED: (
        "error",
        "no-broadcast",
        "One of {ranks} misses updates while it waits in join(). From step {step} on{at}, "
        "{tensors} differ by up to {share} of their size.",
    ),
    Cause.OUTSIDE: (
        "error",
        "no-broadcast",
        "On {ranks}, {tensors} are equal at first. Something other than the optimizer changes "
        "them before step {step}{at}, and they then differ by up to {share} of their size.",
    ),
    Cause.RECURRING: (
        "error",
        "weights-drift",
        "Something other than the optimizer keeps changing {tensors} between the steps, in "
        "different ways on {ranks}. The copies differ from step {step} on{at}.",
    ),
    Cause.COPY: (
        "error",
        "no-broadcast",
        "On {ranks}, {tensors} differ from the start, by up to {share} of their size. No optimizer "
        "trains them, but they change as a teacher or an EMA does. They seem to have been copied "
        "before the ranks' weights were made equal.",
    ),
    Cause.LATE: (
        "warning",
        "no-broadcast",
        "On {ranks}, {tensors} differ at the start by up to {share} of their size, and are equal "
        "only from step {step} on{at}. Until then, the gradients come from different models.",
    ),
    Cause.GRADIENTS: (
        "error",
        "not-averaged",
        "{ranks} each apply their own gradients to {tensors}. In step {step}{at}, their "
        "updates differ by up to {share} of their size.",
    ),
    Cause.SETTINGS: (
        "error",
        "not-averaged",
        "{ranks} have the same gradients and learning rates for {tensors}. Yet in step "
        "{step}{at}, their updates differ by up to {share} of their size.",
    ),
    Cause.NOW_AND_THEN: (
        "warning",
        "not-averaged",
        "{ranks} each apply their own gradients to {tensors}, as in step {step}{at}, and average "
        "the weights only occasionally. That is not equivalent to training on one process.",
    ),
    Cause.NOT_FINITE: (
        "error",
        "not-finite",
        "After step {step}{at}, there are infinite values or NaN in {tensors}.",
    ),
    Cause.BUFFER: (
        "warning",
        "buffers-drift",
        "No optimizer trains {tensors}, and each rank updates its own copy. At step {step}, the "
        "copies on {ranks} differ by up to {share} of their size. So the ranks train different "
        "models, and a checkpoint holds only one of them.",
    ),
    Cause.STATISTICS: (
        "note",
        "buffers-drift",
        "No optimizer trains {tensors}, and each rank updates its own copy. At step {step}, the "
        "copies on {ranks} differ by up to {share} of their size. A checkpoint holds only one "
        "rank's copy.",
    ),
}


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def tensors_of(pair: Pair, trained: set[str]) -> list[Tensor]:
    """The pair's distinct tensors, except those that only another optimizer trains."""
    layouts = {id(step.layout): step.layout for step, _ in pair.steps}
    found: dict[str, Tensor] = {}
    for layout in layouts.values():
        for tensor in layout.tensors:
            if tensor.is_trained or tensor.key not in found or found[tensor.key].is_spare:
                found[tensor.key] = tensor
    return [tensor for tensor in found.values() if tensor.is_trained or tensor.key not in trained]


def trained_keys(rank: Rank) -> set[str]:
    steps = [step for optimizer in rank.optimizers.values() for step in optimizer.values()]
    layouts = {id(step.layout): step.layout for step in steps}
    return {each.key for layout in layouts.values() for each in layout.tensors if each.is_trained}


def report(cause: Cause, drifts: list[Drift], framework: str, verdict: Verdict) -> None:
    level, name, sentence = FINDINGS[cause]
    earliest = min(drifts, key=lambda drift: drift.step.number)
    names = list(dict.fromkeys(drift.name for drift in drifts))
    text = sentence.format(
        ranks=earliest.pair.names,
        tensors=f"{len(names)} tensor(s) ({listed(names)})",
        step=earliest.step.number,
        steps=len(earliest.pair.steps) - 1,
        at=at(earliest.step.layout.stack),
        share=percent(max(drift.share for drift in drifts)),
    )
    verdict.add(level, name, text[0].upper() + text[1:], fixes.of_a_drift(cause, framework))


def drifts_of(histories: list[History]) -> Iterator[Drift]:
    """If no weight agrees, a missing broadcast would also explain why clamping, say, differs."""
    do_some_agree = any(each.tensor.is_trained and not any(each.apart) for each in histories)
    for history in histories:
        for drift in history.drifts():
            is_unexplained = do_some_agree and drift.cause in (Cause.START, Cause.OUTSIDE)
            if is_unexplained and history.is_changed_apart_repeatedly:
                yield drift._replace(cause=Cause.RECURRING)
            else:
                yield drift


def judge(pairs: list[Pair], framework: str, verdict: Verdict) -> None:
    if not pairs:
        reason = "The shared model is not trained by an optimizer."
        verdict.not_checked.update(dict.fromkeys(["no-broadcast", "not-averaged"], reason))
        return
    firsts = {pair.first.number: pair.first for pair in pairs}
    trained = {number: trained_keys(rank) for number, rank in firsts.items()}
    drifts: dict[Cause, list[Drift]] = {}
    compared: set[str] = set()
    moved: set[str] = set()
    for pair in pairs:
        tensors = tensors_of(pair, trained[pair.first.number])
        histories = [History(tensor, pair) for tensor in tensors]
        histories = [history for history in histories if len(history.moments) > 1]
        for history in histories:
            if not history.tensor.is_spare:
                compared.add(history.tensor.key)
            if history.tensor.is_trained and history.changes:
                moved.add(history.tensor.key)
        for drift in drifts_of(histories):
            drifts.setdefault(drift.cause, []).append(drift)

    if any(FINDINGS[cause][0] == "error" for cause in drifts):
        for side_effect in (Cause.BUFFER, Cause.STATISTICS):
            drifts.pop(side_effect, None)
    reported: set[str] = set()
    for cause, (_, name, _) in FINDINGS.items():
        if cause in drifts and name not in reported:
            report(cause, drifts[cause], framework, verdict)
            reported.add(name)

    steps = max(len(pair.steps) for pair in pairs)
    if "weights-drift" in reported and "no-broadcast" not in reported:
        reason = "Some weights drift apart, which hides whether they started equal."
        verdict.not_checked["no-broadcast"] = reason
    elif "no-broadcast" not in reported:
        evidence = f"All ranks have the same {len(compared)} tensor(s) by the second step."
        verdict.passed["no-broadcast"] = evidence
    if "not-averaged" in reported:
        return
    if moved:
        evidence = (
            f"In {steps} steps, no rank updated the {len(moved)} trained tensor(s) on its own."
        )
        verdict.passed["not-averaged"] = evidence
    else:
        text = (
            f"The optimizer took {steps} steps, but no weight changed, so nothing can be checked."
        )
        verdict.add("error", "no-step", text, fixes.NO_CHANGE)

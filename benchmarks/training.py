"""Our scripts on two ranks, against ideal scaling, textbook Horovod and DDP.

    python3 -m benchmarks.training [NAME...] [--rounds 5] [--photos DIR]

A round starts a script and its baselines (peers), and lets them take turns of one epoch each. The
round's ratio is the median over those turns. The peer `limit` is ideal scaling: two processes of
our script that do not communicate. peers.py generates the other baselines.
"""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from benchmarks import peers, turns
from benchmarks.common import add_photos, judged, main_with
from hvdbook.content import catalog
from hvdbook.envs.steps import say
from hvdbook.errors import UserError
from hvdbook.launch import launcher
from hvdbook.measure import trials
from hvdbook.measure.scaling_report import spread, table, with_range

MNIST = ["--no-cuda", "--data-dir", str(catalog.ROOT / catalog.SAMPLE)]
RESNETS = {
    "resnet18": "--model resnet18 --image-size 64 --steps-per-epoch 3",
    "resnet50": "--model resnet50 --batch-size 16 --steps-per-epoch 1",
}
EPOCHS = {"pytorch_mnist": 7, "resnet18": 4}  # else 5; the first is not timed
FAST, PHOTOS = "pytorch_fast_mnist", "pytorch_imagenet"


@dataclass(frozen=True)
class Arm:
    script: str
    peer: str = "ours"  # or limit (ideal scaling), textbook or ddp


def arms_of(script: str, *others: str) -> list[Arm]:
    """Ours goes in the middle, so that it runs close in time to all the others."""
    return [Arm(script, peer) for peer in (*others[:-1], "limit", "ours", others[-1])]


CONTESTS = {
    "pytorch_mnist": [*arms_of("pytorch_mnist", "ddp", "textbook"), *arms_of(FAST, "ddp")],
    **{name: arms_of(name, "textbook") for name in ("keras_mnist", "gluon_mnist", "module_mnist")},
    "resnet18": arms_of(PHOTOS, "ddp"),
    "resnet50": [Arm(PHOTOS), Arm(PHOTOS, "textbook")],
}
MOST_MEMORY = 1.2


def least_speed(script: str, peer: str) -> float | None:
    """The project's targets."""
    if peer == "limit":
        return 0.9 if script.endswith("_mnist") else None
    if peer == "textbook":
        return {"pytorch_mnist": 1.5, FAST: 1.5, PHOTOS: 1.2}.get(script)
    return 1.1 if script == PHOTOS else 1.0


def photo_flags(photos: Path, folder: Path) -> list[str]:
    """Validation is not timed, so it gets one image."""
    if not (first := next(photos.glob("*/*.[jJ][pP]*[gG]"), None)):
        raise UserError(f"{photos} must contain JPEGs, in one subfolder per class.")
    (link := folder / "val" / first.parent.name / first.name).parent.mkdir(parents=True)
    link.symlink_to(first.resolve())
    return ["--no-cuda", "--workers=1", f"--train-dir={photos}", f"--val-dir={folder / 'val'}"]


def job_of(arm: Arm, flags: list[str], folder: Path) -> launcher.Job:
    own = (arm.script, arm.peer) not in peers.EDITS
    script = catalog.find_example(arm.script) if own else peers.write(arm.script, arm.peer, folder)
    job = launcher.Job(script, flags, 2, tuned=arm.peer != "textbook")
    launcher.prepare(job)  # build first, so that it is not timed
    return job


def speed_ratio(ours: trials.Trial, theirs: trials.Trial) -> float:
    return median(a / b for a, b in zip(ours.epochs, theirs.epochs))


def rows(results: dict[Arm, list[trials.Trial]], model: str = "") -> list[list[str]]:
    found = []
    for ours in (arm for arm in results if arm.peer == "ours"):
        others = [a for a in results if a.script == ours.script and a != ours]
        others += [Arm("pytorch_mnist", "textbook")] * (ours.script == FAST)
        for arm in (ours, *sorted(others, key=lambda a: "ltd".index(a.peer[0]))):
            row = [f"{ours.script} {model}".strip() if arm == ours else "", arm.peer]
            row.append(f"{median(trial.images_per_second for trial in results[arm]):,.0f}")
            row.append(f"{median(trial.peak_mb for trial in results[arm]):,.0f}")
            if arm == ours:
                found.append([*row, "", "", "", ""])
                continue
            pairs = list(zip(results[ours], results[arm]))
            speed = spread(speed_ratio(a, b) for a, b in pairs)
            memory = spread(a.peak_mb / b.peak_mb for a, b in pairs)
            row += [
                with_range(speed, ".2f"),
                judged(speed, least=least_speed(ours.script, arm.peer)),
            ]
            most = MOST_MEMORY if arm.peer == "textbook" else None
            found.append([*row, with_range(memory, ".2f"), judged(memory, most=most)])
    return found


def bench(args: argparse.Namespace, folder: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    names = args.names or [name for name in CONTESTS if name not in RESNETS or args.photos]
    needs_photos = any(name in RESNETS for name in names)
    if needs_photos and not args.photos:
        raise UserError("the ResNets need --photos.")
    photos = photo_flags(args.photos, folder) if needs_photos else []
    lines = [
        ["script", "peer", "images/s", "peak MB", "our speed", "target", "our memory", "target"]
    ]
    for name in names:
        results: dict[Arm, list[trials.Trial]] = {arm: [] for arm in CONTESTS[name]}
        flags = [*photos, *RESNETS[name].split()] if name in RESNETS else MNIST
        jobs = {arm: job_of(arm, flags, folder) for arm in results}
        for number in range(1, args.rounds + 1):
            say(f"{name}: round {number} of {args.rounds}")
            arms = list(jobs)[:: 1 if number % 2 else -1]
            logs = {arm: folder / f"{name}-{arm.script}-{arm.peer}-{number}.log" for arm in arms}
            players = [(jobs[arm], arm.peer == "limit", logs[arm]) for arm in arms]
            with (folder / "runs.jsonl").open("a") as file:
                for arm, trial in zip(arms, turns.play(players, EPOCHS.get(name, 5))):
                    results[arm].append(trial)
                    print(json.dumps({"round": number, **asdict(arm), **asdict(trial)}), file=file)
        lines += rows(results, name if name in RESNETS else "")
    print(table(lines, left=2))
    if not args.photos and not args.names:
        print("Skipped: the ResNets. Set PHOTOS or --photos to a folder of JPEG class folders.")


if __name__ == "__main__":
    main_with(bench, __doc__, list(CONTESTS), add_photos)

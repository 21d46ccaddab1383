"""Runs an elastic recipe through a plan of failures and arrivals, and reads its workers' logs."""

import contextlib
import itertools
import json
import pickle

from tests.support.jobs import hvdbook, write
from tests.support.recipes import words


def read(path):
    with path.open("rb") as file, contextlib.suppress(EOFError):
        while True:
            yield pickle.load(file)


def follow(program, recipe, folder, plan, *flags):
    file = write(folder / "my hosts; $x", "\ufefflocalhost:1\r\n\r\n127.0.0.1:1 # gpu9:4\r\n")
    launch = words(program, recipe, folder, json.dumps(plan), *flags, "--hosts-from", file)
    run = hvdbook(*launch, cwd=folder).ok()
    events = [event for path in folder.glob("*.log") for event in read(path)]
    run.folder, run.events = folder, sorted(events, key=lambda event: event["time"])
    return run


def of_kind(run, kind):
    return [event for event in run.events if event["event"] == kind]


def committed_steps(run):
    """The steps that stand: a (re)start at some place undoes all that was done from there on."""
    steps = {}
    for event in run.events:
        if event["event"] == "begin" and event["rank"] == 0:
            began = event
        elif event["event"] == "step":
            size = event["size"]
            steps = {key: v for key, v in steps.items() if key[0] < began["at"] or key[1] == size}
            steps.setdefault((event["at"], size), {})[event["rank"]] = event["samples"]
    return [
        (at, size, list(itertools.chain(*v.values()))) for (at, size), v in sorted(steps.items())
    ]

"""Runs `hvdbook check`, and reads its report."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.support.jobs import MINIMAL, SAMPLE, finish, started, write

SCRIPTS = Path(__file__).with_name("scripts")
KERAS_2 = {"TF_USE_LEGACY_KERAS": 1}


@dataclass
class Report:
    status: int
    content: dict

    def names(self, key):
        return {entry["name"] for entry in self.content[key]}

    @property
    def alarms(self):
        """The level of each finding but the notes, by name."""
        findings = [found for found in self.content["findings"] if found["level"] != "note"]
        return {found["name"]: found["level"] for found in findings}

    def finding(self, name):
        (found,) = [found for found in self.content["findings"] if found["name"] == name]
        return found

    def cause(self, name):
        return self.finding(name)["cause"]

    def fix(self, name):
        return self.finding(name)["cure"]

    def evidence(self, name):
        (passed,) = [each for each in self.content["checked"] if each["name"] == name]
        return passed["evidence"]

    def gives(self, alarms, status=None):
        """These alarms and no other, with the exit status that goes with them."""
        shown = json.dumps(self.content, indent=1)
        assert self.alarms == alarms, shown
        has_error = "error" in alarms.values()
        assert self.status == (int(has_error) if status is None else status), shown
        assert self.content["ok"] == (not has_error), shown
        assert "unseen" not in self.names("not_checked"), shown
        return self


def check(script, *words, **options):
    with started("check", script, "--json", *words, stderr=subprocess.DEVNULL, **options) as job:
        result = finish(job)
    return Report(result.status, json.loads(result.output))


def edited(source, folder, *edits):
    """A copy of a script, with each pair's first text replaced by its second."""
    text = source.read_text()
    for old, new in edits:
        assert text.count(old) == 1, f"{source.name} holds {old!r} {text.count(old)} times"
        text = text.replace(old, new)
    return write(folder / source.name, text)


def edited_minimal(name, folder, *edits):
    """With the data that it looks for beside itself."""
    (folder / "data").mkdir()
    (folder / "data/mnist-sample").symlink_to(SAMPLE)
    return edited(MINIMAL[name].path, folder, *edits)


def place_of(path, words):
    """As a report names the line that holds these words."""
    lines = path.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if words in line]
    return f"{path.name}:{number}"

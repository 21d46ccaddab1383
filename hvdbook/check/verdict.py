"""The result of a check: the findings, the checks that passed, and what could not be checked."""

from __future__ import annotations

from dataclasses import dataclass, field

from hvdbook.findings import Finding, errors_first, render_findings, wrapped

# These errors mean that the training could not be observed, not that it is wrong.
NO_EVIDENCE = ("crashed", "no-step", "not-distributed", "timeout", "failed", "write-refused")
# What the report says in place of a finding's name, if the check for that finding has passed.
PASSES = {
    "no-broadcast": "the ranks start equal",
    "not-averaged": "the updates are averaged",
    "learning-rate-differs": "the learning rates agree",
    "learning-rate-unscaled": "no scaling is missing",
    "same-data": "each rank has its own data",
    "no-reshuffle": "the data is reshuffled",
    "preprocessing-differs": "the preprocessing agrees",
    "differs-from-one-process": "it equals one process",
    "shared-file": "no file is shared",
    "stall": "no rank stalls",
}


@dataclass
class Verdict:
    ranks: int
    steps: int = 0
    hosts: int = 1
    library: str | None = None  # Horovod with its build, or torch.distributed
    imitates_gpus: bool = False
    summary: str = ""  # how long the script was watched, and why the watch ended
    protection: list[str] | None = None  # of the user's files. None if the script was not run
    findings: list[Finding] = field(default_factory=list)
    passed: dict[str, str] = field(default_factory=dict)  # for each finding's name, the evidence
    not_checked: dict[str, str] = field(default_factory=dict)  # for each name, the reason

    def add(self, level: str, name: str, cause: str, fix: str) -> None:
        self.findings.append(Finding(level, name, cause, fix))

    @property
    def names(self) -> list[str]:
        return [found.name for found in self.findings]

    @property
    def errors(self) -> list[str]:
        return [found.name for found in self.findings if found.level == "error"]

    @property
    def status(self) -> int:
        """The exit status. A mistake in the training gives 1, even if the script crashed later."""
        if any(name not in NO_EVIDENCE for name in self.errors):
            return 1
        return 2 if self.errors else 0

    def as_json(self) -> dict:
        checked = [{"name": name, "evidence": text} for name, text in self.passed.items()]
        not_checked = [{"name": name, "reason": text} for name, text in self.not_checked.items()]
        return {
            "ok": not self.errors,
            "findings": [found.as_json() for found in errors_first(self.findings)],
            "checked": checked,
            "not_checked": not_checked,
            "ranks": self.ranks,
            "steps": self.steps,
            "hosts": self.hosts,
            "library": self.library,
            "imitated_gpus": self.imitates_gpus,
            "summary": self.summary,
            "protection": self.protection,
        }

    def about_the_machine(self) -> str:
        hosts = f"{self.hosts} imitated hosts" if self.hosts > 1 else "one host"
        text = f"The ranks ran on {hosts}" + (f", with {self.library}." if self.library else ".")
        if self.imitates_gpus:
            text += " The script asks for GPUs, and the CPU stood in for them."
        return text

    def about_the_files(self) -> str:
        if not self.protection:
            return "Your files were not protected."
        return f"Your files were protected by: {', '.join(self.protection)}."

    def render(self) -> str:
        lines = []
        if self.summary:
            for text in (self.summary, self.about_the_machine(), self.about_the_files()):
                lines += wrapped("", text)
            lines.append("")
        passes = {PASSES[name]: evidence for name, evidence in self.passed.items()}
        for title, entries in (
            ("Checks that passed", passes),
            ("Not checked", self.not_checked),
        ):
            if entries:
                lines.append(title)
                for label, text in entries.items():
                    lines += wrapped(f"  {label:28}", text)
                lines.append("")
        return "\n".join([*lines, *render_findings(errors_first(self.findings))])

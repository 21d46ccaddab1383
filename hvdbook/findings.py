"""The findings of `check` and `doctor`: their common record, and how they are printed."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

LEVELS = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    level: str  # one of LEVELS
    name: str
    cause: str
    fix: str

    def as_json(self) -> dict[str, str]:
        return {"level": self.level, "name": self.name, "cause": self.cause, "cure": self.fix}

    @classmethod
    def from_json(cls, fields: dict[str, str]) -> Finding:
        return cls(fields["level"], fields["name"], fields["cause"], fix=fields["cure"])


def listed(items: Iterable[object]) -> str:
    """Joins the distinct items with commas, and shows at most eight of them."""
    names = list(dict.fromkeys(map(str, items)))
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: LEVELS.index(found.level))


def wrapped(label: str, text: str) -> list[str]:
    options: dict = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(label + text, 100, subsequent_indent=" " * len(label), **options)


def paragraph(label: str, text: str) -> list[str]:
    """The first line is prose. Any other lines are code or a traceback, and are not wrapped."""
    prose, *others = text.split("\n")
    indent = " " * (len(label) + 2)
    return [*wrapped(label, prose), *(indent + line for line in others)]


def render_findings(findings: list[Finding]) -> list[str]:
    """One paragraph per finding, then a line that counts the errors and warnings."""
    lines = []
    for found in findings:
        lines.append(f"{found.level.upper()} {found.name}")
        lines += paragraph("  Cause: ", found.cause)
        lines += paragraph("  Fix:   ", found.fix)
        lines.append("")
    levels = [found.level for found in findings]
    return [*lines, f"{levels.count('error')} error(s), {levels.count('warning')} warning(s)."]

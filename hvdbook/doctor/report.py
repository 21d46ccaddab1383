"""The doctor's report: its keys, and its text."""

from __future__ import annotations

import json
from collections.abc import Iterator

from hvdbook.findings import Finding, errors_first, render_findings

LARGE_BYTES = 16_000_000  # of the tensor that measures bandwidth
BUILDS = {
    "cookbook": "the Cookbook's build",
    "stock": "a stock build (known bugs: see the Cookbook's docs/reference/stock-horovod.md)",
}


def table(ranks: list[dict]) -> Iterator[str]:
    rows = [["host", "rank", "local rank", "device", "threads", "cores"]]
    rows[0] += ["read MB/s"] * bool(ranks[0]["data"])
    for rank in ranks:
        row = [str(rank[key]) for key in ("host", "rank", "local_rank", "device", "threads")]
        row.append(f"{len(rank['usable_cores'])} of {rank['host_cores']}")
        if data := rank["data"]:
            row.append("-" if data["error"] else f"{data['mb_per_second']:.1f}")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def finished(report: dict) -> dict:
    """Fills in the missing keys, and puts the errors first."""
    findings = errors_first(report["findings"])
    ok = all(found.level != "error" for found in findings)
    unknown: dict = {"ranks": [], "using": None, "shared_memory": None, "allreduce": None}
    return {**unknown, **report, "findings": findings, "ok": ok}


def as_json(report: dict) -> str:
    return json.dumps(report, default=Finding.as_json)


def allreduce_way(report: dict) -> str:
    library = report["using"]["allreduce"]
    if report["shared_memory"] == "all ranks":
        return "shared memory"
    if report["shared_memory"] == "each host":
        return f"shared memory within each host and {library} between them"
    return library


def render(report: dict) -> str:
    lines = []
    if ranks := report["ranks"]:
        versions = ", ".join(f"{name} {number}" for name, number in ranks[0]["versions"].items())
        lines += [*table(ranks), "", f"Versions    {versions}"]
        lines.append(f"Built with  {', '.join(ranks[0]['built_with'])}")
        controller = report["using"]["controller"]
        lines.append(
            f"Using       {controller} to coordinate, {allreduce_way(report)} for allreduce"
        )
        if build := ranks[0].get("build"):
            lines.append(f"Horovod     {BUILDS[build]}")
        if speed := report["allreduce"]:
            text = "{latency_ms:.2f} ms for one number, {mb_per_second:.0f} MB/s".format(**speed)
            lines.append(f"Allreduce   {text} for {LARGE_BYTES // 10**6} MB")
        lines.append("")
    return "\n".join([*lines, *render_findings(report["findings"])])

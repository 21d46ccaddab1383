"""Turns the runs of `scale` into efficiencies, a breakdown of the step time, and a table."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from statistics import median

PARTS = ("data", "compute", "allreduce")
UNMARKED = (
    "Warning: the script has no `# mark: data`, so only its loaders and generators count as data. "
    "If the training loop gets its batch in another way, such as from an array, that time counts "
    "as compute. Put the comment on the statement that takes the batch, not on the loop."
)


def spread(values: Iterable[float]) -> dict[str, float] | None:
    found = list(values)
    return {"median": median(found), "min": min(found), "max": max(found)} if found else None


def ratios(ours: dict[int, float], theirs: dict[int, float]) -> list[float]:
    """Compares within each round, because only neighbouring runs see the same machine speed."""
    return [ours[number] / theirs[number] for number in ours if number in theirs]


def rates(runs: list[dict], ranks: int, apart: bool) -> dict[int, float]:
    chosen = (run for run in runs if (run["ranks"], run["apart"]) == (ranks, apart))
    return {run["round"]: run["images_per_second"] for run in chosen}


def breakdown(runs: list[dict], ranks: int) -> dict | None:
    """Time lost to communication counts as allreduce. The rest is data or compute."""
    watched = [run for run in runs if run["ranks"] == ranks and run["data_share"] is not None]
    kept = ratios(rates(runs, ranks, False), rates(runs, ranks, ranks > 1))
    if not (watched and kept):
        return None
    busy, data = min(median(kept), 1), median(run["data_share"] for run in watched)
    steps = [run["step_ms"] for run in watched if run["step_ms"]]
    shares = dict(zip(PARTS, (busy * data, busy * (1 - data), 1 - busy)))
    return {"ms": median(steps) / median(kept) if steps else None, **shares}


def summarise(runs: list[dict]) -> list[dict]:
    sizes, rows = sorted({run["ranks"] for run in runs if not run["apart"]}), []
    for ranks in sizes:
        ours = rates(runs, ranks, False)
        speed_ups = ratios(ours, rates(runs, sizes[0], False))
        peaks = (run["peak_mb"] for run in runs if run["ranks"] == ranks and not run["apart"])
        row = {"ranks": ranks, "images_per_second": spread(ours.values())}
        row["efficiency"] = spread(gain * sizes[0] / ranks for gain in speed_ups)
        rows.append({**row, "step": breakdown(runs, ranks), "peak_mb": max(peaks)})
    return rows


def crowded(ranks: int, cores: int, host: str) -> str:
    return (
        f"{ranks} ranks outnumber the {cores} core(s) of {host}. They take turns, so their "
        "efficiency says nothing about a larger machine."
    )


def warnings(runs: list[dict]) -> list[str]:
    fullest = {}
    for run in sorted(runs, key=lambda run: run["ranks"]):
        fullest.update(run["hosts"])
    return [crowded(n, cores, host) for host, (n, cores) in fullest.items() if n > cores]


def with_range(values: dict[str, float] | None, form: str) -> str:
    return (
        f"{values['median']:{form}} ({values['min']:{form}} to {values['max']:{form}})"
        if values
        else "-"
    )


def table(rows: Sequence[Sequence[str]], left: int = 0) -> str:
    """The first `left` columns are words, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    sides = ["<"] * left + [">"] * len(widths)
    lines = ("   ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths)) for row in rows)
    return "\n".join(map(str.rstrip, lines))


def render(result: dict) -> str:
    rows = [["ranks", "images/s", "efficiency", "step ms", *PARTS, "peak MB"]]
    form = ",.0f" if all(s["images_per_second"]["min"] >= 100 for s in result["sizes"]) else ",.1f"
    for size in result["sizes"]:
        step = size["step"] or {}
        row = [str(size["ranks"]), with_range(size["images_per_second"], form)]
        row += [
            with_range(size["efficiency"], ".0%"),
            f"{step['ms']:.1f}" if step.get("ms") else "-",
        ]
        row += [f"{step[part]:.0%}" if step else "-" for part in PARTS]
        rows.append([*row, f"{size['peak_mb']:.0f}"])
    last, base = result["runs"][-1], result["sizes"][0]["ranks"]
    gaps = any("-" in row for row in rows)
    unmarked = any(size["step"] for size in result["sizes"]) and not result.get("data_marked", True)
    notes = [
        f"Medians of {last['round']} round(s), with their range, at {last['threads']} thread(s) "
        f"per rank. Efficiency is the speed per rank, relative to a job of {base} rank(s). "
        "Allreduce includes the wait for the slowest rank.",
        *["A dash means that the script lacks what is needed. See docs/how-to/scaling.md."] * gaps,
        *[UNMARKED] * unmarked,
        *(f"Warning: {warning}" for warning in result["warnings"]),
    ]
    return "\n\n".join([table(rows), *(textwrap.fill(note, 100) for note in notes)])

"""The flags that `hvdbook doctor` and its probe both take."""

from __future__ import annotations

import argparse

LONGEST_TIMEOUT = 86400


def timeout_seconds(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= LONGEST_TIMEOUT:
        raise argparse.ArgumentTypeError(
            f"must be a positive whole number of at most {LONGEST_TIMEOUT}, not {text!r}"
        )
    return int(text)


def add_probe_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data-dir", metavar="DIR", help="data to test each rank's access and read speed on")
    add("--no-cuda", action="store_true", help="ignore the GPUs")
    limit = "give up after this time (default: 120)"
    add("--timeout", type=timeout_seconds, default=120, metavar="SECONDS", help=limit)
    add("--json", action="store_true", help="print the report as one line of JSON")

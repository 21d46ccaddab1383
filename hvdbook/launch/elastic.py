"""The flags that make a job elastic."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from hvdbook.errors import UserError
from hvdbook.launch import hosts

MAX_FILE_BYTES = 1_000_000


def parse(given: str, ranks: int, source: str = "-H") -> dict[str, int]:
    slots = hosts.parse(given, ranks, source)
    if len(slots) <= given.count(","):  # Horovod would keep one entry, and wait for more slots
        raise UserError(f"{source} names a host twice. In an elastic job, list each host once.")
    return slots


def read_hosts(path: Path, ranks: int) -> dict[str, int]:
    with path.open("rb") as file:
        if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise UserError(f"{path} is not a list of hosts: it has over {MAX_FILE_BYTES} bytes.")
    text = re.sub(r"#.*", "", data.decode("utf-8-sig", errors="replace"))
    return parse(",".join(text.replace(",", " ").split()), ranks, str(path))


def discovery_command(path: Path) -> str:
    """Horovod runs this every second. It prints only the HOST:SLOTS pairs in the file."""
    return f"sed 's/#.*//' {shlex.quote(str(path.absolute()))} | grep -aEo '{hosts.ENTRY}'"


def plan(
    ranks: int, least: int | None, given: str | None, file: Path | None
) -> tuple[list[str], bool]:
    """horovodrun's flags for the hosts, and whether all of those are this machine."""
    if least and least > ranks:
        raise UserError(f"--min-np {least} is more than the {ranks} processes of -np.")
    flags = ["--min-np", str(least or 1)]
    if file is None:
        # When a worker fails, Horovod drops its whole host. So each worker gets its own host name.
        given = given or ",".join(f"{name}:1" for name in hosts.loopback_names(ranks))
        slots = parse(given, ranks)
        flags += ["--max-np", str(ranks), "-H", given]
    elif given is not None:
        raise UserError("give -H or --hosts-from, not both.")
    else:
        slots = read_hosts(file, ranks)
        flags += ["--host-discovery-script", discovery_command(file)]
    local = all(map(hosts.is_loopback, slots))
    if len(slots) < 2 and not (local and file):
        raise UserError("an elastic job must start with two hosts or more.")
    return flags + ["--network-interface", "lo"] * local, local

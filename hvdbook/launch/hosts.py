"""Lists of hosts, as -H takes them."""

from __future__ import annotations

import re

from hvdbook.errors import UserError

# Horovod pastes host names into shell commands, so only plain names are allowed.
ENTRY = r"[A-Za-z0-9_][A-Za-z0-9_.-]*:[1-9][0-9]*"


def parse(hosts: str, ranks: int, source: str = "-H") -> dict[str, int]:
    """Returns each host's slots. Fails if there are fewer slots than ranks."""
    slots: dict[str, int] = {}
    for entry in hosts.split(","):
        if not re.fullmatch(ENTRY, entry):
            raise UserError(
                f"{source} takes HOST:SLOTS pairs, such as node1:4,node2:4, not {entry!r}."
            )
        name, count = entry.split(":")
        slots[name] = slots.get(name, 0) + int(count)
    if (total := sum(slots.values())) < ranks:
        raise UserError(f"-np asks for {ranks} processes, and {source} has slots for only {total}.")
    return slots


def is_loopback(name: str) -> bool:
    return bool(re.fullmatch(r"localhost|127\.0\.0\.0*1", name))


def loopback_names(count: int) -> list[str]:
    """Different spellings of one address. Horovod treats each as a host, and none needs ssh."""
    return ["localhost", *(f"127.0.0.{'0' * zeros}1" for zeros in range(count - 1))]

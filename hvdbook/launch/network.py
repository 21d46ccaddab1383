"""Launcher settings for the network: interfaces, listeners, and timeouts for dead links."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hvdbook.errors import UserError

# Open MPI would wait eight minutes or more for a silent host. This gives 30 s, like Gloo.
KEEPALIVE = {"time": 10, "intvl": 5, "probes": 4}
# On one machine, shared memory is enough. Open MPI's other transports listen on every interface.
SHARED_MEMORY_ONLY = ["env", "OMPI_MCA_btl=self,vader"]
ROUTES = "/proc/net/route"  # an interface is listed there if it is up and has an address


def keepalive() -> list[str]:
    settings = {f"OMPI_MCA_oob_tcp_keepalive_{key}": value for key, value in KEEPALIVE.items()}
    return ["env", *(f"{name}={n}" for name, n in settings.items() if name not in os.environ)]


def parse(interfaces: str) -> list[str]:
    names = interfaces.split(",")
    if not all(re.fullmatch(r"\w[\w.-]*", name, re.ASCII) for name in names):
        raise UserError(f"--network-interface takes names such as eth0,ens5, not {interfaces!r}.")
    return names


def launcher_flags(interfaces: str | None) -> list[str]:
    """Disables Horovod's cache, which keeps interface results for an hour even if they go stale."""
    if interfaces is None:
        return ["--disable-cache"]
    routes = Path(ROUTES).read_text().splitlines()[1:]
    names, present = parse(interfaces), sorted({"lo", *(line.split()[0] for line in routes)})
    if not (ours := [name for name in names if name in present]):
        raise UserError(
            f"--network-interface must include an interface of this machine: {', '.join(present)}."
        )
    # Gloo's launcher would serve on any one of the names, and Open MPI fails on one that it lacks.
    return ["--disable-cache", "--network-interface", ours[0]]


def choose_interface(interfaces: str) -> list[str]:
    """A prefix for a rank's command. Each host uses the first of these interfaces that it has."""
    names = " ".join(parse(interfaces))
    start = 'HOROVOD_GLOO_IFACE=$n OMPI_MCA_btl_tcp_if_include=$n NCCL_SOCKET_IFNAME=$n exec "$@"'
    choose = f'for n in {names}; do [ $n = lo ] || grep -q "^$n\\s" {ROUTES} && {start}; done'
    return ["sh", "-c", f'{choose}; echo "$(uname -n) has none of {names} up." >&2; exit 1', "rank"]

"""Checks the other hosts before the doctor's job, for faults that would keep it from starting."""

from __future__ import annotations

import json
import os
import shlex
import socket
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from hvdbook.findings import Finding, listed

SSH_SECONDS = 10  # to connect, and the same again for the answer
# Runs on each host. The addresses of the ssh connection are known to work.
DESCRIBE = """
import json, os, sys, psutil
nics = psutil.net_if_addrs().items()
names = {a.address: name for name, addresses in nics for a in addresses}
missing = [path for path in sys.argv[1:] if not os.path.exists(path)]
print("\\n" + json.dumps([names, os.getenv("SSH_CONNECTION", "").split()[::2], missing]))
"""


@dataclass
class Survey:
    findings: list[Finding] = field(default_factory=list)
    interfaces: dict[str, str] = field(default_factory=dict)  # by host: the one that ssh used
    present: dict[str, set[str]] = field(default_factory=dict)  # by host: all of its interfaces

    def unequal_interfaces(self) -> list[Finding]:
        """Report this only if the job fails, because the hosts may share another network."""
        names = list(dict.fromkeys(self.interfaces.values()))
        if len(names) < 2:
            return []
        # Each host uses the first name that it has, so the most common name goes last.
        names.sort(key=lambda name: sum(name in has for has in self.present.values()))
        where = listed(f"{name} on {host}" for host, name in self.interfaces.items())
        cause = f"Horovod needs the same interface name on all hosts, but they differ: {where}."
        fix = f"Run the doctor and `hvdbook run` with --network-interface {','.join(names)}"
        return [Finding("error", "interfaces-differ", cause, fix)]


def address_of(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        return ""


def describe(command: list[str]) -> tuple[int, str]:
    """Returns the exit status, and the last line of the output or of the error message."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=2 * SSH_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return 255, f"no answer in {2 * SSH_SECONDS} s"
    except OSError as error:
        return 255, str(error)
    lines = (done.stderr if done.returncode else done.stdout).strip().splitlines()
    return done.returncode, lines[-1] if lines else "no message"


def host_failure(host: str, status: int, text: str, python: str) -> Finding:
    if status != 255:
        cause = f"{python} does not run on {host}: {text}"
        fix = "Put HVDBOOK_HOME on a shared disk, or run `hvdbook setup` there with the same path."
        return Finding("error", "environment-missing", cause, fix)
    fix = f"Make `ssh {host} true` work without a password, for example with ssh-copy-id."
    if address_of(host).startswith("127."):
        fix = f"{host} resolves to {address_of(host)}. If it is this machine, use localhost."
    return Finding("error", "ssh", f"ssh to {host} failed: {text}", fix)


def survey(hosts: Iterable[str], python: str, probe: Path) -> Survey:
    """Decides which hosts are remote, and connects to them, in the same way as horovodrun."""
    status, text = describe([python, "-c", DESCRIBE])
    if status:
        return Survey([host_failure("this machine", 1, text, python)])
    ours = json.loads(text)[0]
    ssh = ["ssh", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=no"]
    ssh += ["-o", f"ConnectTimeout={SSH_SECONDS}"]
    ask = shlex.join([python, "-c", DESCRIBE, str(probe), os.getcwd()])

    def ask_host(host: str) -> tuple[int, str] | None:
        return None if address_of(host) in ours else describe([*ssh, host, ask])

    result = Survey()
    with ThreadPoolExecutor(64) as pool:
        answers = {host: answer for host, answer in zip(hosts, pool.map(ask_host, hosts)) if answer}
    for host, (status, text) in answers.items():
        if status or not text.startswith("[{"):
            result.findings.append(host_failure(host, status, text, python))
            continue
        theirs, ends, missing = json.loads(text)
        for path in missing:
            fix = "Create it on that host, or use a shared disk. All ranks need the same path."
            level = "error" if path == str(probe) else "warning"
            result.findings.append(Finding(level, "path-missing", f"{host} has no {path}.", fix))
        for name, names, address in zip((socket.gethostname(), host), (ours, theirs), ends):
            if address in names:
                result.interfaces[name] = names[address]
                result.present[name] = set(names.values())
    return result

"""Hosts made of namespaces, each with its own name, network, processes and work folder. Needs root.

Nothing in them can reach this machine's network, and all that runs in one ends with it.
"""

import contextlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.jobs import ROOT, hvdbook, wait_until, write

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2", "gamma": "10.77.0.3"}  # gamma is not there
START = """
hostname "$1" && ip link set lo up && mount -t tmpfs none /run && mkdir /run/sshd &&
mount --bind "$2/hosts" /etc/hosts && mount --bind "$2/$1" "$2/work" &&
touch "$2/$1.up" && while :; do sleep 3600; done
"""


@dataclass
class Machine:
    name: str
    folder: Path
    init: psutil.Process

    @property
    def disk(self):
        """Its work folder, as seen from outside."""
        return self.folder / self.name

    @property
    def enter(self):
        namespaces = f"--target={self.init.pid}", "-n", "-m", "-u", "-p"
        return ["nsenter", *namespaces, "env", "-C", self.folder / "work"]

    def sh(self, *words):
        return hvdbook(*words, command=self.enter, timeout=60).ok().output

    @property
    def options(self):
        """For jobs.hvdbook and its like, which then run in here."""
        path = f"PATH={self.folder}/bin:/usr/local/bin:/usr/bin:/bin"
        return {"command": [*self.enter, path, sys.executable, "-m", "hvdbook"], "root": ROOT}

    def processes(self, word):
        """Those in here that have this in their command."""
        ours, found = Path(f"/proc/{self.init.pid}/ns/pid").readlink(), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                inside = Path(f"/proc/{process.pid}/ns/pid").readlink() == ours
                found += [process] * (inside and word in " ".join(process.cmdline()))
        return found


@contextlib.contextmanager
def machine(name, folder):
    lines = [f"{address} {host}" for host, address in ADDRESSES.items()]
    write(folder / "hosts", "\n".join(["127.0.0.1 localhost", "127.0.1.1 myself", *lines, ""]))
    for part in (name, "work"):
        (folder / part).mkdir(exist_ok=True)
    unshare = ["unshare", "-n", "-m", "-u", "-p", "--kill-child", "--mount-proc"]
    holder = subprocess.Popen([*unshare, "sh", "-c", START, "-", name, folder])
    try:
        wait_until(lambda: (folder / f"{name}.up").exists() or holder.poll() is not None, 30)
        yield Machine(name, folder, psutil.Process(holder.pid).children()[0])
    finally:
        holder.kill()
        holder.wait()


def connect(alpha, beta, names=("eth0", "eth0")):
    """One cable between the two, in the place of any that is there."""
    for old in alpha.sh("ls", "/proc/sys/net/ipv4/conf").split():
        if old not in ("all", "default", "lo"):
            alpha.sh("ip", "link", "delete", old)
    ends = [["name", name, "netns", str(m.init.pid)] for name, m in zip(names, (alpha, beta))]
    # Made from inside a namespace of its own, so that it never exists on this machine's network.
    add = ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]]
    subprocess.run(["unshare", "-n", *add], check=True)
    for name, host in zip(names, (alpha, beta)):
        host.sh("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", name)
        host.sh("ip", "link", "set", name, "up")


def start_ssh(folder, *hosts):
    """Keys of their own, and an ssh on the PATH that uses them and nothing of the user's."""
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True
    )
    server = [f"HostKey {folder}/key", f"AuthorizedKeysFile {folder}/key.pub", "StrictModes no"]
    server += ["UsePAM no", "PidFile none", f"SetEnv HOME={folder} PYTHONPATH={ROOT}"]
    client = [f"IdentityFile {folder}/key", "UserKnownHostsFile /dev/null", "LogLevel ERROR"]
    client += ["StrictHostKeyChecking no"]
    write(folder / "sshd_config", "\n".join(server))
    write(folder / "ssh_config", "\n".join(client))
    wrapper = f'#!/bin/sh\nexec /usr/bin/ssh -F {folder}/ssh_config "$@"\n'
    write(folder / "bin/ssh", wrapper).chmod(0o755)
    for host in hosts:
        host.sh("/usr/sbin/sshd", "-f", folder / "sshd_config", "-E", folder / f"{host.name}.log")

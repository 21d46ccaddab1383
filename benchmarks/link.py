"""A training step between two hosts, whose link carries 1 Gbit/s in each direction.

    python3 -m benchmarks.link [NAME...] [--rounds 5]

The hosts are two network namespaces, which reach nothing else. This needs `ip` and `tc`, and a
kernel that lets you make user namespaces.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import allreduce
from benchmarks.allreduce import Contest
from benchmarks.common import main_with

HERE, THERE = "10.77.0.1", "10.77.0.2"
LAUNCH = f"-np 2 -H {HERE}:1,{THERE}:1 --network-interface link"
LIMIT = "tbf rate 1gbit burst 256kb latency 20ms"
INSIDE = "BENCHMARK_HAS_ITS_OWN_NETWORK"
# Takes the place of ssh. The command comes after the host and its options.
SSH = """#!/bin/sh
while [ "$1" != {host} ]; do shift || exit; done
shift
while [ "$1" = -o ]; do shift 2; done
exec {enter} sh -c "$*"
"""


def without_ddp(api: str, framework: str) -> Contest:
    launch = f"{LAUNCH} --framework {framework}"
    return Contest(api, 5, launch, "no communication", ranks_side="keras_and_gluon_steps.py")


CONTESTS = {
    "mnist": Contest("mnist", 15, LAUNCH),
    "resnet18": Contest("resnet18", 7, LAUNCH),
    "transformer": Contest("transformer", 7, LAUNCH),
    "keras": without_ddp("keras", "tensorflow"),
    "gluon": without_ddp("gluon", "mxnet"),
}


def call(command: str) -> None:
    subprocess.run(command.split(), check=True)


def new_namespace() -> str:
    """The path of a new network namespace, which this process holds open until it ends."""
    holder = ["unshare", "--net", "sh", "-c", "echo; read nothing"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        assert shell.stdout and shell.stdout.readline()
        descriptor = os.open(f"/proc/{shell.pid}/ns/net", os.O_RDONLY)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def add_the_second_host(folder: Path) -> None:
    namespace = new_namespace()
    enter = f"nsenter --net={namespace}"
    call(f"ip link add name link type veth peer name link netns {namespace}")
    for prefix, address in (("", HERE), (enter, THERE)):
        call(f"{prefix} ip link set dev lo up")
        call(f"{prefix} ip address add {address}/24 dev link")
        call(f"{prefix} ip link set dev link up")
        call(f"{prefix} tc qdisc add dev link root {LIMIT}")
    (folder / "ssh").write_text(SSH.format(host=THERE, enter=enter))
    (folder / "ssh").chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"


def bench(args: argparse.Namespace, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "link"  # for DDP
    add_the_second_host(folder)
    allreduce.compare(CONTESTS, args, folder)


if __name__ == "__main__":
    if INSIDE not in os.environ:
        again = [sys.executable, "-m", "benchmarks.link", *sys.argv[1:]]
        own_network = ["unshare", "--user", "--map-root-user", "--net"]
        os.execvpe("unshare", [*own_network, *again], os.environ | {INSIDE: "1"})
    main_with(bench, __doc__, list(CONTESTS))

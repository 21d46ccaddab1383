"""Compiles a small program against the headers that we add to Horovod."""

import subprocess

from hvdbook.envs.changes import OVERLAY


def compiled(source, folder):
    program = folder / "program"
    command = ["c++", "-std=c++17", "-pthread", "-I", OVERLAY, "-x", "c++", "-", "-o", program]
    subprocess.run(command, input=source, text=True, check=True, timeout=120)
    return program

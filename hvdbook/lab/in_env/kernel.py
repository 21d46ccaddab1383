"""Starts a kernel: one process, the relay to several ranks, or one of those ranks."""

from __future__ import annotations

import os
import runpy
import sys
import warnings
from pathlib import Path

from ipykernel.kernelapp import IPKernelApp

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[2] / "bootstrap.py"))
    # This folder's modules must not stand in for those beside a notebook.
    sys.path[:] = [each for each in sys.path if each != str(Path(__file__).resolve().parent)]

from hvdbook.lab.in_env.board import Board
from hvdbook.lab.in_env.once import Once
from hvdbook.launcher_variables import own_rank


def start_a_rank(folder: Path) -> None:
    from hvdbook.lab.in_env.member import Member
    from hvdbook.lab.in_env.rank_kernel import RankKernel

    app = initialized(kernel_class=RankKernel)
    app.kernel.member = Member(Board(folder, int(os.environ["HOROVOD_SIZE"])), own_rank())
    Once(app.shell, folder / "commands", is_seen=True).install()
    app.start()


def start_one_process(commands: str | None) -> None:
    """Under `hvdbook run`, each rank has such a kernel, and they share a folder of commands."""
    app = initialized()
    if commands:
        Once(app.shell, Path(commands), is_seen=own_rank() == 0).install()
    app.start()


def initialized(**options: object) -> IPKernelApp:
    # Without widgets, tqdm.auto draws its bar as text, and that needs no advice.
    warnings.filterwarnings("ignore", "IProgress not found")
    app = IPKernelApp.instance(**options)
    app.initialize()
    return app


def main() -> None:
    """Takes its variables away, as they are not meant for the kernels that a cell may start."""
    ranks = int(os.environ.pop("HVDBOOK_LAB_RANKS", "1"))
    if folder := os.environ.pop("HVDBOOK_LAB_JOB", None):
        start_a_rank(Path(folder))
    elif ranks == 1:
        start_one_process(os.environ.pop("HVDBOOK_COMMANDS", None))
    else:
        from hvdbook.lab.in_env import relay

        relay.main(ranks)


if __name__ == "__main__":
    main()

"""hvdbook data"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from hvdbook.cli.common import Command
from hvdbook.content import mnist


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", choices=["mnist"], metavar="mnist")
    where = "where to save the files (default: data/mnist)"
    add("folder", nargs="?", type=Path, default="data/mnist", metavar="DIR", help=where)
    add("--from", dest="source", type=Path, metavar="FILE", help="a Keras mnist.npz to convert")
    add("--mirror", metavar="URL", help="another web folder that has the four .gz files")


def data(args: argparse.Namespace) -> int:
    """Download the full MNIST, or convert Keras's mnist.npz.

    A download is verified against MNIST's checksums. No file is overwritten or left half written.
    The training scripts themselves never download anything.
    """
    if args.source:
        mnist.convert(args.source, args.folder)
    else:
        mnist.download([args.mirror] if args.mirror else mnist.MIRRORS, args.folder)
    print(f"Ready. Train on it with: --data-dir {shlex.quote(str(args.folder))}")
    return 0


DATA = Command("data", data, add_flags, "mnist [DIR] [--from FILE | --mirror URL]")

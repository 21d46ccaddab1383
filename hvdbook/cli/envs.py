"""hvdbook envs"""

from __future__ import annotations

import argparse
import sys

from hvdbook.cli.common import Command, program_name
from hvdbook.envs import inventory
from hvdbook.envs.environments import home
from hvdbook.errors import UserError


def add_flags(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group().add_argument
    either("--prune", action="store_true", help="remove replaced and unfinished environments")
    either("--remove", nargs="+", metavar="NAME", help="remove the environments with these names")


def environments(args: argparse.Namespace) -> int:
    """List the environments on the disk, or remove those that newer ones replace.

    Changing the pins or patches creates a new environment, and keeps the old one. An environment
    is never removed while a process on this machine is using it. This command cannot detect jobs
    that run on other hosts or wait in a queue.

    examples:
      hvdbook envs
      hvdbook envs --prune
      hvdbook envs --remove pytorch-1a2b3c4d
    """
    entries = inventory.entries()
    if args.prune:
        return remove([entry for entry in entries if entry.is_spare])
    if args.remove:
        return remove(by_name(entries, args.remove))
    show(entries)
    return 0


def gigabytes(entries: list[inventory.Entry]) -> str:
    return f"{inventory.bytes_freed(entry.path for entry in entries) / 1e9:.1f} GB"


def show(entries: list[inventory.Entry]) -> None:
    if not entries:
        print(f"There is no environment in {home()}.")
        return
    width = max(len(entry.path.name) for entry in entries)
    print(f"Environments in {home()} (sizes exclude files shared with another environment):")
    for entry in entries:
        print(f"  {entry.path.name:{width}}  {gigabytes([entry]):>7}  {entry.state}", flush=True)
    print(f"Together they take {gigabytes(entries)}.")
    spare = [entry for entry in entries if entry.is_spare]
    if spare:
        command = f"{program_name()} envs --prune"
        print(f"To remove {len(spare)} of them, and free {gigabytes(spare)}: {command}")


def by_name(entries: list[inventory.Entry], names: list[str]) -> list[inventory.Entry]:
    known = {entry.path.name for entry in entries}
    for name in names:
        if name not in known:
            raise UserError(f"no environment is named {name!r}. `hvdbook envs` lists them.")
    return [entry for entry in entries if entry.path.name in names]


def remove(entries: list[inventory.Entry]) -> int:
    """If one environment cannot be removed, the others still are."""
    if not entries:
        print("There is nothing to remove.")
    status = 0
    for entry in entries:
        size = gigabytes([entry])
        try:
            inventory.remove(entry)
            print(f"Removed {entry.path.name}, which frees {size}.", flush=True)
        except UserError as error:
            print(f"hvdbook: {error}", file=sys.stderr)
            status = 1
    return status


ENVS = Command("envs", environments, add_flags)

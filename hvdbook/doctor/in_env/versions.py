"""What Horovod was built for and with, and whether all ranks have the same."""

from __future__ import annotations

import importlib
import importlib.util
import json
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hvdbook.doctor.in_env.ranks import HOST, grouped, named
from hvdbook.findings import Finding


def built_for(name: str) -> str | None:
    """The version of the framework that Horovod was compiled against."""
    metadata = Path(str(importlib.import_module("horovod").__file__)).with_name("metadata.json")
    return json.loads(metadata.read_text()).get(name) if metadata.exists() else None


def release(version: str) -> list[str]:
    """The release number, without a packager's suffix as in 2.1.0.post102 or 2.14.1+cu130."""
    return re.findall(r"\d+", version)[:3]


def is_built(hvd: Any, part: str) -> bool:
    return bool(getattr(hvd, f"{part.lower()}_built")())


def version_facts(name: str, framework: Any, hvd: Any) -> dict:
    versions = {
        "python": platform.python_version(),
        name: framework.__version__,
        "horovod": sys.modules["horovod"].__version__,
    }
    parts = [part for part in ("MPI", "Gloo", "CUDA", "NCCL") if is_built(hvd, part)]
    is_ours = importlib.util.find_spec("horovod.common._cookbook") is not None
    return {"versions": versions, "built_with": parts, "build": "cookbook" if is_ours else "stock"}


def check_build(name: str, installed: str) -> Iterator[Finding]:
    """Each rank calls this before importing Horovod, because a mismatched build may crash."""
    built = built_for(name)
    if built and release(built) != release(installed):
        cause = f"On {HOST}, Horovod was built for {name} {built}, but {installed} is installed."
        fix = f"Go back to {built}, or build Horovod again: hvdbook setup {name} --force"
        yield Finding("error", "framework-version", cause, fix)


def check_versions(ranks: list[dict]) -> Iterator[Finding]:
    builds = grouped((rank.get("build"), rank) for rank in ranks)
    if len(builds) > 1:
        where = "; ".join(f"{build} for {named(group)}" for build, group in builds.items())
        fix = "These builds cannot work together. Use one environment on all hosts."
        yield Finding("error", "versions-differ", f"Horovod's build is {where}.", fix)
    for name in ranks[0]["versions"]:
        groups = grouped((rank["versions"].get(name), rank) for rank in ranks)
        if len(groups) > 1:
            where = "; ".join(f"{version} for {named(group)}" for version, group in groups.items())
            fix = "Use the same environment on all hosts: share it, or set it up identically."
            level = "warning" if name == "python" else "error"
            yield Finding(level, "versions-differ", f"The version of {name} is {where}.", fix)

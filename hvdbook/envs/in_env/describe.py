"""Prints what a build of Horovod must know of this environment, without importing a framework."""

import importlib.metadata
import importlib.util
import json
import os
import re
import sys
import sysconfig


def folder_of(module: str) -> "str | None":
    spec = importlib.util.find_spec(module)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def main() -> None:
    packages: dict = {}
    for package in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        packages.setdefault(name, package.version)
    library = sysconfig.get_path("stdlib")
    of_python = (library, os.path.join(library, "lib-dynload"))
    folders = [os.path.abspath(folder) for folder in sys.path[1:] if os.path.isdir(folder)]
    facts = {
        "packages": packages,
        "folders": {module: folder_of(module) for module in sys.argv[1:]},
        "sites": [folder for folder in folders if folder not in of_python],
        "installs_to": sysconfig.get_path("platlib"),
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main()

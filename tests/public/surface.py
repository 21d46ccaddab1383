"""Compares the package with names.txt. As a program, it prints what one module has lost."""

import importlib
import inspect
import sys
from pathlib import Path


def read_list(name):
    """The lines under each [heading] of one of the lists in this folder."""
    sections = {}
    for line in Path(__file__).with_name(name).read_text().splitlines():
        if line.startswith("["):
            lines = sections[line.strip("[]")] = []
        elif line and not line.startswith("#"):
            lines.append(line)
    return sections


def still_takes(function, arguments):
    """Whether every call that fitted these arguments, by position or by name, still fits."""
    now = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    names = [argument.strip("*=") for argument in arguments]
    if [parameter.name for parameter in now[: len(names)]] != names:
        return False
    single = [p for p in now if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [parameter.name for parameter in single if parameter.default is parameter.empty]
    return set(required) <= set(arguments)


def is_offered(module, entry):
    path, bracket, arguments = entry.rstrip(")").partition("(")
    found = module
    for name in path.split("."):
        if not hasattr(found, name):
            return False
        found = getattr(found, name)
    return not bracket or still_takes(found, arguments.replace(",", "").split())


def lost_from(name):
    module = importlib.import_module(name)
    return [entry for entry in read_list("names.txt")[name] if not is_offered(module, entry)]


if __name__ == "__main__":
    print(lost_from(sys.argv[1]))

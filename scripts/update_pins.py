"""Writes hvdbook/envs/pins/NAME.txt anew from NAME.in, for each Python that NAME supports.

    python -m scripts.update_pins [--upgrade] NAME...

A package keeps its version if it can, unless --upgrade is given. One that cannot have the same
version under all Pythons gets a line for each. NAME may also be an extra, such as ray.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path

from hvdbook.envs.extras import EXTRAS, Extra
from hvdbook.envs.specs import FOR_GPUS, SPECS, Spec

ALL_SPECS = {spec.name: spec for spec in [*SPECS.values(), *FOR_GPUS.values()]}
Pins = dict[str, str]  # the whole line for each name


def resolved(wanted: str, python: str, preferred: Pins, *flags: str) -> Pins:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        Path(file.name).write_text("\n".join(preferred.values()))
        command = ["uv", "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"]
        command += ["--python-version", python, "--python-platform", "x86_64-manylinux_2_28"]
        command += ["--only-binary", ":all:", "--output-file", file.name, *flags]
        subprocess.run(command, input=wanted, text=True, check=True)
        return by_name(Path(file.name).read_text())


def by_name(text: str) -> Pins:
    """The first line for each, without its marker."""
    pins: Pins = {}
    for line in text.splitlines():
        pins.setdefault(line.partition("==")[0], line.partition(";")[0].strip())
    return pins


def lines_for(spec: Spec, upgrade: bool) -> list[str]:
    preferred = {} if upgrade else by_name(spec.pins.read_text())
    by_python = {}
    for python in spec.pythons:
        pins = resolved(f"-r {spec.wanted}", python, preferred)
        pins |= resolved("\n".join(spec.bare), python, preferred, "--no-deps")
        preferred = by_python[python] = pins
    lines = []
    for name in sorted(set().union(*by_python.values())):
        each = {python: pins[name] for python, pins in by_python.items() if name in pins}
        if len(set(each.values())) == 1:
            lines.append(next(iter(each.values())))
        else:
            lines += [f'{pin}; python_version == "{python}"' for python, pin in each.items()]
    return lines


def lines_for_an_extra(extra: Extra, upgrade: bool) -> list[str]:
    """What it adds to PyTorch's pins, which stay as they are."""
    base = SPECS["pytorch"]
    preferred = {} if upgrade else by_name(extra.pins.read_text())
    flags = ["--constraints", str(base.pins), "--no-binary", "pyspark"]  # that has no wheel
    pins = resolved(extra.package, base.pythons[0], preferred, *flags)
    return [pins[name] for name in sorted(pins.keys() - by_name(base.pins.read_text()).keys())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", choices=[*ALL_SPECS, *EXTRAS])
    parser.add_argument("--upgrade", action="store_true", help="take the newest of everything")
    args = parser.parse_args()
    for name in args.names:
        if name in EXTRAS:
            path, lines = EXTRAS[name].pins, lines_for_an_extra(EXTRAS[name], args.upgrade)
        else:
            path, lines = ALL_SPECS[name].pins, lines_for(ALL_SPECS[name], args.upgrade)
        path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

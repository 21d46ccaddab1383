"""Starts the doctor's probe in one rank. `hvdbook doctor --probe` prints it as a single file."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[2] / "bootstrap.py"))
    runpy.run_module("hvdbook.doctor.in_env.main", run_name="__main__")

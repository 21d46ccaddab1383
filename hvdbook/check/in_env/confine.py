"""Starts `hvdbook check`'s sandbox, which then runs the launcher."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[2] / "bootstrap.py"))
    from hvdbook.check.in_env.sandbox.main import main

    main()

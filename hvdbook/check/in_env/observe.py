"""Starts `hvdbook check`'s observer in one rank, which then runs the user's script."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[2] / "bootstrap.py"))
    from hvdbook.check.in_env.observer.main import main

    main()

"""Starts a kernel of `hvdbook lab`: a plain one for one rank, and a relay to several otherwise."""

import os
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    ranks = int(os.environ.get("HVDBOOK_LAB_RANKS", "1"))
    if ranks == 1:
        os.execv(sys.executable, [sys.executable, "-m", "ipykernel_launcher", *sys.argv[1:]])
    runpy.run_path(str(Path(__file__).parents[2] / "bootstrap.py"))
    from hvdbook.lab.in_env.relay import main

    main(ranks)

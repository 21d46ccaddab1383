"""Makes hvdbook importable in an in_env program, started by its path. Run it with runpy.

The package's parent stays off sys.path. It may be another Python's site-packages, whose NumPy
would then stand in for the environment's.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

spec = PathFinder.find_spec("hvdbook", [str(Path(__file__).resolve().parents[1])])
if spec and spec.loader and "hvdbook" not in sys.modules:
    sys.modules["hvdbook"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["hvdbook"])

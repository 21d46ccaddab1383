"""The Horovod Cookbook's command: it builds environments and launches examples."""

import sys

if sys.version_info < (3, 9):  # noqa: UP036 (an older Python must get this far)
    sys.exit("hvdbook needs Python 3.9 or later. Try: python3.11 -m hvdbook")

__version__ = "0.1.0"

"""Entry point of `python3 -m hvdbook`."""

import sys

from hvdbook.cli import main

sys.exit(main())

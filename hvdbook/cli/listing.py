"""hvdbook list"""

from __future__ import annotations

import argparse

from hvdbook.cli.common import Command
from hvdbook.content import catalog


def list_examples(_args: argparse.Namespace) -> int:
    """List all examples and notebooks."""
    examples = catalog.everything()
    width = max(map(len, examples))
    for name, script in examples.items():
        kind = "Notebook. " * isinstance(script, catalog.Notebook) or "Recipe. " * script.is_recipe
        print(f"{name:{width}}  {script.framework:10}  {kind}{script.summary}")
    return 0


LIST = Command("list", list_examples)

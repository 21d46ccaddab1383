"""How long a script is watched, and what it may do."""

from typing import NamedTuple


class Limits(NamedTuple):
    steps: int
    seconds: float  # from the first step
    timeout: float  # without a step or a collective
    protects_files: bool

"""Momentum correction, as Goyal et al. (2017) call it.

The SGD of Keras and of MXNet keeps the learning rate inside its momentum, and PyTorch's does not.
So the momentum must be rescaled whenever the rate changes. Then all of them take the same steps.
"""

from __future__ import annotations


class MomentumCorrection:
    def __init__(self, rate: float = 0.0):
        self.rate = rate  # the learning rate that the momentum holds, or 0 before the first step

    def factor(self, rate: float) -> float:
        """What to multiply the momentum by, before a step with this learning rate."""
        factor = rate / self.rate if self.rate else 1.0
        self.rate = rate
        return factor

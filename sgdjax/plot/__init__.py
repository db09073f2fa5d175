"""Plots. Each takes an optional matplotlib axis and returns it."""

from .comparisons import comparison, sweep
from .convergence import convergence
from .learning import decomposition, tradeoff

__all__ = ["comparison", "convergence", "decomposition", "sweep", "tradeoff"]

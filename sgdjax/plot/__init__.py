"""Plots. Each takes an optional matplotlib axis and returns it."""

from .comparisons import comparison
from .convergence import convergence
from .learning import decomposition, tradeoff
from .paths import paths
from .sweeps import sweep

__all__ = ["comparison", "convergence", "decomposition", "paths", "sweep", "tradeoff"]

"""Expected risk, and what it costs to lower it: why SGD wins at scale."""

from .budgets import Tradeoff, tradeoff
from .cost import Cost, cost_to_reach
from .excess import Decomposition, decomposition
from .gaussian_least_squares import GaussianLeastSquares
from .gaussian_logistic import GaussianLogistic
from .held_out import HeldOut
from .populations import Population

__all__ = [
    "Cost",
    "Decomposition",
    "GaussianLeastSquares",
    "GaussianLogistic",
    "HeldOut",
    "Population",
    "Tradeoff",
    "cost_to_reach",
    "decomposition",
    "tradeoff",
]

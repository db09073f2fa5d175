"""A test of "these means are at most 1" whose false-alarm rate holds for any tails.

Each seed multiplies a bettor's wealth by 1 - b + b·R, for a stake b. If E R ≤ 1, the wealth has
a mean of at most 1, and so has any average of such bets. By Markov's inequality, it then reaches
1/level with a probability of at most `level`.
"""

from typing import NamedTuple

import numpy as np

_STAKES = (0.9, *(2.0**-power for power in range(1, 9)))
_WIDENING = 4


class Evidence(NamedTuple):
    log_wealth: float
    # The columns of the block that won most.
    worst: slice


def log_mean_exp(values: np.ndarray | list) -> np.ndarray:
    return np.logaddexp.reduce(values, axis=0) - np.log(len(values))


def bet(ratios: np.ndarray) -> Evidence:
    """Bet on blocks of 1, 4, 16, ... consecutive columns of `ratios` (seeds × steps, ≥ 0)."""
    columns, width = ratios.shape[1], 1
    by_width: list[np.ndarray] = []
    best, worst = -np.inf, slice(0, 0)
    while columns:
        starts = np.arange(0, columns, width)
        with np.errstate(over="ignore"):
            means = np.add.reduceat(ratios, starts, axis=1) / np.diff(starts, append=columns)
        wealth = log_mean_exp([np.log1p(stake * (means - 1)).sum(axis=0) for stake in _STAKES])
        by_width.append(log_mean_exp(wealth))
        if wealth.max() > best:
            first = int(starts[wealth.argmax()])
            best, worst = wealth.max(), slice(first, min(first + width, columns))
        if width >= columns:
            break
        width *= _WIDENING
    return Evidence(float(log_mean_exp(by_width)) if by_width else 0.0, worst)

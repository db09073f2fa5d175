"""Two bounds that need the whole run: on a window of steps, and on where a fixed step settles."""

from typing import NamedTuple

import numpy as np

from .anchor import Anchor, Table
from .walk import Walk, drift_factor


def window_means(walk: Walk, steps: np.ndarray, least: float) -> np.ndarray:
    """Bounds on the mean of E f(X^i) - `least` over ⌊k/2⌋ ≤ i < k, for each k in `steps`.

    Every split of a window into telescoping sums and single terms is valid; this finds the best.
    """
    cells, stops = walk.cells, np.maximum(steps, 1)
    lengths = np.diff(cells.start, append=walk.last + 1)
    single = lengths * (cells.upper - least)
    opening, going_on = (
        np.where(np.isnan(sums), np.inf, sums - lengths * least)
        for sums in (cells.opening, cells.going_on)
    )
    # Whole cells cover a little more than the window, which adds only nonnegative terms.
    ends = np.stack([walk.cell_of(steps // 2), walk.cell_of(stops - 1)])
    (first, last), owners = np.unique(ends, axis=1, return_inverse=True)
    best, still_open = np.zeros(len(first)), np.full(len(first), np.inf)
    for offset in range(int((last - first).max()) + 1):
        cell = np.minimum(first + offset, last)
        still_open = np.minimum(still_open + going_on[cell], best + opening[cell])
        best = np.where(first + offset > last, best, np.minimum(best + single[cell], still_open))
    return best[owners.ravel()] / (stops - steps // 2)


class Settled(NamedTuple):
    """√δ_k ≤ √floor + height·rate^k."""

    floor: float
    height: float
    rate: float

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        return (np.sqrt(self.floor) + self.height * self.rate**steps) ** 2


def settled(
    table: Table, x0: np.ndarray, best: np.ndarray, least: float, step_size: float, factor: float
) -> Settled | None:
    """The last iterate of a fixed step, if two runs on the same rows draw together."""
    convexity, rate = table.contraction, 1 - step_size * table.contraction
    sampling, drift = step_size * factor, drift_factor(table, np.array(step_size), np.array(factor))
    steepest = sampling * table.sizes.max() + drift * table.top_eigenvalue
    if not (0 < rate < 1 and steepest * table.curvature_bound <= 2 * rate):
        return None
    # After endless travel the path rests, whether or not `best` is exactly the minimiser.
    anchor, travel = Anchor(table, best), 1 / convexity
    noise, tail_noise = anchor.noise(sampling, drift, rate, [anchor.shift(travel, travel)])
    value = anchor.value + anchor.rounding - travel / 2 * np.sum(anchor.penalised**2)
    distance = np.linalg.norm(x0 - anchor.moved(travel, travel))
    distance += np.sqrt(noise / (convexity * (1 + rate)))
    floor, height = (
        value - least + tail_noise / (2 * rate),
        np.sqrt(table.smoothness / 2) * distance,
    )
    return Settled(max(float(floor), 0.0), float(height), rate) if floor + height < np.inf else None

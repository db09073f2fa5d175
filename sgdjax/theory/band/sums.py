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
    shifts = [anchor.shift(travel, travel)]
    noise, tail_noise = anchor.noise(sampling, drift, rate, shifts)
    spread = np.array([noise / (convexity * (1 + rate))])
    # Any of the three results can end lowest; the last two do when the ridge outweighs the loss.
    heights = [tail_noise / (2 * rate), anchor.bregman(spread, shifts)[0]]
    if (progress := step_size * (1 - table.smoothness * step_size / 2)) > 0:
        pull, rise = anchor.climb(step_size * sampling / (2 * progress), spread, progress, shifts)
        heights.append(rise[0] / (2 * pull))
    value = anchor.value + anchor.rounding - travel / 2 * anchor.gradient_sq
    floor = max(float(value - least + np.nanmin(heights)), 0.0)
    distance = np.linalg.norm(x0 - anchor.moved(travel, travel)) + np.sqrt(spread[0])
    found = Settled(floor, float(np.sqrt(table.smoothness / 2) * distance), rate)
    return found if found.floor + found.height < np.inf else None

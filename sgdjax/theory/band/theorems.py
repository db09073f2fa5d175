"""`band`, `tail_mean` and `spread`, which share one walk along the path."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from ...base.guarantees import require
from ...core.arguments import Steps
from ...core.metrics import TAIL_GAP
from ..curves import Bound
from ..given import Given, theorem
from .run import MOST_PATH, run_of
from .sums import window_means


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Band(Bound):
    """A `Bound` on the expected gap that has a lower side too."""

    _path_gap: Bound = dataclasses.field(repr=False)
    _shortfall: Bound = dataclasses.field(repr=False)

    def lower(self, k: Steps) -> np.ndarray | float:
        """A lower bound on the expected gap at a step, or at an array of steps."""
        return np.maximum(self.path_gap(k) - self.shortfall(k), 0.0)

    def path_gap(self, k: Steps) -> np.ndarray | float:
        """The gap of gradient descent with the same steps, or a little less."""
        return self._path_gap(k)

    def shortfall(self, k: Steps) -> np.ndarray | float:
        """A bound on the mean amount by which a run's gap is below `path_gap`, if it is."""
        return self._shortfall(k)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Spread(Bound):
    """A `Bound` on the expected squared distance from a fixed path."""

    _centre: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)

    def centre(self, k: Steps) -> np.ndarray:
        """The path at each of the steps k, in float64; NaN past `stops_at`."""
        found = self._centre(np.ravel(k))
        return found.reshape(np.shape(k) + found.shape[1:])


@theorem
def spread(given: Given) -> Bound:
    """E|X^k - y_k|² ≤ s_k, where y follows gradient descent with the same steps and start."""
    run = run_of(given)
    require(run.path_fits, f"the path has over {MOST_PATH:,} numbers; record fewer steps")
    curve = functools.partial(run.read, field="spread", beyond=np.inf)
    return Spread("spread", curve, _centre=run.centre, **run.details)


@theorem
def band(given: Given) -> Bound:
    """`bound.lower(k)` ≤ δ_k ≤ `bound(k)`, computed from the rows along gradient descent's path.

    For SGD on a linear learner, with any steps up to 1/l2 if the loss has a bounded slope.

    Source: the manual has the proof; its logistic cap is that of Jaakkola and Jordan (2000).

    Examples:
        >>> bound = sj.bounds.band(problem, sj.SGD(0.005))
        >>> bool(bound.lower(10) < bound(10) < np.inf)
        True
    """
    run = run_of(given)
    value, limit = given.start.best.value, run.settled

    def upper(k: np.ndarray) -> np.ndarray:
        found = np.maximum(run.read(k, "upper", np.inf) - run.least, 0)
        return found if limit is None else np.where(found < np.inf, np.fmin(found, limit(k)), found)

    path_gap = Bound("gap", lambda k: np.maximum(run.read(k, "path_value", 0.0) - value, 0))
    shortfall = Bound("gap", lambda k: run.read(k, "shortfall", np.inf))
    floor = None if limit is None else limit.floor
    return Band("gap", upper, floor, _path_gap=path_gap, _shortfall=shortfall, **run.details)


@theorem
def tail_mean(given: Given) -> Bound:
    """The mean of δ_i over ⌊k/2⌋ ≤ i < k, which is the metric "tail_gap", from the rows.

    It has the hypotheses of `band`, and reaches the noise floor sooner.

    Source: the manual has the proof.

    Examples:
        >>> sj.bounds.tail_mean(problem, sj.SGD(0.005)).metric
        'tail_gap'
    """
    run = run_of(given)
    least = run.least

    def curve(k: np.ndarray) -> np.ndarray:
        walk = run.covering(k)
        found = window_means(walk, np.minimum(k, walk.last), least)
        return np.where(k > walk.last, np.inf, np.maximum(found, 0))

    floor = None if run.settled is None else run.settled.floor
    return Bound(TAIL_GAP, curve, floor, **run.details)

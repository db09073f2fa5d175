"""`band`, `tail_mean` and `spread`, which share one walk along the path."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.guarantees import HypothesesNotMet, require
from ...core.arguments import Steps
from ...core.metrics import TAIL_GAP
from ...problems.base import constants, linear_model
from ..curves import Bound
from ..given import Given, theorem
from .anchor import Table
from .sums import Settled, settled, window_means
from .walk import Walk

# Without `steps`, a walk this long shows at once whether the step is too long.
_FIRST_STEPS = 4
_OUT_OF_WORK = "the rows, until its budget of work ran out"


class _Run:
    """One run's walk, which is taken again, further, if a later step is asked for."""

    def __init__(self, given: Given):
        given.require_sgd()
        given.require_last_iterate()
        host, self.given = linear_model(given.problem), given
        require(host is not None, "this result reads the rows of a linear learner")
        assert host is not None
        self.x0 = given.start.x.reshape(host.shape)
        self.table = Table(host, 1.0, constants(given.problem).smoothness)

    @functools.cached_property
    def walk(self) -> Walk:
        given = self.given
        if given.steps is None:
            return self._walk(_FIRST_STEPS, np.zeros(0, int))
        return self._walk(given.horizon, given._at)

    def _walk(self, steps: int, wanted: np.ndarray) -> Walk:
        given, host = self.given, self.table.host
        if steps > given.horizon:
            given = Given(given.start, given.method, steps)
        if host.l2 > 0:
            cap, name = (0.5, "1/(2·l2)") if host.intercept else (1, "1/l2")
            given.require_cap(cap / host.l2, name)
        return Walk(self.table, self.x0, given.stretches(steps), wanted)

    def covering(self, steps: np.ndarray) -> Walk:
        limit, last = self.given.steps, int(steps.max())
        if limit is not None and last > self.given.horizon:
            raise ValueError(f"k={last} is beyond steps={limit}; raise steps.")
        # Doubling saves later calls their walks, but a schedule may mean nothing that far on.
        if self.walk.last < last < 2 * self.walk.last and not self.walk.is_cut_short:
            with contextlib.suppress(HypothesesNotMet):
                self.walk = self._walk(2 * self.walk.last, steps[:0])
        if self.walk.last < last and not self.walk.is_cut_short:
            self.walk = self._walk(last, steps[:0])
        if self.walk.last < last and limit is None:
            message = f"The bound's budget of work ends at step {self.walk.last:,}."
            warnings.warn(f"{message} Later values say nothing.", stacklevel=2)
        return self.walk

    def read(self, steps: np.ndarray, field: str, beyond: float) -> np.ndarray:
        walk = self.covering(steps)
        return np.where(steps > walk.last, beyond, getattr(walk.cells, field)[walk.cell_of(steps)])

    def centre(self, steps: np.ndarray) -> np.ndarray:
        walk = self.covering(steps)
        if not all(step in walk.path or step > walk.last for step in steps.tolist()):
            walk = self._walk(walk.last, steps)
        missing = np.full(self.x0.shape, np.nan)
        return np.stack([walk.path.get(step, missing) for step in steps.tolist()])

    @functools.cached_property
    def least(self) -> float:
        """A number that is certainly not above f*."""
        best = self.given.start.best
        return best.value - best.certificate

    @functools.cached_property
    def settled(self) -> Settled | None:
        given = self.given
        if not given.is_steady:
            return None
        arguments = (given.start.best.x, self.least, given.largest_step, given.largest_factor)
        with np.errstate(all="ignore"):
            return settled(self.table, self.x0, *arguments)

    @property
    def details(self) -> dict[str, Any]:
        is_cut = self.walk.is_cut_short
        basis, stop = (_OUT_OF_WORK, self.walk.last) if is_cut else ("the rows", None)
        return {"basis": basis, "stops_at": stop, "_reach": self.given.steps or 2**24}


def _run_of(given: Given) -> _Run:
    if "band" not in given.shared:
        given.shared["band"] = _Run(given)
    # The run answers for later steps by itself.
    given.holds_for_ever = True
    return given.shared["band"]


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
    run = _run_of(given)
    curve = functools.partial(run.read, field="spread", beyond=np.inf)
    return Spread("spread", curve, _centre=run.centre, **run.details)


@theorem
def band(given: Given) -> Bound:
    """`bound.lower(k)` ≤ δ_k ≤ `bound(k)`, computed from the rows along gradient descent's path.

    For SGD on a linear learner, with any steps up to 1/l2 if the loss has a bounded slope.

    >>> bound = sj.bounds.band(problem, sj.SGD(0.01))
    >>> bound.lower([10, 100]), bound([10, 100])
    """
    run = _run_of(given)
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

    >>> sj.bounds.tail_mean(problem, sj.SGD(0.01))(10_000)
    """
    run = _run_of(given)
    least = run.least

    def curve(k: np.ndarray) -> np.ndarray:
        walk = run.covering(k)
        found = window_means(walk, np.minimum(k, walk.last), least)
        return np.where(k > walk.last, np.inf, np.maximum(found, 0))

    floor = None if run.settled is None else run.settled.floor
    return Bound(TAIL_GAP, curve, floor, **run.details)

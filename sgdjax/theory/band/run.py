"""A given run's walk, shared by the theorems and carried further on demand."""

import contextlib
import functools
import warnings
from typing import Any

import numpy as np

from ...base.guarantees import HypothesesNotMet, require
from ...problems.base import constants, linear_model
from ..given import Given
from .anchor import Table
from .sums import Settled, settled
from .walk import Walk

# Without `steps`, a walk this long shows at once whether the step is too long.
_FIRST_STEPS = 4
# The most numbers kept of the path, over all recorded steps.
MOST_PATH = 2**26
_OUT_OF_WORK = "the rows, until its budget of work ran out"


class Run:
    def __init__(self, given: Given):
        given.require_sgd("row_weights")
        given.require_last_iterate()
        host, self.given = linear_model(given.problem), given
        require(host is not None, "this result reads the rows of a linear learner")
        assert host is not None
        x0, self.shape = given.start.x.reshape(host.shape), host.shape
        compact, self.kept = host.compact()
        # A column that no row uses stays at 0 if it starts there, and can be left out.
        if np.count_nonzero(x0[self.kept]) < np.count_nonzero(x0):
            compact, self.kept = host, slice(None)
        self.x0 = x0[self.kept]
        self.table = Table(compact, given.row_weights, constants(given.problem).smoothness)
        self.path_fits = len(given._at) * x0.size <= MOST_PATH

    @functools.cached_property
    def walk(self) -> Walk:
        given = self.given
        steps = _FIRST_STEPS if given.steps is None else given.horizon
        return self._walk(steps, given._at if self.path_fits else given._at[:0])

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
        found = np.zeros((len(steps), *self.shape))
        for point, step in zip(found, steps.tolist(), strict=True):
            point[self.kept] = walk.path.get(step, np.nan)
        return found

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
        arguments = (
            given.start.best.x[self.kept],
            self.least,
            given.largest_step,
            given.largest_factor,
        )
        with np.errstate(all="ignore"):
            return settled(self.table, self.x0, *arguments)

    @property
    def details(self) -> dict[str, Any]:
        is_cut = self.walk.is_cut_short
        basis, stop = (_OUT_OF_WORK, self.walk.last) if is_cut else ("the rows", None)
        return {"basis": basis, "stops_at": stop, "_reach": self.given.steps or 2**24}


def run_of(given: Given) -> Run:
    if "band" not in given.shared:
        given.shared["band"] = Run(given)
    # The run answers for later steps by itself.
    given.holds_for_ever = True
    return given.shared["band"]

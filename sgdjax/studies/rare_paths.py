"""Where the seeds do not measure a mean, because paths rarer than they can sample carry it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ..base.guarantees import HypothesesNotMet
from ..base.precision import notes
from ..base.tables import format_cell
from ..core.loop import example_start
from ..core.metrics import BUILT_IN, POINTWISE
from ..methods.base import declared_recursion
from ..problems.base import constants_as_drawn
from ..theory.exact.moments import EXACT_OPTIONS, affordable_steps, expectations
from .setup import Setup
from .statistics import hall_interval, is_dominated

# With no cause for doubt, the exact curve gets this share of its usual time: about 0.1 s.
_ROUTINE_SHARE = 0.05
# An exact mean this many times the top of its interval is no ordinary miss.
_MISSED = 1.5


class RarePaths(NamedTuple):
    """At each recorded step: whether the seeds' mean is in doubt, and the exact one or NaN."""

    in_doubt: np.ndarray
    exact: np.ndarray

    def at(self, columns: slice) -> "RarePaths":
        return RarePaths(self.in_doubt[columns], self.exact[columns])

    @property
    def correction(self) -> np.ndarray:
        """The exact mean where the seeds' own is in doubt, and NaN elsewhere."""
        return np.where(self.in_doubt, self.exact, np.nan)

    @property
    def unsettled(self) -> np.ndarray:
        return self.in_doubt & np.isnan(self.exact)

    def warnings(self, name: str, samples: np.ndarray, steps: np.ndarray) -> list[str]:
        found = []
        if len(missed := np.flatnonzero(self.correction > hall_interval(samples)[1])):
            at = missed[-1]
            found.append(
                f"The mean cannot be trusted: at step {steps[at]:,} the seeds give a {name} of "
                f"{format_cell(samples[:, at].mean())}, but the exact mean is "
                f"{format_cell(self.exact[at])}. Paths too rare to sample carry that, or the run "
                "has less noise than it is said to."
            )
        if len(doubted := steps[self.unsettled]):
            where = f"step {doubted[0]:,}"
            if len(doubted) > 1:
                where = f"{len(doubted):,} of the steps from {doubted[0]:,} to {doubted[-1]:,}"
            found.append(
                f"A few seeds carry the mean {name} at {where}, so the true mean may be far above "
                "its interval; quantiles are reliable."
            )
        return found


def has_infinite_noise(setup: Setup | None) -> bool:
    """Does noise of infinite variance enter the steps whole, with no clipping or projection?"""
    if setup is None or setup.problem.has_rows or setup.method.sampler is None:
        return False
    try:
        declared_recursion(setup.problem, setup.method).require_only("averaging", *EXACT_OPTIONS)
    except HypothesesNotMet:
        return False
    return constants_as_drawn(setup.problem, example_start(setup.x0), None).variance_bound == np.inf


def _exact_means(setup: Setup, steps: np.ndarray, name: str, is_suspect: bool) -> np.ndarray:
    """NaN where there is no exact curve, or where it is not worth its time."""
    found = np.full(len(steps), np.nan)
    try:
        most = affordable_steps(setup.problem)
        at = steps[steps <= most]
        if len(at) and (is_suspect or steps[-1] <= most * _ROUTINE_SHARE):
            cache, key = notes(setup), tuple(at.tolist())
            if key not in cache:
                cache[key] = expectations(setup.problem, setup.method, setup.x0, at)[0]
            found[: len(at)] = cache[key].mean(name)
    except HypothesesNotMet:
        pass
    return found


def rare_paths(
    name: str,
    samples: np.ndarray,
    steps: np.ndarray,
    setup: Setup | None,
    resolved_above: Callable[[], np.ndarray],
) -> RarePaths:
    """Judge by the sample itself and, where the problem has one, by the exact curve."""
    exact, in_doubt = np.full(len(steps), np.nan), np.zeros(len(steps), bool)
    if samples.ndim != 2:
        return RarePaths(in_doubt, exact)
    with np.errstate(all="ignore"), jax.core.eval_context():
        # An objective's noise is in what it has above its least value.
        base = samples.min(axis=0) if name == "objective" else np.zeros(len(steps))
        sizes = np.abs(samples - base)
        in_doubt = is_dominated(sizes)
        if name not in BUILT_IN:
            # A count of errors that is 0 in most seeds hides no tail.
            return RarePaths(in_doubt & (np.median(sizes, axis=0) > 0), exact)
        if setup is not None and name in POINTWISE:
            exact = _exact_means(setup, steps, name, bool(in_doubt.any()))
        is_missed = exact - base > _MISSED * (hall_interval(samples)[1] - base)
        if (in_doubt | is_missed).any():
            floor = 8 * np.finfo(np.float32).eps * np.abs(base) + (resolved_above() if setup else 0)
            is_resolved = np.fmax(sizes.mean(axis=0), exact - base) > floor
            in_doubt = (in_doubt | is_missed) & is_resolved
    return RarePaths(in_doubt, exact)

"""Claims about a study's expectations: built eagerly from theory, then put to its samples."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..base.settings import number
from ..base.trees import coarsest_dtype
from ..studies.study import Study
from ..theory.curves import Bound
from .betting import bet, log_mean_exp

EXACT = "exact"
_ROUNDINGS = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Ceiling:
    """At the first `len(values)` recorded steps, a nonnegative mean is at most `values`."""

    metric: str
    values: np.ndarray
    # `values` with room for rounding.
    allowed: np.ndarray
    # Where a path has no randomness yet, so that it is its own mean.
    is_certain: np.ndarray
    below_resolution: np.ndarray
    transform: Callable[[np.ndarray], np.ndarray] | None = None

    def bet(self, recorded: Any) -> tuple[float, np.ndarray]:
        """The log of the wealth won against this ceiling, and the columns that won most."""
        samples = np.asarray(recorded, np.float64)[:, : len(self.values)]
        with np.errstate(all="ignore"):
            samples = samples if self.transform is None else self.transform(samples)
            ratios = np.where(np.isnan(samples), np.inf, np.maximum(samples, 0)) / self.allowed
        is_tested = np.isfinite(self.allowed)
        broken = np.flatnonzero(is_tested & self.is_certain & (ratios > 1).any(axis=0))
        if len(broken):
            return np.inf, broken[:1]
        columns = np.flatnonzero(is_tested & ~self.is_certain)
        evidence = bet(ratios[:, columns])
        return evidence.log_wealth, columns[evidence.worst]


class Outcome(NamedTuple):
    p_value: float
    worst: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """One or more ceilings that stand or fall together. The first is the one people see."""

    name: str
    ceilings: tuple[Ceiling, ...]
    bound: Bound | None = None

    def test(self, samples: Mapping[str, Any]) -> Outcome:
        results = [ceiling.bet(samples[ceiling.metric]) for ceiling in self.ceilings]
        log_wealth = float(log_mean_exp([wealth for wealth, _ in results]))
        return Outcome(
            float(np.exp(-max(log_wealth, 0))), max(results, key=lambda pair: pair[0])[1]
        )


def checked_level(level: float) -> float:
    return float(number("level", level, positive=True, below=1))


def _value_at(bound: Callable[[int], Any], step: int) -> float:
    """A formula such as c/k says nothing at step 0, which is no error."""
    try:
        with np.errstate(divide="ignore", over="ignore"):
            return float(bound(step))
    except (ZeroDivisionError, OverflowError):
        return np.inf


class Sampled:
    """A study as far as it is known without its problem: enough to test a given bound."""

    def __init__(self, study: Study):
        if not isinstance(study, Study):
            raise TypeError(f"study is a {type(study).__name__}; pass the result of monte_carlo.")
        self.study, self.steps, self.dtype = study, study.steps, coarsest_dtype(study.parameters)
        self._relative = _ROUNDINGS * float(jnp.finfo(self.dtype).eps)
        self._highest = float(jnp.finfo(self.dtype).max) ** 0.75

    def start_value(self, metric: str) -> float:
        return np.inf

    def _is_certain(self, metric: str) -> np.ndarray:
        return np.zeros(len(self.steps), bool)

    def _rounding(self, metric: str, values: np.ndarray) -> Any:
        return float(jnp.finfo(self.dtype).tiny)

    def ceiling(self, metric: str, values: np.ndarray, *, extra: Any = 0.0) -> Ceiling:
        known = slice(len(values))
        absolute = self._rounding(metric, values) + extra
        is_certain = self._is_certain(metric)[known]
        with np.errstate(over="ignore", invalid="ignore"):
            # On a single path, rounding errors add to the distance, not to its square.
            crossed = 2 * np.sqrt(values * absolute)
            crossed += values * self._relative * np.minimum(self.steps[known], 100)
            allowed = values * (1 + self._relative) + absolute + np.where(is_certain, crossed, 0)
        # A bound this high is kept by paths that overflow, so an overflow says nothing against it.
        allowed = np.where(allowed < self._highest, allowed, np.inf)
        is_blurred = (absolute > values / 10) & (self.steps[known] > 0)
        return Ceiling(metric, values, allowed, is_certain, is_blurred)

    def bound_claim(self, bound: Any) -> Claim:
        """A claim from a `Bound`, or from a user's `k -> value` on the gap."""
        if isinstance(bound, Bound):
            return Claim(bound.name, (self.ceiling(bound.metric, bound(self.steps)),), bound)
        if not callable(bound):
            raise TypeError(f"bound={bound!r} is not a function; pass k -> value, or a Bound.")
        values = np.array([_value_at(bound, step) for step in self.steps.tolist()])
        if not (values >= 0).all():
            index = np.flatnonzero(~(values >= 0))[0]
            raise ValueError(
                f"bound({self.steps[index]}) is {values[index]}; a bound on the gap must be zero "
                "or positive (inf where it says nothing)."
            )
        return Claim("your bound", (self.ceiling(getattr(bound, "metric", "gap"), values),))

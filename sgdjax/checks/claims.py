"""Claims about a study's expectations: built eagerly from theory, then put to its samples."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..loop import checked_method, example_start, is_initialiser
from ..problems.linear import Linear
from ..settings import number
from ..studies.monte_carlo import monte_carlo
from ..studies.study import Study
from ..theory.curves import Bound
from ..theory.dynamics import HypothesesNotMet, require
from ..theory.given import CATALOGUE, Given, Start
from ..theory.quadratic import exact_model
from ..theory.resolution import resolution
from ..theory.stability import instability
from ..trees import coarsest_dtype
from .betting import bet, log_mean_exp

EXACT = "exact"
_POSITION = "x"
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


def _position(x: Any) -> Any:
    return x


class Subject:
    """A study, with what theory is told about it. Build and use it outside any trace."""

    def __init__(self, study: Study, claim: Any = None, constants: Any = None):
        if not isinstance(study, Study):
            raise TypeError(f"study is a {type(study).__name__}; pass the result of monte_carlo.")
        self.study, self.setup, self.steps = study, study.required_setup(), study.steps
        problem, x0 = self.setup.problem, self.setup.x0
        self.method = self.setup.method if claim is None else checked_method(problem, claim)
        self.given = Given(
            Start(problem, x0, constants), self.method, int(self.steps[-1]), self.steps
        )
        self.instability = instability(problem, self.method, int(self.steps[-1]))
        self.is_stable = not (self.instability and self.instability.lasts)
        dtype = coarsest_dtype(study.moving)
        self._relative = _ROUNDINGS * float(jnp.finfo(dtype).eps)
        self._highest = float(jnp.finfo(dtype).max) ** 0.75
        self._resolution = resolution(problem, self.method, example_start(x0), self.steps, dtype)

    def _is_certain(self, metric: str) -> np.ndarray:
        if is_initialiser(self.setup.x0):
            return np.zeros(len(self.steps), bool)
        try:
            self.given.require_sgd(extras=True, l1=True)
            is_full_batch = self.given.largest_factor == 0
        except HypothesesNotMet:
            is_full_batch = False
        # The running mean is estimated from random probes even when the path is certain.
        return (self.steps == 0) | (is_full_batch and not metric.startswith("mean_"))

    def _subtraction_error(self, metric: str) -> float:
        """Under `jit`, a `FiniteSum`'s gap is a difference of two values in working precision."""
        recorded = self.study.values.get(metric)
        if metric != "gap" or recorded is None or isinstance(self.setup.problem, Linear):
            return 0.0
        try:
            return 4 * float(jnp.finfo(recorded.dtype).eps) * abs(self.given.start.best.value)
        except HypothesesNotMet:
            return 0.0

    def ceiling(self, metric: str, values: np.ndarray, *, extra: Any = 0.0) -> Ceiling:
        known = slice(len(values))
        absolute = (
            self._resolution.allowance(metric)[known] + self._subtraction_error(metric) + extra
        )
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

    def theorem_claims(self) -> tuple[list[Claim], dict[str, str]]:
        """The theorems that apply, and why each of the others does not."""
        claims, reasons = [], {}
        for name, prove in CATALOGUE.items():
            try:
                claims.append(self.bound_claim(prove(self.given)))
            except HypothesesNotMet as error:
                reasons[name] = str(error)
        return claims, reasons

    def exact_claim(self, exact: Any = None) -> Claim:
        """The gap, and the spread about E X^k, which also grows when the gap is too low."""
        hessian = exact_model(self.setup.problem).hessian
        self.given.require_sgd(extras=True)
        require(self.is_stable, "the step is above the largest mean-square stable one")
        exact = exact or self.given.exact[0]
        gaps, centres = exact.mean("gap"), exact.mean("x")

        def energy(errors: np.ndarray) -> np.ndarray:
            return np.sum((errors @ hessian) * errors, axis=-1) / 2

        with np.errstate(all="ignore"):
            spreads = gaps - energy(centres - self.given.start.best.x)
        spreads = np.where(np.isfinite(spreads), np.maximum(spreads, 0), np.inf)
        spread = dataclasses.replace(
            self.ceiling("gap", spreads, extra=self._relative * gaps),
            metric=_POSITION,
            transform=lambda positions: energy(positions - centres),
        )
        return Claim(EXACT, (self.ceiling("gap", gaps), spread))


def samples_for(study: Study, claims: list[Claim]) -> dict[str, Any]:
    """What the claims need. Whatever the study lacks is recorded by running its seeds again."""
    needed = dict.fromkeys(ceiling.metric for claim in claims for ceiling in claim.ceilings)
    missing = [name for name in needed if name not in study.values or name == _POSITION]
    recorded = study.values
    if missing:
        setup = study.required_setup()
        with jax.enable_x64(setup.x64):
            again = monte_carlo(
                setup.problem,
                setup.method,
                setup.x0,
                key=study.key,
                steps=int(study.steps[-1]),
                at=study.steps,
                metrics=[{name: _position} if name == _POSITION else name for name in missing],
                seeds=study.seeds,
                backend="general" if study.backend == "general" else "auto",
            )
        recorded = recorded | again.values
    return {name: recorded[name] for name in needed}

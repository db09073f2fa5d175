"""A study's samples, and the claims that bounds make about them once rounding is allowed for."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ..base.guarantees import require
from ..base.precision import is_traced, is_tracing
from ..base.trees import Array, PyTree, coarsest_dtype
from ..core.loop import lookup
from ..core.metrics import BUILT_IN, HostMetric
from ..studies.replay import replay
from ..studies.study import Study
from ..theory.band import Band, Spread
from ..theory.curves import Bound
from .claims import Ceiling, Claim, PathCeiling

_ROUNDINGS = 64
# A study that records `position` under this name spares the spread a second run.
ITERATES = "(iterates)"


def position(x: PyTree) -> PyTree:
    return x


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

    def likely_cause(self) -> str:
        """Of a violation, if one is known."""
        return ""

    def _is_certain(self, metric: str) -> np.ndarray:
        return np.zeros(len(self.steps), bool)

    def _first_value(self, metric: str, values: np.ndarray) -> float:
        """The size of a metric of unknown units: as first recorded, or else as first bounded."""
        recorded = self.study.values.get(metric)
        is_known = recorded is not None and not is_traced(recorded)
        sizes = np.abs(np.mean(recorded, axis=0) if is_known else values)  # type: ignore[arg-type]
        return float(np.append(sizes[np.isfinite(sizes)], 0)[0])

    def _rounding(self, metric: str, values: np.ndarray, reach: float) -> np.ndarray | float:
        """It may be a difference such as f(x) - f*, which keeps the rounding of its terms."""
        info = jnp.finfo(self.dtype)
        return float(info.tiny) + 4 * float(info.eps) * self._first_value(metric, values)

    def ceiling(
        self, metric: str, values: np.ndarray, *, extra: np.ndarray | float = 0.0, reach: float = 0
    ) -> Ceiling:
        """`extra` is the rounding of `values` themselves, and `reach` a length that x attains."""
        known, sizes = slice(len(values)), np.abs(values)
        absolute = self._rounding(metric, sizes, reach) + extra
        is_certain = self._is_certain(metric)[known]
        with np.errstate(over="ignore", invalid="ignore"):
            # On a single path, rounding errors add to the distance, not to its square.
            crossed = 2 * np.sqrt(sizes * absolute)
            crossed += sizes * self._relative * np.minimum(self.steps[known], 100)
            allowed = values + sizes * self._relative + absolute + np.where(is_certain, crossed, 0)
        # A bound this high is kept by paths that overflow, so an overflow says nothing against it.
        allowed = np.where(allowed < self._highest, allowed, np.inf)
        is_blurred = (absolute > sizes / 10) & (self.steps[known] > 0)
        # A built-in metric other than the objective is negative by rounding alone.
        is_signed = metric == "objective" or metric not in BUILT_IN
        lowest = -self._relative * self._first_value(metric, sizes) if is_signed else -np.inf
        return Ceiling(metric, values, allowed, is_certain, is_blurred, lowest)

    def _spread(self, bound: Spread, steps: np.ndarray) -> Ceiling:
        centres = bound.centre(steps).reshape(len(steps), -1)
        reach = float(np.linalg.norm(centres, axis=1).max())

        def spread(column: int, x: np.ndarray) -> np.ndarray:
            return np.sum((x.reshape(len(x), -1) - centres[column]) ** 2, axis=1)

        ceiling = self.ceiling("distance_sq", bound(steps), reach=reach)
        return dataclasses.replace(ceiling, metric=bound.metric, measure=spread)

    def _lower_side(self, band: Band, steps: np.ndarray) -> Ceiling:
        """No test sees that a mean is too low, but the shortfall is nonnegative and too high."""
        level, most = np.asarray(band.path_gap(steps)), np.asarray(band.shortfall(steps))
        rounding = self.ceiling(band.metric, level).allowed - level
        ceiling = self.ceiling(band.metric, most, extra=rounding)
        return dataclasses.replace(ceiling, short_of=level)

    def bound_claim(self, bound: Bound) -> Claim:
        steps = self.steps if bound.stops_at is None else self.steps[self.steps <= bound.stops_at]
        require(len(steps), f"it stops at step {bound.stops_at}, before the first recorded one")
        if isinstance(bound, Spread):
            return Claim(bound.name, (self._spread(bound, steps),), bound)
        values = bound(steps)
        if (is_senseless := np.isnan(values) | (values < 0) & (bound.probability is None)).any():
            raise ValueError(
                f"bound({steps[is_senseless][0]}) is {values[is_senseless][0]}; a bound on the "
                f"mean {bound.metric} must be zero or positive (inf where it says nothing)."
            )
        require(np.isfinite(values).any(), "the bound is infinite at every recorded step")
        ceiling = self.ceiling(bound.metric, values)
        if bound.probability is not None:
            ceiling = PathCeiling(**vars(ceiling), probability=bound.probability)
        others = [self._lower_side(bound, steps)] if isinstance(bound, Band) else []
        return Claim(bound.name, (ceiling, *others), bound)

    def _recorder(self, ceiling: Ceiling) -> Callable[..., object]:
        """Seeds are measured as they run, so that their iterates are never stored."""

        def measure(step: int, x: np.ndarray) -> np.ndarray:
            column = int(np.searchsorted(self.steps, step))
            if ceiling.measure is None or column >= len(ceiling.values):
                return np.zeros(len(x))
            with np.errstate(all="ignore"):
                return ceiling.measure(column, np.asarray(x, np.float64))

        return position if is_tracing() else HostMetric(measure)

    def recorded_for(self, claims: list[Claim]) -> list[list[Array]]:
        """What each ceiling needs. All that the study lacks comes from one more run of it."""
        study, names, missing = self.study, {}, {}
        replayable = (*BUILT_IN, *study.setup.problem.metric_names) if study.setup else ()
        for ceiling in (ceiling for claim in claims for ceiling in claim.ceilings):
            name = names[ceiling] = ceiling.metric
            if ceiling.measure is not None and ITERATES in study.values:
                names[ceiling] = ITERATES
            elif ceiling.measure is not None:
                name = names[ceiling] = f"{name} ({len(names)})"
                missing[name] = {name: self._recorder(ceiling)}
            elif name not in study.values and name in replayable:
                missing[name] = name  # type: ignore[assignment]
            else:
                lookup(study.values, name)
        recorded = study.values
        if missing:
            backend = "general" if study.backend == "general" else "auto"
            recorded = recorded | replay(study, list(missing.values()), backend=backend).values
        return [[recorded[names[ceiling]] for ceiling in claim.ceilings] for claim in claims]

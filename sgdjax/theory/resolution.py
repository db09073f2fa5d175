"""How small a metric can get before rounding, not the method, decides its value.

These allowances are engineering choices, not theorems.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..base.guarantees import HypothesesNotMet
from ..base.precision import to_host
from ..base.settings import table
from ..base.trees import PyTree, flat_on_host
from ..methods.averaged import unwrapped
from ..methods.base import Method
from ..problems.base import Problem, constants, exact_model, optimum
from ..problems.facts import NoOptimum

# Measured stalls lie at least this many times below the worst case.
_STALL_MARGIN = 1000


@dataclasses.dataclass(frozen=True)
class Resolution:
    """Allowances at each step, in units of the gap."""

    measuring: np.ndarray
    stalling: np.ndarray
    # How far all rounding errors so far can have moved x. Early on, it is the lesser allowance.
    drift: np.ndarray
    # Roughly the sum of the step sizes so far; infinite if it is not known.
    travel: np.ndarray
    smoothness: float
    strong_convexity: float

    def _in_units(self, metric: str, gap: np.ndarray) -> np.ndarray:
        if metric == "distance_sq":
            return gap * 2 / (self.strong_convexity or self.smoothness or 1)
        return gap * 2 * self.smoothness if metric.endswith("grad_norm_sq") else gap

    def _drifting(self, metric: str) -> np.ndarray:
        if metric == "distance_sq":
            return self.drift**2
        # Errors pile up only along directions too flat for the steps so far to have damped.
        with np.errstate(divide="ignore", invalid="ignore"):
            undamped = np.where(np.isfinite(self.travel), 1 / self.travel, np.inf)
            gap = np.minimum(self.smoothness or np.inf, undamped) * self.drift**2
        return self._in_units(metric, np.where(self.drift > 0, gap, 0))

    def allowance(self, metric: str, values: np.ndarray) -> np.ndarray:
        """The most that rounding should add to `values`, which are for the first few steps."""
        known = slice(len(values))
        drifting, stalling = self._drifting(metric), self._in_units(metric, self.stalling)
        with np.errstate(invalid="ignore", over="ignore"):
            drifting = drifting[known] + 2 * np.sqrt(drifting[known] * values)
        return self._in_units(metric, self.measuring)[known] + np.fmin(stalling[known], drifting)

    def typical(self, metric: str) -> np.ndarray:
        """Ten times what rounding usually adds; a mean below it is marked."""
        worst = np.minimum(self._in_units(metric, self.stalling), self._drifting(metric))
        return 10 * (self._in_units(metric, self.measuring) + worst / _STALL_MARGIN)


def _latest_step_sizes(method: Method, steps: np.ndarray) -> np.ndarray:
    """The last nonzero step size before each of `steps`; infinite if none is known."""
    step_size = getattr(unwrapped(method)[0], "step_size", None)
    latest = np.full(len(steps), np.inf)
    if step_size is None:
        return latest
    found = np.inf
    for index, stop in enumerate(steps):
        recent = table(step_size, int(stop), max(int(stop) - 1024, 0))
        found = latest[index] = recent[recent > 0][-1] if recent.any() else found
    return latest


def _least_curvature(problem: Problem) -> float:
    """Singular least squares never moves along its flat directions, and stalls like the rest."""
    try:
        values = exact_model(problem).spectrum[0]
    except HypothesesNotMet:
        return 0.0
    return float(values[0]) if len(values) else 0.0


def _least_gain(method: Method) -> float:
    """The least by which a preconditioner scales a direction that it moves at all."""
    matrix = getattr(unwrapped(method)[0], "preconditioner", None)
    if matrix is None:
        return 1.0
    matrix = to_host(matrix)
    gains = np.abs(matrix) if matrix.ndim == 1 else np.linalg.svd(matrix, compute_uv=False)
    return float(gains[gains > 1e-12 * gains.max()].min(initial=np.inf))


def resolution(
    problem: Problem, method: Method, x0: PyTree, steps: np.ndarray, dtype: Any
) -> Resolution:
    known, info = constants(problem), jnp.finfo(dtype)
    smoothness = known.smoothness or known.max_smoothness or 0.0
    smoothness = smoothness if np.isfinite(smoothness) else 0.0
    strong_convexity = known.strong_convexity or 0.0
    measuring, stalling = np.full(len(steps), float(info.tiny)), np.zeros(len(steps))
    spacing, step_sizes = 0.0, _latest_step_sizes(method, steps) * _least_gain(method)
    try:
        best = optimum(problem, x0)
    except NoOptimum:
        best = None
    if best is not None and best.is_certified:
        # x cannot get closer to x* than this, and it stalls once a step is shorter.
        spacing = float(info.eps) * np.linalg.norm(flat_on_host(eqx.filter(best.x, eqx.is_array)))
        measuring += best.certificate + 4 * np.finfo(float).eps * abs(best.value)
        measuring += smoothness * spacing**2
        if curvature := strong_convexity or _least_curvature(problem):
            stalling = (spacing / step_sizes) ** 2 / curvature
        if x0 is not None:
            spacing += float(info.eps) * np.linalg.norm(
                flat_on_host(eqx.filter(x0, eqx.is_array_like))
            )
    drift, travel = spacing * (1.0 + steps), step_sizes * (1.0 + steps)
    return Resolution(measuring, stalling, drift, travel, smoothness, strong_convexity)

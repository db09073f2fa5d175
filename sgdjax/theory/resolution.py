"""How small a metric can get before rounding, not the method, decides its value.

These allowances are engineering choices, not theorems.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..methods.averaged import unwrapped
from ..methods.base import Method
from ..problems.base import Problem
from ..problems.constants import constants
from ..problems.facts import NoOptimum
from ..problems.optimum import optimum
from ..settings import table
from ..trees import PyTree, flat_on_host

# Measured stalls lie at least this many times below the worst case.
_STALL_MARGIN = 1000


@dataclasses.dataclass(frozen=True)
class Resolution:
    """Allowances at each step, in units of the gap."""

    measuring: np.ndarray
    stalling: np.ndarray
    smoothness: float
    strong_convexity: float

    def _in_units(self, metric: str, gap: np.ndarray) -> np.ndarray:
        if metric == "distance_sq":
            return gap * 2 / (self.strong_convexity or self.smoothness or 1)
        return gap * 2 * self.smoothness if metric.endswith("grad_norm_sq") else gap

    def allowance(self, metric: str) -> np.ndarray:
        """The most that rounding should add; checks forgive this much."""
        return self._in_units(metric, self.measuring + self.stalling)

    def typical(self, metric: str) -> np.ndarray:
        """Ten times what rounding usually adds; a mean below it is marked."""
        return 10 * self._in_units(metric, self.measuring + self.stalling / _STALL_MARGIN)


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


def resolution(
    problem: Problem, method: Method, x0: PyTree, steps: np.ndarray, dtype: Any
) -> Resolution:
    known, info = constants(problem), jnp.finfo(dtype)
    smoothness = known.smoothness or known.max_smoothness or 0.0
    smoothness = smoothness if np.isfinite(smoothness) else 0.0
    strong_convexity = known.strong_convexity or 0.0
    measuring, stalling = np.full(len(steps), float(info.tiny)), np.zeros(len(steps))
    try:
        best = optimum(problem, x0)
    except NoOptimum:
        best = None
    if best is not None and best.is_certified:
        # x cannot get closer to x* than this, and it stalls once a step is shorter.
        spacing = float(info.eps) * np.linalg.norm(flat_on_host(eqx.filter(best.x, eqx.is_array)))
        measuring += best.certificate + 4 * np.finfo(float).eps * abs(best.value)
        measuring += smoothness * spacing**2
        if strong_convexity > 0:
            stalling = (spacing / _latest_step_sizes(method, steps)) ** 2 / strong_convexity
    return Resolution(measuring, stalling, smoothness, strong_convexity)

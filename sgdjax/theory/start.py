"""A problem's constants and its start, as theorems need them."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..base import trees
from ..base.precision import float64_on_host, in_float64, is_traced, to_host
from ..core.loop import checked_start, is_initialiser
from ..core.metrics import RUNNING_GRADIENT
from ..problems.base import Problem
from ..problems.constants import constants as constants_of
from ..problems.facts import NoOptimum, Optimum, as_constants
from ..problems.finite_sum import FiniteSum
from ..problems.host import on_host
from ..problems.linear import Linear
from ..problems.optimum import optimum
from ..sampling import Examples
from .dynamics import HypothesesNotMet, require


def _lowest_example(problem: Problem, x0: Any) -> float:
    with float64_on_host():
        problem = jax.device_put(in_float64(problem))
        x, context = problem.begin(in_float64(x0), jax.random.key(0))
        problem, rows = problem.for_run(context), np.arange(problem.num_examples)[:, None]
        return float(_lowest_loss(problem, x, rows) + problem.penalty(x))


@jax.jit
def _lowest_loss(problem: Problem, x: Any, rows: Any) -> jax.Array:
    def loss(row: jax.Array) -> jax.Array:
        return problem.loss_on(x, Examples(row, 1, None))

    return jax.lax.map(loss, rows, batch_size=min(len(rows), 1024)).min()


class Start:
    """The problem's constants and its start, in float64."""

    def __init__(self, problem: Problem, x0: Any, stated: Any = None):
        if is_traced((problem, x0)):
            raise TypeError("problem or x0 is traced; build bounds outside jit, vmap and grad.")
        self.problem, self.x0 = problem, checked_start(x0).open()
        own, lower_bound = constants_of(problem), as_constants(stated).lower_bound
        self.known = own.overridden(stated)
        # A copy of the problem's own constants does not ask for their lower bound in place of f*.
        is_chosen = isinstance(stated, Mapping) or lower_bound != own.lower_bound
        self._chosen_lower_bound = lower_bound if is_chosen else None

    def constant(self, name: str) -> float:
        value = getattr(self.known, name)
        if value is None and name == "smoothness":
            value = self.known.max_smoothness
        require(value is not None, f"{name} is unknown; state it with constants={{'{name}': ...}}")
        require(np.isfinite(value), "the loss is not smooth")
        return float(value)

    @functools.cached_property
    def _point(self) -> tuple[np.ndarray, float, float]:
        """x0 as a vector, with f and |∇f|² there."""
        require(not is_initialiser(self.x0), "the start is drawn at random; pass a fixed x0")
        problem = self.problem
        with float64_on_host():
            if isinstance(problem, Linear):
                problem.begin(self.x0, jax.random.key(0))
                x = np.zeros(problem.shape) if self.x0 is None else to_host(self.x0).astype(float)
                host = on_host(problem)
                return x.ravel(), host.value(x), float(np.sum(host.gradient(x) ** 2))
            problem = jax.device_put(in_float64(problem))
            x, context = problem.begin(in_float64(self.x0), jax.random.key(0))
            problem = problem.for_run(context)
            gradient_sq = float(trees.norm_sq(problem.gradient(x)))
            return trees.flat_on_host(x), float(problem.value(x)), gradient_sq

    @property
    def x(self) -> np.ndarray:
        return self._point[0]

    @property
    def value(self) -> float:
        return self._point[1]

    @functools.cached_property
    def best(self) -> Optimum:
        require(not is_initialiser(self.x0), "the start is drawn at random; pass a fixed x0")
        try:
            found = optimum(self.problem, self.x0)
        except NoOptimum as error:
            raise HypothesesNotMet(str(error).rstrip(".")) from None
        require(found.is_certified, "the optimum could not be certified; set l2 > 0")
        return found

    @property
    def gap(self) -> float:
        return max(self.value - self.best.value, 0.0) + self.best.certificate

    @functools.cached_property
    def distance_sq(self) -> float:
        best = self.best.x
        if isinstance(self.problem, FiniteSum):
            with float64_on_host():
                best = self.problem.split(best)[0]
        return float(np.sum((self.x - trees.flat_on_host(best)) ** 2))

    @functools.cached_property
    def height(self) -> float:
        """Δ: how far f(x0) is above f*, or else above a lower bound."""
        if self._chosen_lower_bound is None:
            try:
                return self.gap
            except HypothesesNotMet:
                pass
        return self._height_above(self.constant("lower_bound"))

    def _height_above(self, lowest: float) -> float:
        require(lowest <= self.value, f"lower_bound is above f(x0)={self.value:.6g}; correct it")
        return self.value - lowest

    @functools.cached_property
    def height_above_examples(self) -> float:
        """How far f(x0) is above a value that no single example goes below, as f* may not be."""
        own = constants_of(self.problem).lower_bound
        lowest = self.constant("lower_bound") if own is None else own
        height, points = self._height_above(lowest), [self.x0]
        if isinstance(self.problem, FiniteSum):
            with contextlib.suppress(HypothesesNotMet):
                points.append(self.best.x)
            require(
                min(_lowest_example(self.problem, x) for x in points) >= lowest,
                "an example's objective goes below lower_bound",
            )
        return height

    def measure(self, metric: str) -> float:
        is_gradient = metric in ("grad_norm_sq", RUNNING_GRADIENT)
        return self._point[2] if is_gradient else getattr(self, metric)

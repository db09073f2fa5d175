"""A method as the sequences that theory reasons about: step sizes, momenta, batch variances."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..base.settings import table
from ..methods.averaged import unwrapped
from ..methods.base import Method
from ..methods.batch import GD
from ..methods.optax_method import Optax
from ..methods.sgd import SGD
from ..problems.base import Problem

# float32(1/L) exceeds 1/L half the time, and such a step still meets its cap.
ROUNDING = 4 * float(np.finfo(np.float32).eps)
_STRETCH = 2**18


class HypothesesNotMet(ValueError):
    """A result does not cover this problem or method. The message says why."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise HypothesesNotMet(reason)


class Stretch(NamedTuple):
    """Consecutive steps k, with their α_k and their c_k (batch variance over one example's)."""

    steps: np.ndarray
    step_sizes: np.ndarray
    factors: np.ndarray


class Dynamics:
    """`method` over its first `horizon` steps."""

    def __init__(self, problem: Problem, method: Method, horizon: int):
        self.problem, self.horizon = problem, max(horizon, 1)
        inner, self.weighting = unwrapped(method)
        self.method: Any = inner
        self.name = type(inner).__name__
        self.momentum = getattr(inner, "momentum", None)
        self.preconditioner = getattr(inner, "preconditioner", None)
        self.grows = inner.sampler is not None and inner.sampler.grows

    @property
    def is_steady(self) -> bool:
        """Is every step alike, so that what holds for one holds for ever?"""
        step_size = getattr(self.method, "step_size", None)
        return not (self.grows or callable(step_size) or callable(self.momentum))

    def require_unbiased(self) -> None:
        sampler, problem = self.method.sampler, self.problem
        require(
            sampler is None or sampler.variance_factors(1, problem.num_examples) is not None,
            f"{type(sampler).__name__} does not draw each batch afresh, so a step's gradient is "
            "biased given the past; use WithReplacement or WithoutReplacement",
        )
        require(
            type(problem).for_step is Problem.for_step,
            f"{type(problem).__name__} is not a fixed finite sum",
        )

    def require_sgd(self, *, extras: bool = False) -> None:
        """SGD or GD on independent batches; `extras` admits momentum and a preconditioner."""
        hint = "; if it is an SGD, pass claim=SGD(...)" * isinstance(self.method, Optax)
        require(type(self.method) in (SGD, GD), f"the method is {self.name}, not SGD{hint}")
        self.require_unbiased()
        require(extras or self.momentum is None, "the method has momentum")
        require(extras or self.preconditioner is None, "the method has a preconditioner")

    def factors(self, stop: int, start: int = 0) -> np.ndarray:
        sampler, size = self.method.sampler, self.problem.num_examples
        if self.grows:
            return sampler.variance_factors(stop, size)[start:]
        return np.full(
            stop - start, 0.0 if sampler is None else sampler.variance_factors(1, size)[0]
        )

    def stretches(self, stop: int | None = None) -> Iterator[Stretch]:
        """The steps in pieces of bounded size. One step stands for all of a steady method's."""
        if stop is None:
            stop = 1 if self.is_steady else self.horizon
        for start in range(0, stop, _STRETCH):
            end = min(start + _STRETCH, stop)
            step_sizes = table(self.method.step_size, end, start)
            require(
                np.isfinite(step_sizes).all() and step_sizes.min() >= 0,
                "the schedule gives a negative or non-finite step size",
            )
            yield Stretch(np.arange(start, end), step_sizes, self.factors(end, start))

    @functools.cached_property
    def _extremes(self) -> np.ndarray:
        found = [
            (sizes.min(), sizes.max(), factors.min(), factors.max())
            for _, sizes, factors in self.stretches()
        ]
        return np.array(found)

    @property
    def largest_step(self) -> float:
        return float(self._extremes[:, 1].max())

    @property
    def smallest_factor(self) -> float:
        return float(self._extremes[:, 2].min())

    @property
    def largest_factor(self) -> float:
        return float(self._extremes[:, 3].max())

    @property
    def fixed_step(self) -> float:
        require(
            self._extremes[:, 0].min() >= self.largest_step * (1 - ROUNDING),
            "the step size changes, and this result is for a fixed one",
        )
        require(self.largest_step > 0, "the step size is 0")
        return self.largest_step

    def step_size_at(self, step: int) -> float:
        return float(table(self.method.step_size, step + 1, step)[0])

    def require_cap(self, cap: float, name: str) -> None:
        require(
            self.largest_step <= cap * (1 + ROUNDING),
            f"step_size={self.largest_step:.4g} is above {name}={cap:.4g}; lower it",
        )

    def always(self, holds: Callable[[np.ndarray], Any]) -> bool:
        """Does `holds` give True for every stretch of steps up to the horizon?"""
        edges = range(0, self.horizon, _STRETCH)
        return all(holds(np.arange(at, min(at + _STRETCH, self.horizon))) for at in edges)

    def follows(self, setting: Any, formula: Callable[[np.ndarray], Any]) -> bool:
        def matches(steps: np.ndarray) -> bool:
            values = table(setting, int(steps[-1]) + 1, int(steps[0]))
            return np.allclose(values, formula(steps), rtol=ROUNDING, atol=0)

        return self.always(matches)

    def unroll(
        self, first: float, rule: Callable[[Stretch], tuple[Any, Any]], *, by_step: bool = False
    ) -> Callable[[np.ndarray], np.ndarray]:
        """k -> y_k, where y_{k+1} = a_k·y_k + b_k and `rule` gives a and b.

        `by_step` says that the rule varies with k even if the method does not.
        """

        def closed_form(steps: np.ndarray) -> np.ndarray:
            factor, added = (float(np.ravel(part)[0]) for part in rule(next(self.stretches())))
            if factor <= 0 or factor == 1:
                return np.where(steps == 0, first, added if factor <= 0 else first + steps * added)
            exponent = steps * np.log(factor)
            return first * np.exp(exponent) + added * np.expm1(exponent) / (factor - 1)

        def stepwise(steps: np.ndarray) -> np.ndarray:
            from scipy.linalg import solve_banded

            found, last = np.full(steps.shape, first), first
            for stretch in self.stretches(int(steps.max())):
                factors, added, _ = np.broadcast_arrays(*rule(stretch), stretch.steps)
                bands = np.stack([np.ones(len(added) + 1), np.append(-np.maximum(factors, 0), 0)])
                values = solve_banded((1, 0), bands, np.append(last, added), check_finite=False)
                inside = (steps > stretch.steps[0]) & (steps <= stretch.steps[-1] + 1)
                found[inside], last = values[steps[inside] - stretch.steps[0]], values[-1]
            return found

        return closed_form if self.is_steady and not by_step else stepwise

"""The outcome of many seeds."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..loop import example_start, lookup
from ..methods.base import Method
from ..precision import is_traced
from ..problems.base import Problem, assembled
from ..theory.resolution import resolution
from ..trees import PyTree, coarsest_dtype
from .statistics import hall_interval


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """What a study ran, kept so that checks can build bounds and replay the same paths."""

    problem: Problem
    method: Method
    x0: Any
    steps: int


class Study(eqx.Module):
    """Many independent runs, from `monte_carlo`.

    Attributes:
        steps: the recorded steps.
        x: the last iterates, one row a seed.
        diverged: for each seed, whether its iterate or objective stopped being finite. From then
            on its metrics are +inf, and so is their mean: no seed is ever dropped.
        diverged_at: the recorded step at which each seed was first seen to diverge, or -1.
        backend: "fused" or "general".
        resumed_from: the step at which a checkpoint was picked up, or 0.
    """

    values: dict[str, Any]
    moving: PyTree
    frozen: Any
    diverged_at: Any
    key: jax.Array
    recorded: tuple[int, ...] = eqx.field(static=True)
    backend: str = eqx.field(static=True)
    setup: Setup | None = eqx.field(static=True)
    resumed_from: int = eqx.field(static=True, default=0)

    @property
    def steps(self) -> np.ndarray:
        return np.array(self.recorded)

    @property
    def seeds(self) -> int:
        return len(self.diverged_at)

    @property
    def x(self) -> PyTree:
        return assembled(self.moving, self.frozen)

    @property
    def diverged(self) -> Any:
        return self.diverged_at >= 0

    @property
    def gradient_counts(self) -> np.ndarray:
        """How many single-example gradients one seed had used at each of `steps`."""
        setup = self.required_setup()
        return setup.method.gradient_count(setup.problem, self.steps)

    def required_setup(self) -> Setup:
        if self.setup is None:
            raise ValueError(
                "this study does not hold its problem and method, which theory needs as plain "
                "numbers; build them and x0 outside jit, and close over them."
            )
        return self.setup

    def __getitem__(self, name: str) -> Any:
        """The metric for every seed (rows) at every recorded step (columns)."""
        values = lookup(self.values, name)
        return values if is_traced(values) else np.asarray(values, np.float64)

    def mean(self, name: str) -> Any:
        """The estimate of the metric's expectation at each of `steps`."""
        with np.errstate(over="ignore"):
            return self[name].mean(axis=0)

    def interval(self, name: str, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """A pointwise, approximate confidence interval (low, high) for `mean`, aware of skew."""
        return hall_interval(self[name], level)

    def below_resolution(self, name: str = "gap") -> np.ndarray:
        """The steps at which the mean is so small that it may reflect rounding, not the method."""
        setup, dtype = self.required_setup(), coarsest_dtype(self.moving)
        floor = resolution(setup.problem, setup.method, example_start(setup.x0), self.steps, dtype)
        return self.mean(name) < floor.typical(name)

"""What each method may spend: a number of steps, or of single-example gradients."""

import dataclasses
from typing import Any

import numpy as np

from ..base.errors import named
from ..base.settings import MAX_STEPS, count
from ..core.metrics import recorded_steps
from ..methods.base import Method
from ..problems.base import Problem

_MAX_GRADIENTS = 2**53


def _affordable_steps(problem: Problem, method: Method, amounts: np.ndarray) -> np.ndarray:
    """The most steps that each of the rising `amounts` of gradients pays for, by bisection."""
    ceiling = 1
    while method.gradient_count(problem, [ceiling])[0] <= amounts[-1]:
        if ceiling > MAX_STEPS:
            raise ValueError(
                f"{named('gradients', f'{amounts[-1]:,}')} takes {method!r} past the limit of "
                f"{MAX_STEPS:,} steps; lower it, or use larger batches."
            )
        ceiling *= 8 if ceiling < 2**16 else 2
    low, high = np.zeros_like(amounts), np.full_like(amounts, ceiling)
    while (high - low > 1).any():
        middle = (low + high) // 2
        # With the ceiling among them, a growing batch tabulates its sizes in one shape only.
        fits = method.gradient_count(problem, np.append(middle, ceiling))[:-1] <= amounts
        low, high = np.where(fits, middle, low), np.where(fits, high, middle)
    return low


@dataclasses.dataclass(frozen=True)
class Budget:
    unit: str
    amount: int

    def __str__(self) -> str:
        return f"{self.amount:,} {self.unit}"

    def plan(self, problem: Problem, method: Method, at: Any) -> dict[str, Any]:
        """`steps` and `at` for `monte_carlo`, from an `at` in this unit. The end is recorded."""
        asked = recorded_steps(self.amount, self.amount if at is None else at)
        marks = np.union1d(asked, [self.amount])
        if self.unit == "gradients":
            marks = _affordable_steps(problem, method, marks)
            if marks[-1] == 0:
                needed = np.ceil(method.gradient_count(problem, [1])[0])
                raise ValueError(
                    f"{named('gradients', f'{self.amount:,}')} does not pay for one step of "
                    f"{method!r}, which takes {needed:,.0f}; raise it."
                )
        return {"steps": int(marks[-1]), "at": None if at is None else np.unique(marks)}


def checked_budget(steps: Any, gradients: Any) -> Budget:
    if (steps is None) == (gradients is None):
        raise ValueError(
            f"steps={steps} and gradients={gradients}, but exactly one sets the budget; "
            "gradients is the fair one when batch sizes or methods differ."
        )
    if steps is None:
        return Budget("gradients", count("gradients", gradients, maximum=_MAX_GRADIENTS))
    return Budget("steps", count("steps", steps))

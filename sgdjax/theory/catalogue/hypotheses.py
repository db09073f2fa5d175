"""Hypotheses that several theorems share."""

from typing import Any

import numpy as np

from ...base.guarantees import require
from ...schedules import Decreasing
from ..caps import descent_cap
from ..dynamics import ROUNDING
from ..given import Given


def plain_sgd(given: Given, *, l1: bool = False) -> None:
    given.require_sgd("row_weights", l1=l1)
    given.require_last_iterate()


def short_fixed_step(given: Given) -> float:
    plain_sgd(given)
    cap, step_size = descent_cap(given), given.fixed_step
    given.require_cap(*cap)
    return step_size


def harmonic_constants(given: Given) -> tuple[float, float]:
    """The L and γ for which the steps are 2/(2L + kγ), if they are."""
    reason = "the step size is not 2/(2L + kγ); use schedules.decreasing"
    schedule = given.step_size
    first, far = given.step_size_at(0), given.step_size_at(2**30)
    require(0 < far < first, reason)
    smoothness, convexity = 1 / first, (2 / far - 2 / first) / 2**30
    require(given.follows(schedule, lambda k: 2 / (2 * smoothness + k * convexity)), reason)
    require(
        convexity <= given.strong_convexity * (1 + ROUNDING),
        f"the steps fall like 2/({convexity:.4g}·k), faster than γ={given.strong_convexity:.4g} "
        "allows; use schedules.decreasing with that γ",
    )
    given.holds_for_ever = isinstance(schedule, Decreasing) and not given.grows
    return smoothness, convexity


def steady_limit(given: Given, rule: Any) -> float | None:
    if not given.is_steady:
        return None
    factor, added = (float(np.ravel(part)[0]) for part in rule(next(given.stretches())))
    return added / (1 - max(factor, 0)) if factor < 1 else None

"""From what users list as `bounds` to claims."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

from ..base.guarantees import HypothesesNotMet
from ..theory.band import spread
from ..theory.catalogue import CATALOGUE
from ..theory.curves import Bound, step_by_step
from ..theory.given import Theorem
from .claims import EXACT, Claim
from .sampled import Sampled
from .subject import Subject

BoundLike = str | Bound | Callable[..., Bound] | Callable[[int], float]
BoundsLike = BoundLike | Iterable[BoundLike]

# No study records the spread, so it is a theorem for checks alone.
THEOREMS = CATALOGUE | {"spread": spread}
_UNNAMED = "your bound"


class Selection(NamedTuple):
    claims: list[Claim]
    # Why each of the others does not apply.
    reasons: dict[str, str]


def _takes_a_step(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(1)
    except TypeError:
        return False
    return True


def _name_of(entry: BoundLike) -> str:
    if isinstance(entry, str):
        if entry not in (known := [*THEOREMS, EXACT]):
            raise ValueError(f"bounds has {entry!r}, which is unknown; use {', '.join(known)}.")
        return entry
    if not callable(entry):
        raise TypeError(
            f"bounds has {entry!r:.60}; list names of theorems, Bounds, or functions "
            "(problem, method, x0) -> Bound."
        )
    if isinstance(entry, Bound):
        return entry.name or _UNNAMED
    name = "" if _takes_a_step(entry) else getattr(entry, "__name__", "")
    return name if name.isidentifier() else _UNNAMED


def _claim_of(sampled: Sampled, entry: BoundLike) -> Claim:
    if isinstance(entry, Bound):
        return sampled.bound_claim(entry)
    if callable(entry) and _takes_a_step(entry):
        return sampled.bound_claim(Bound(getattr(entry, "metric", "gap"), step_by_step(entry)))
    setup = sampled.study.required_setup()
    assert isinstance(sampled, Subject)
    if isinstance(entry, str):
        return sampled.exact_claim() if entry == EXACT else sampled.theorem_claim(THEOREMS[entry])
    if entry in THEOREMS.values():
        return sampled.theorem_claim(cast(Theorem, entry))
    bound = entry(setup.problem, sampled.method, setup.x0)  # type: ignore[call-arg,arg-type]
    if not isinstance(bound, Bound):
        raise TypeError(f"{entry!r:.60} returned {bound!r:.60}; return a Bound(metric, curve).")
    return sampled.bound_claim(bound)


def selected(sampled: Sampled, bounds: BoundsLike) -> Selection:
    """Every entry under a name of its own."""
    is_list = isinstance(bounds, Iterable) and not isinstance(bounds, str)
    entries: list[BoundLike] = list(bounds) if is_list else [bounds]  # type: ignore[arg-type,list-item]
    found = Selection([], {})

    def free(name: str) -> str:
        taken = {*found.reasons, *(claim.name for claim in found.claims)}
        numbered = (f"{name} ({number})" for number in range(2, len(taken) + 2))
        return next(each for each in (name, *numbered) if each not in taken)

    for entry in entries:
        name = _name_of(entry)
        try:
            claim = _claim_of(sampled, entry)
            found.claims.append(dataclasses.replace(claim, name=free(claim.name or name)))
        except HypothesesNotMet as error:
            found.reasons[free(name)] = str(error).rstrip(".")
    return found

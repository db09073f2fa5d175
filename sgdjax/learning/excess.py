"""`decomposition`: the excess error as approximation + estimation + optimisation."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..base import hashing
from ..base.settings import count
from ..base.tables import Table
from ..base.trees import PyTree
from ..core.loop import example_start
from .arguments import checking_steps, listed, progress_bar, require_host, require_resolved
from .results import MAX_SEEDS, BySeed, counted, require_room, with_interval
from .sources import Source, checked_source
from .training import MethodOrBuilder, groups, method_for, training_set

TERMS = ("approximation", "estimation", "optimisation")
_WHY_UNKNOWN = {
    "approximation": "the risk of the best possible predictor",
    "estimation": "the risk of the best model in the family",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Decomposition(BySeed):
    """The terms of the excess error, from `decomposition`.

    `result[name]` is seeds × families × examples × tolerances, for these names. E is the
    expected risk, and a term that cannot be known is NaN.

    - "approximation": E(best in the family) - E(best possible predictor);
    - "estimation": E(optimum of the training objective) - E(best in the family), which
      includes the bias of a penalty;
    - "optimisation": E(stopped run) - E(optimum of the training objective), which is negative
      where stopping early helps;
    - "excess", their sum, and "risk", which is E(stopped run).

    Attributes:
        families: their labels.
        examples: the training set sizes, in increasing order.
        tolerances: from the loosest to the tightest.
        reached: whether each run met its tolerance. If not, its last iterate counts.
    """

    families: tuple[Hashable, ...]
    examples: np.ndarray
    tolerances: np.ndarray
    reached: np.ndarray
    _notes: tuple[str, ...]

    def table(self) -> Table:
        """The means and their 95% intervals, a row for each family, size and tolerance."""
        total = "risk" if np.isnan(self["excess"]).any() else "excess"
        names = [name for name in (*TERMS, total) if not np.isnan(self[name]).all()]
        figures = [with_interval(self.mean(name), *self.interval(name)) for name in names]
        seeds, missed = len(self.reached), (~self.reached).sum(axis=0)
        columns = ["family", "examples", "tolerance", *names, "not there"]
        rows = [
            [self.families[at[0]], self.examples[at[1]], f"{self.tolerances[at[2]]:g}"]
            + [figure[at] for figure in figures]
            + [missed[at]]
            for at in np.ndindex(missed.shape)
        ]
        shown = slice(len(self.families) == 1, None if missed.any() else -1)
        title = f"Excess error: means over {counted(seeds, 'training set')}, with 95% intervals"
        return Table(columns[shown], [row[shown] for row in rows], title, self._notes)


def _families(source: Source | Mapping[Any, Source]) -> dict[Hashable, Source]:
    if not isinstance(source, Mapping):
        return {repr(checked_source("source", source)): source}
    if not source:
        raise ValueError("source is an empty dict; pass {label: source} for each family.")
    return {label: checked_source(f"source[{label!r}]", each) for label, each in source.items()}


def _notes(values: dict[str, np.ndarray], reached: np.ndarray, steps: int) -> list[str]:
    unknown = [name for name in _WHY_UNKNOWN if np.isnan(values[name]).any()]
    notes = [
        f"The {name} error cannot be known: it needs {_WHY_UNKNOWN[name]}." for name in unknown
    ]
    if not reached.all():
        notes.append(
            f"'Not there' counts the seeds that had not met the tolerance after {steps:,} steps; "
            "their last iterate counts, and a diverged one is infinite."
        )
    return notes


def decomposition(
    source: Source | Mapping[Any, Source],
    method: MethodOrBuilder,
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    steps: int,
    examples: ArrayLike,
    tolerances: ArrayLike,
    seeds: int = 32,
    progress: bool = True,
) -> Decomposition:
    """Split the excess error into approximation, estimation and optimisation (Bottou, 2010).

    For each family and each size in `examples`, every seed draws a training set, finds its exact
    optimum, and runs `method` until the training objective is within each of `tolerances` of it.

    Args:
        source: a population or a `HeldOut`, or `{label: source}` for several model families.
        method: a method, or a function that builds one from a training problem. That is called
            once for each family and size.
        x0: the start, or `{label: start}` with the labels of `source`.
        steps: give up on a tolerance after this many; the result says who had not got there.

    Returns:
        A `Decomposition`.

    Raises:
        NoOptimum: if a training set has no optimum that can be certified.

    Examples:
        >>> population = sj.learning.GaussianLeastSquares([1.0, 2.0])
        >>> options = {"key": key, "steps": 100, "examples": [50], "tolerances": [0.1, 0.01]}
        >>> split = sj.learning.decomposition(population, sj.GD(0.3), **options)
        >>> split.mean("estimation").shape
        (1, 1, 2)
    """
    require_host("decomposition")
    families, steps = _families(source), count("steps", steps, 0)
    tolerances, seeds = listed("tolerances", tolerances)[::-1], count("seeds", seeds, 1, MAX_SEEDS)
    sizes = listed("examples", examples)
    for family in families.values():
        sizes = np.array([family._checked_size(size) for size in sizes.tolist()])
    is_by_family = isinstance(x0, Mapping) and set(x0) == set(families)
    cases = [
        (each, cast(Mapping, x0)[label] if is_by_family else x0) for label, each in families.items()
    ]
    key = hashing.as_key(hashing.bits_of_key(key))

    shape = (seeds, len(families), len(sizes), len(tolerances))
    require_room(shape)
    optimal, risk, reached = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
    for row, column in progress_bar(list(np.ndindex(shape[1:3])), progress):
        (family, start), size = cases[row], int(sizes[column])
        first = training_set(family, key, size)
        own = method_for(first, method)
        require_resolved(tolerances[-1], "gap", first, own, example_start(start))
        for group in groups(family, start, key, seeds, size, len(tolerances)):
            cell = (group.seeds, row, column)
            kept, reached[cell] = group.stopped_within(own, tolerances, checking_steps(steps))
            optimal[cell], risk[cell] = np.hsplit(group.risks([group.minimisers, *kept]), [1])

    limits = [(each.bayes_risk, each._least_risk(example_start(start))) for each, start in cases]
    bayes, least = np.array(limits, float).T[:, :, None, None]
    values = {
        "approximation": np.broadcast_to(least - bayes, shape),
        "estimation": optimal - least,
        "optimisation": risk - optimal,
        "excess": risk - bayes,
        "risk": risk,
    }
    caveats = dict.fromkeys(caveat for family in families.values() for caveat in family._caveats)
    notes = (*_notes(values, reached, steps), *caveats)
    return Decomposition(values, tuple(families), sizes, tolerances, reached, notes)

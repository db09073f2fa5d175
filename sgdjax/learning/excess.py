"""`decomposition`: the excess error as approximation + estimation + optimisation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..base.settings import count
from ..base.tables import Table
from ..base.trees import PyTree
from .arguments import checking_steps, listed, progress_bar, require_host, require_resolved
from .samples import MAX_SEEDS, Samples, counted, require_room, with_interval
from .sources import Source, checked_source
from .trials import Trials, method_for, stopped_within

TERMS = ("approximation", "estimation", "optimisation")
_WHY_UNKNOWN = {
    "approximation": "the risk of the best possible predictor",
    "estimation": "the risk of the best model in the family",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Decomposition(Samples):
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

    families: tuple[Any, ...]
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


def _families(source: Any) -> dict[Any, Source]:
    if not isinstance(source, Mapping):
        return {repr(checked_source("source", source)): source}
    if not source:
        raise ValueError("source is an empty dict; pass {label: source} for each family.")
    return {label: checked_source(f"source[{label!r}]", each) for label, each in source.items()}


def _measure(
    trials: Trials, method: Any, examples: int, tolerances: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For every seed: the risk of the optimum, those of the stopped runs, and who got there."""
    seeds, first = len(trials.key_bits), trials.training_set(examples)
    method, at = method_for(first, method), checking_steps(steps).astype(np.int32)
    require_resolved(tolerances[-1], "gap", first, method, trials.example_start, trials.parameters)
    optimal, stopped = np.zeros(seeds), np.zeros((seeds, len(tolerances)))
    reached = np.zeros_like(stopped, bool)
    for chunk in trials.chunks(examples, len(tolerances)):
        minimisers = chunk.minimisers()
        kept, reached[chunk.seeds] = stopped_within(chunk.runs, method, minimisers, tolerances, at)
        optimal[chunk.seeds] = trials.optimal_risks(chunk, minimisers)
        stopped[chunk.seeds] = trials.risks(chunk, kept)
    return optimal, stopped, reached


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
    method: Any,
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    steps: int,
    examples: Any,
    tolerances: Any,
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

    Raises:
        NoOptimum: if a training set has no optimum that can be certified.
    """
    require_host("decomposition")
    families, steps = _families(source), count("steps", steps, 0)
    tolerances, seeds = listed("tolerances", tolerances)[::-1], count("seeds", seeds, 1, MAX_SEEDS)
    sizes = listed("examples", examples)
    for family in families.values():
        sizes = np.array([family._checked_size(size) for size in sizes.tolist()])
    is_by_family = isinstance(x0, Mapping) and set(x0) == set(families)
    starts: Any = x0 if is_by_family else dict.fromkeys(families, x0)
    trials = [Trials(family, starts[label], key, seeds) for label, family in families.items()]

    shape = (seeds, len(families), len(sizes), len(tolerances))
    require_room(shape)
    optimal, risk, reached = np.zeros(shape), np.zeros(shape), np.zeros(shape, bool)
    for row, column in progress_bar(list(np.ndindex(shape[1:3])), progress):
        found = _measure(trials[row], method, int(sizes[column]), tolerances, steps)
        optimal[:, row, column], risk[:, row, column] = found[0][:, None], found[1]
        reached[:, row, column] = found[2]

    limits = [(own.source.bayes_risk, own.source._least_risk(own.example_start)) for own in trials]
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

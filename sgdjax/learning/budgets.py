"""`tradeoff`: which method, on how many examples, gives the least risk for a budget."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..base.settings import MAX_STEPS, count
from ..base.tables import Table
from ..base.trees import PyTree
from ..methods.base import Method
from ..problems.base import Problem
from ..problems.facts import NoOptimum
from .arguments import listed, progress_bar, require_host
from .clock import Clock
from .contenders import five_methods
from .samples import MAX_SEEDS, Samples, counted, require_room, with_interval
from .sources import Source, checked_source
from .trials import Trials, iterates_at, method_for


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tradeoff(Samples):
    """What each budget buys, from `tradeoff`.

    `result["risk"]` is the expected risk as seeds × methods × examples × budgets, and
    `result["excess"]` the same above the best possible risk, or NaN if that is unknown.

    Attributes:
        methods: their names.
        examples: the training set sizes, in increasing order.
        budgets: in increasing order.
        unit: of the budgets, "gradients" or "seconds".
        steps: methods × examples × budgets, the steps that each budget pays for.
        best: for each budget, the method's name and the size with the least mean risk.
        small_scale_from: the least budget from which examples, not time, are the limit: from
            there on, the best choice beats the exact optimum of half of all the examples.
            Smaller budgets are large-scale. It is infinite if all are, and None without optima.
    """

    methods: tuple[str, ...]
    examples: np.ndarray
    budgets: np.ndarray
    unit: str
    steps: np.ndarray
    # The mean risks of the exact optima of half of the examples and of all of them.
    _optima: tuple[float, float] | None
    _bayes_risk: float | None
    _caveats: tuple[str, ...]

    def _winners(self) -> tuple[np.ndarray, np.ndarray]:
        means = self.mean("risk")
        first = means.reshape(-1, len(self.budgets)).argmin(axis=0)
        return np.divmod(first, len(self.examples))

    @property
    def best(self) -> list[tuple[str, int]]:
        pairs = zip(*self._winners(), strict=True)
        return [(self.methods[method], int(self.examples[size])) for method, size in pairs]

    @property
    def small_scale_from(self) -> float | None:
        if self._optima is None:
            return None
        is_behind = self.mean("risk").min(axis=(0, 1)) > self._optima[0]
        last = np.flatnonzero(np.append(True, is_behind))[-1]
        return float(np.append(self.budgets, np.inf)[last])

    def _notes(self, measure: str) -> list[str]:
        notes = [f"Under each method is its least mean {measure} over the training set sizes."]
        if self._optima is None:
            notes.append("The scale is unknown, since the training sets have no certified optimum.")
        else:
            half, whole = np.array(self._optima) - (self._bayes_risk or 0)
            notes.append(
                f"The exact optimum of all {self.examples[-1]:,} examples gives {whole:.4g}, and "
                f"that of half of them {half:.4g}. Where the best choice beats the latter, the "
                "problem is small-scale: examples are the limit. Elsewhere time is."
            )
        if self.unit == "gradients":
            notes.append("A count of gradients leaves out the matrix work of second-order methods.")
        lost = np.isinf(self["risk"]).sum(axis=(0, 2))[:, -1]
        notes += [
            f"{name} diverged in {runs:,} runs, which count as infinite."
            for name, runs in zip(self.methods, lost, strict=True)
            if runs
        ]
        return [*notes, *self._caveats]

    def table(self) -> Table:
        """For each budget: the best choice with its 95% interval, and every method's best."""
        measure = "risk" if self._bayes_risk is None else "excess"
        means, turn = self.mean(measure), self.small_scale_from
        figures = with_interval(means, *self.interval(measure))
        rows = [
            [
                int(budget) if self.unit == "gradients" else budget,
                None if turn is None else "small" if budget >= turn else "large",
                self.methods[method],
                self.examples[size],
                figures[method, size, at],
                *means[:, :, at].min(axis=1),
            ]
            for at, (budget, method, size) in enumerate(
                zip(self.budgets, *self._winners(), strict=True)
            )
        ]
        columns = [self.unit, "scale", "best", "examples", measure, *self.methods]
        title = f"What a budget buys: means over {counted(len(self['risk']), 'seed')}"
        return Table(columns, rows, title, self._notes(measure))


def _steps_for_gradients(problem: Problem, method: Method, budgets: np.ndarray) -> np.ndarray:
    """The most steps that stay within each budget, by bisection."""
    beyond = 1
    while beyond <= MAX_STEPS and method.gradient_count(problem, beyond) <= budgets[-1]:
        beyond *= 2
    steps = np.zeros(len(budgets), np.int64)
    for stride in beyond >> np.arange(beyond.bit_length()):
        steps += stride * (method.gradient_count(problem, steps + stride) <= budgets)
    return steps


def _planned(
    trials: Trials, key: jax.Array, method: Any, examples: int, budgets: np.ndarray, unit: str
) -> tuple[Method, np.ndarray]:
    problem = trials.training_set(examples)
    method = method_for(problem, method)
    if unit == "gradients":
        steps = _steps_for_gradients(problem, method, budgets)
    else:
        steps = Clock(problem, method, trials.start, key, "auto").steps_within(budgets)
    if steps[-1] > MAX_STEPS:
        raise ValueError(
            f"budgets has {budgets[-1]:g} {unit}, which is more than the limit of {MAX_STEPS:,} "
            f"steps of {method!r}; lower it."
        )
    return method, steps.astype(np.int32)


def _optimal_risk(trials: Trials, examples: int) -> float:
    risks = np.zeros(len(trials.key_bits))
    for chunk in trials.chunks(examples, 1):
        risks[chunk.seeds] = trials.optimal_risks(chunk, chunk.minimisers())
    return float(risks.mean())


def tradeoff(
    source: Source,
    methods: Mapping[str, Any] | None = None,
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    examples: Any,
    budgets: Any,
    unit: str = "gradients",
    seeds: int = 32,
    progress: bool = True,
) -> Tradeoff:
    """For each budget, find the method and the number of examples with the least expected risk.

    Every seed draws a training set of each size in `examples`, the largest being all that can be
    had, and every method runs on it until the budget is spent.

    Args:
        source: a population or a `HeldOut`.
        methods: `{name: method}`, where a method may be a function that builds one from a
            training problem; that is called once for each size. By default GD, 2GD, SGD, 2SGD
            and ASGD, with gains from the constants of the problem, found outside the budget.
        unit: "gradients" of single examples, or "seconds" of one compiled run on this machine.
    """
    require_host("tradeoff")
    source, budgets = checked_source("source", source), listed("budgets", budgets)
    sizes = [source._checked_size(size) for size in listed("examples", examples).tolist()]
    if unit not in ("gradients", "seconds"):
        raise ValueError(f"unit={unit!r} is unknown; use 'gradients' or 'seconds'.")
    if methods is not None and not (isinstance(methods, Mapping) and methods):
        raise ValueError(f"methods={methods!r} names no method; pass {{name: method}}.")
    trials = Trials(source, x0, key, count("seeds", seeds, maximum=MAX_SEEDS))
    methods = five_methods(trials.training_set(sizes[-1])) if methods is None else methods
    shape = (len(trials.key_bits), len(methods), len(sizes), len(budgets))
    require_room(shape)
    plans = [
        [_planned(trials, key, method, size, budgets, unit) for method in methods.values()]
        for size in sizes
    ]

    risk = np.zeros(shape)
    for column in progress_bar(list(range(len(sizes))), progress):
        for chunk in trials.chunks(sizes[column], len(budgets)):
            for row, (method, stops) in enumerate(plans[column]):
                found = iterates_at(chunk.runs, method, stops)
                risk[chunk.seeds, row, column] = trials.risks(chunk, found)
    try:
        optima = _optimal_risk(trials, max(sizes[-1] // 2, 1)), _optimal_risk(trials, sizes[-1])
    except NoOptimum:
        optima = None

    bayes = source.bayes_risk
    return Tradeoff(
        {"risk": risk, "excess": risk - (np.nan if bayes is None else bayes)},
        tuple(map(str, methods)),
        np.array(sizes),
        budgets,
        unit,
        np.array([[stops for _, stops in plan] for plan in plans], np.int64).swapaxes(0, 1),
        optima,
        bayes,
        source._caveats,
    )

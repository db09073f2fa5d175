"""`compare`: several methods at equal cost, on shared random numbers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from ..base import hashing
from ..base.errors import named
from ..base.settings import count, number
from ..base.trees import PyTree
from ..core.arguments import MethodLike, MetricsLike, Steps
from ..engines.devices import Devices
from ..methods.base import Method
from ..problems.base import Problem
from ..studies.monte_carlo import MAX_SEEDS
from .budget import checked_budget
from .comparison import Comparison
from .conditions import Conditions, Maximise, checked_goals
from .grid import Factory, Grid, GridLike, checked_grid, methods_of, with_batch_size
from .sweep import Sweep

# No seed has this number, so keys derived from it are not those of any compared run.
_TUNING_BRANCH = 2**32 - 1


def _grids(methods: Mapping[str, Any], tune: Any) -> dict[str, Grid]:
    """The grid of each method that is given as a factory."""
    factories = [
        name for name, each in methods.items() if callable(each) and not isinstance(each, Method)
    ]
    given = tune if isinstance(tune, Mapping) else dict.fromkeys(factories, tune)
    if tune is not None and (not factories or set(given) - set(factories)):
        raise ValueError(
            f"tune={tune!r:.60} does not fit the factories among the methods "
            f"({', '.join(factories) or 'none'}); pass factories such as SGD or optax.adam, and "
            "tune=values or tune={'name': grid}."
        )
    for name in factories:
        if given.get(name) is None:
            raise ValueError(
                f"methods[{name!r}] is a factory without a grid; call it with its settings, or "
                "pass the values to try: tune=[0.001, 0.01, 0.1]."
            )
    return {name: checked_grid(f"tune[{name!r}]", given[name], methods[name]) for name in factories}


def _check_names(methods: Any, baseline: Any) -> None:
    is_named = isinstance(methods, Mapping) and all(isinstance(name, str) for name in methods)
    if not is_named or len(methods) < 2:
        raise ValueError(
            f"methods={methods!r:.60} is not a dict of two or more named methods; pass "
            "{'SGD': SGD(0.1), 'Adam': optax.adam(0.01)}."
        )
    if baseline is not None and baseline not in list(methods):
        raise ValueError(
            f"{named('baseline', repr(baseline))} is unknown; use one of {', '.join(methods)}."
        )


def compare(
    problem: Problem,
    methods: Mapping[str, MethodLike | Factory],
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    steps: int | None = None,
    gradients: int | None = None,
    at: Steps | None = None,
    metrics: MetricsLike = None,
    seeds: int = 256,
    tune: GridLike | None = None,
    tuning_seeds: int = 16,
    tune_by: MetricsLike = None,
    maximise: Maximise = False,
    batch_size: int | None = None,
    baseline: str | None = None,
    confidence: float = 0.95,
    backend: str = "auto",
    devices: Devices = None,
    progress: bool = True,
) -> Comparison:
    """Run named methods on the same seeds, and test their differences seed by seed.

    Each method's study is the one that `monte_carlo` gives for `key`, so methods with the same
    sampler see the same rows from the same starts.

    Args:
        methods: `{name: method}`. In place of a method, a factory such as `SGD` or `optax.adam`
            is first tuned by a `sweep`, with the same budget and on seeds of its own.
        steps, gradients: the budget, of which you give one. With `gradients`, each method takes
            as many steps as that number of single-example gradients pays for.
        at: where to record, in the budget's unit. The end is always recorded.
        metrics: as for `run`. The first is compared at the end. By default it is the gap, or
            the objective where the optimum is unknown.
        tune: the values to try for every factory's first argument, or `{name: grid}` with a
            grid as for `sweep`.
        tune_by: the metric that picks the settings, if not the one compared: the name of one of
            `metrics`, or another. Tuning by the data that judges flatters every method.
        maximise: True if higher is better for your own metrics, as for an accuracy. If one that
            tunes and one that judges differ in this, name the one to maximise.
        batch_size: for every method that would draw one example a step.
        baseline: the method to set the others against. By default all pairs are tested.
        confidence: the chance that all the intervals hold together.

    Returns:
        A `Comparison`.

    Examples:
        >>> methods = {"SGD": sj.SGD, "SAGA": sj.SAGA}
        >>> sj.compare(problem, methods, key=key, gradients=10_000, tune=[0.001, 0.01]).ranking
        ['SAGA', 'SGD']
    """
    _check_names(methods, baseline)
    hashing.bits_of_key(key)
    budget, grids = checked_budget(steps, gradients), _grids(methods, tune)
    if tune_by is not None and not grids:
        raise ValueError("tune_by has nothing to tune; pass factories such as SGD, and tune=.")
    confidence = float(number("confidence", confidence, positive=True, below=1))
    seeds = count("seeds", seeds, minimum=2, maximum=MAX_SEEDS)
    tuning_seeds = count("tuning_seeds", tuning_seeds, maximum=MAX_SEEDS)
    options = {"key": key, "seeds": seeds, "backend": backend, "devices": devices}
    conditions = Conditions(problem, x0, budget, at, metrics, options | {"progress": progress})
    apart = {"key": jax.random.fold_in(key, _TUNING_BRANCH), "seeds": tuning_seeds}
    tuning = dataclasses.replace(conditions, options=conditions.options | apart)
    if not (tune_by is None or (isinstance(tune_by, str) and tune_by in conditions.names)):
        tuning = dataclasses.replace(tuning, metrics=tune_by)
    tuner, own = tune_by if isinstance(tune_by, str) else tuning.names[0], tuning.own_names
    goal, tuning_goal = checked_goals(
        [conditions.names[0], tuner], maximise, conditions.own_names + own
    )
    # The start shows whether the user's own metric is read the right way up.
    tuning = dataclasses.replace(tuning, at=[0] * (tuner in own) + [budget.amount])
    candidates = {
        name: methods_of(problem, each, grids[name], batch_size)
        if name in grids and callable(each)
        else [with_batch_size(problem, each, batch_size)]
        for name, each in methods.items()
    }
    # Whatever the budget cannot pay for is refused now, not after the others were tuned.
    for listed in candidates.values():
        budget.plan(problem, listed[0], at)

    chosen, sweeps = {name: listed[0] for name, listed in candidates.items()}, {}
    for name, grid in grids.items():
        studies = tuning.run(candidates[name], tuning_goal, "tuning")
        sweeps[name] = Sweep(grid, tuple(studies), tuner, tuning_goal.maximise, budget)
        try:
            chosen[name] = sweeps[name].best_method
        except ValueError as error:
            raise ValueError(f"tune does not suit {name!r}: {error}") from None
    studies = conditions.run(list(chosen.values()), goal, "compare")
    named = dict(zip(chosen, studies, strict=True))
    return Comparison(named, sweeps, goal.metric, goal.maximise, baseline, confidence, budget)

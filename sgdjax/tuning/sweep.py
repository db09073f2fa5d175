"""`sweep`: one method over a grid of settings."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..base.tables import Table, Tabular
from ..base.trees import PyTree
from ..core.arguments import MetricsLike, Steps
from ..engines.devices import Devices
from ..methods.base import Method
from ..problems.base import Problem
from ..studies.frames import labelled_frame
from ..studies.statistics import hall_interval
from ..studies.study import Study
from .budget import Budget, checked_budget
from .conditions import LAST, Conditions, Goal, Maximise, Score, checked_goals, score_of
from .grid import (
    Factory,
    Grid,
    GridLike,
    checked_grid,
    edges,
    in_words,
    methods_of,
    settings_of,
    shown,
)

if TYPE_CHECKING:
    from pandas import DataFrame

_ROWS = 40


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep(Tabular):
    """A study for every setting of a grid, from `sweep`.

    Attributes:
        grid: the values of each keyword.
        studies: one for each of `settings`.
        metric: the metric whose final mean ranks the settings.
        maximise: whether higher is better.
    """

    grid: Grid
    studies: tuple[Study, ...]
    metric: str
    maximise: bool
    _budget: Budget
    _scores: list[Score] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_scores", [score_of(each, self._goal) for each in self.studies])

    @property
    def _goal(self) -> Goal:
        return Goal(self.metric, self.maximise)

    @property
    def settings(self) -> list[dict[str, Any]]:
        """Every combination of the grid, the last keyword changing fastest."""
        return settings_of(self.grid)

    def mean(self, name: str | None = None) -> np.ndarray:
        """A metric's final mean, with an axis for each keyword.

        It is infinite if a seed diverged, and negative then if the metric is maximised. Where
        rare paths carry a mean and the problem has an exact one, that takes its place.
        """
        scores = self._scores
        if name not in (None, self.metric):
            scores = [score_of(each, Goal(str(name), False)) for each in self.studies]
        means = [score.mean for score in scores]
        return np.reshape(means, [len(values) for values in self.grid.values()])

    @functools.cached_property
    def _best_index(self) -> int:
        means, settings = self._goal.sign * self.mean().ravel(), self.settings
        if not np.isfinite(means).any():
            raise ValueError(
                f"every setting of the grid ended with a {self.metric} that is not finite, so "
                "none is best; add smaller steps, or standardise the features."
            )
        tied = np.flatnonzero(means == means.min()).tolist()
        return min(tied, key=lambda index: len(edges(self.grid, settings[index])))

    @property
    def best(self) -> dict[str, Any]:
        """The setting with the best final mean. Raises `ValueError` if none has a finite one."""
        return self.settings[self._best_index]

    @property
    def best_study(self) -> Study:
        """The study of `best`. Its mean is optimistic, having been picked on these seeds."""
        return self.studies[self._best_index]

    @property
    def best_method(self) -> Method:
        return self.best_study.required_setup().method

    @property
    def on_edge(self) -> tuple[str, ...]:
        """The keywords for which `best` is at an end of the grid, so that better may lie beyond."""
        return tuple(edges(self.grid, self.best))

    def _edge_notes(self) -> list[str]:
        return [
            f"The best {name} is the {side} on the grid; a better one may lie beyond it."
            for name, side in edges(self.grid, self.best).items()
        ]

    def table(self) -> Table:
        """A row for each setting, or for the best 40 of a larger grid."""
        means, settings, seeds = self.mean().ravel(), self.settings, self.studies[0].seeds
        best = self._best_index if np.isfinite(means).any() else None
        rows, warned = [], {}
        for index in np.sort(np.argsort(self._goal.sign * means, kind="stable")[:_ROWS]):
            study, score = self.studies[index], self._scores[index]
            lost, unstable = int(study.diverged.sum()), study._instability()
            remarks = {
                "best": index == best,
                f"{lost:,} diverged": lost,
                "exact": score.is_exact,
                "unstable": unstable,
                "in doubt": score.is_doubtful and not unstable,
                "below resolution": score.is_unresolved,
            }
            interval = hall_interval(score.seeds)
            low, high = (
                interval if np.isfinite(interval).all() and not score.is_exact else (None, None)
            )
            remark = ", ".join(text for text, applies in remarks.items() if applies)
            rows.append([*map(shown, settings[index].values()), means[index], low, high, remark])
            if warnings := study._warnings(self.metric, LAST):
                warned[index] = f"At {in_words(settings[index])}: {' '.join(warnings)}"
        if best is None:
            notes = ["No setting has a finite mean; add smaller steps."]
        else:
            notes = [f"Best: {in_words(self.best)}.", *self._edge_notes()]
        if warned:
            notes.append(
                warned[
                    min(warned, key=lambda index: (index != best, self._goal.sign * means[index]))
                ]
            )
        if any(score.is_exact for score in self._scores):
            notes.append("Exact: rare paths carry that mean, so it is computed and not sampled.")
        if len(rows) < len(means):
            notes.append(f"The best {len(rows)} of the {len(means):,} settings are shown.")
        title = f"Mean {self.metric} after {self._budget}, {seeds:,} seed{'s' * (seeds != 1)}"
        return Table([*self.grid, self.metric, "95% low", "95% high", ""], rows, title, notes)

    def to_dataframe(self) -> "DataFrame":
        """Every study's DataFrame in one, after a column for each keyword."""
        labels = [{name: shown(value) for name, value in each.items()} for each in self.settings]
        return labelled_frame(labels, [study.to_dataframe() for study in self.studies])


def sweep(
    problem: Problem,
    make_method: Factory,
    x0: PyTree | None = None,
    *,
    grid: GridLike,
    key: jax.Array,
    steps: int | None = None,
    gradients: int | None = None,
    at: Steps | None = None,
    metrics: MetricsLike = None,
    seeds: int = 256,
    maximise: Maximise = False,
    batch_size: int | None = None,
    backend: str = "auto",
    devices: Devices = None,
    progress: bool = True,
) -> Sweep:
    """`monte_carlo` for every setting of a grid, on the same seeds, compiled once.

    Floats share one compilation. Each batch size, sampler, integer or flag takes its own, and
    so does a number that the factory hides in a closure, such as an optax schedule given to `SGD`.

    Args:
        make_method: builds a method or an optax transformation from keywords: `SGD`,
            `optax.adam`, or a function of your own.
        grid: `{keyword: values}`, of which every combination is run, or just the values of the
            factory's first argument.
        steps, gradients: the budget, of which you give one. With `gradients`, each setting takes
            as many steps as that number of single-example gradients pays for.
        at: where to record, in the budget's unit. The end is always recorded.
        metrics: as for `run`. The first ranks the settings. By default it is the gap, or the
            objective where the optimum is unknown.
        maximise: True if higher is better, as for an accuracy.
        batch_size: for methods that would draw one example a step.

    Returns:
        A `Sweep`.

    Examples:
        >>> sj.sweep(problem, sj.SGD, grid=[0.0001, 0.01, 1.0], key=key, steps=1000).best
        {'step_size': 0.01}
    """
    budget, axes = checked_budget(steps, gradients), checked_grid("grid", grid, make_method)
    options = {"key": key, "seeds": seeds, "backend": backend, "devices": devices}
    conditions = Conditions(problem, x0, budget, at, metrics, options | {"progress": progress})
    (goal,) = checked_goals(conditions.names[:1], maximise, conditions.own_names)
    studies = conditions.run(methods_of(problem, make_method, axes, batch_size), goal, "sweep")
    return Sweep(axes, tuple(studies), goal.metric, goal.maximise, budget)

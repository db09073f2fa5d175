"""What sweeps and comparisons share: many methods, each run as a study and given one score."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..base.immutable import Immutable
from ..base.precision import is_tracing
from ..base.settings import count
from ..base.trees import PyTree
from ..core.arguments import MetricsLike, Steps
from ..core.loop import checked_start, example_start
from ..core.metrics import own_names, recorded_steps, resolve_metrics
from ..engines.base import Job
from ..engines.memory import bytes_of, require_memory
from ..methods.base import Method
from ..problems.base import Problem
from ..studies.monte_carlo import MAX_SEEDS, studies_side_by_side
from ..studies.rare_paths import has_infinite_noise
from ..studies.study import Study
from .budget import Budget
from .side_by_side import runs_together

_QUIET_SECONDS = 2.0
LAST = slice(-1, None)


Maximise = bool | str | Collection[str]


def ranking_metric(defaults: Collection[str]) -> str:
    """The perceptron records its error by default, since its objective says nothing."""
    return next(name for name in ("gap", "error", "objective") if name in defaults)


@dataclasses.dataclass(frozen=True)
class Goal:
    """The metric that ranks the methods, and which way."""

    metric: str
    maximise: bool

    @property
    def sign(self) -> int:
        """Times this, lower is better."""
        return -1 if self.maximise else 1


@dataclasses.dataclass(frozen=True)
class Conditions:
    """Everything but the method. `options` go to `monte_carlo` as they are."""

    problem: Problem
    x0: PyTree | None
    budget: Budget
    at: Steps | None
    metrics: MetricsLike
    options: dict[str, Any]

    def __post_init__(self) -> None:
        if is_tracing():
            raise TypeError(
                "sweep and compare cannot run under jit, vmap or grad; use monte_carlo there."
            )

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The metrics to record. The first ranks the methods."""
        names = resolve_metrics(self.problem, example_start(self.x0), self.metrics).names
        if self.metrics is None:
            return (ranking_metric(names),)
        if not names:
            raise ValueError("metrics is empty, but its first entry ranks the methods; name one.")
        return names

    @property
    def own_names(self) -> tuple[str, ...]:
        return own_names(self.problem, self.metrics)

    def _require_memory(
        self, methods: Sequence[Method], plan: dict[str, Any], metrics: MetricsLike
    ) -> None:
        """Every study is kept, with its iterates and its metrics."""
        seeds = count("seeds", self.options["seeds"], maximum=MAX_SEEDS)
        job = Job(self.problem, methods[0], checked_start(self.x0), self.options["key"], seeds)
        sizes = job.metric_sizes(resolve_metrics(self.problem, example_start(self.x0), metrics))
        recorded = 8 * sum(sizes) * len(recorded_steps(**plan))
        needed = len(methods) * seeds * (bytes_of(job.outline.parameters) + recorded)
        subject = f"{len(methods):,} studies of {seeds:,} seeds"
        require_memory(needed, subject, "use fewer settings, seeds or steps in `at`")

    def run(self, methods: Sequence[Method], goal: Goal, label: str) -> list[Study]:
        from tqdm import tqdm

        plans = [self.budget.plan(self.problem, method, self.at) for method in methods]
        metrics, studies = self.names if self.metrics is None else self.metrics, []
        self._require_memory(methods, plans[0], metrics)
        quiet = {"delay": _QUIET_SECONDS, "leave": False, "disable": not self.options["progress"]}
        with tqdm(desc=label, total=len(methods), unit="study", **quiet) as bar:
            for indices in runs_together(self.problem, methods, plans, self.options):
                options: dict[str, Any] = plans[indices[0]] | self.options | {"metrics": metrics}
                chosen = [methods[index] for index in indices]
                studies += studies_side_by_side(self.problem, chosen, self.x0, **options)
                if studies[0].values[goal.metric].ndim != 2:
                    raise ValueError(
                        f"metrics starts with {goal.metric!r}, which is an array, but the first "
                        "entry ranks the methods; put a single number first."
                    )
                bar.update(len(indices))
        if goal.metric in self.own_names and studies[0].steps[0] == 0:
            _question_direction(goal, studies)
        return studies


def _question_direction(goal: Goal, studies: list[Study]) -> None:
    """Training improves most runs, so a metric that mostly worsens is being read upside down."""
    ends = np.array([study.mean(goal.metric)[[0, -1]] for study in studies])
    changes = goal.sign * np.diff(ends[np.isfinite(ends).all(axis=1)])
    if 2 * np.sum(changes > 0) > len(changes):
        went, way_out = ("fell", "leave it out of") if goal.maximise else ("rose", "pass")
        warnings.warn(
            f"{goal.metric!r} {went} in most runs, which counts as getting worse; if that is "
            f"progress, {way_out} maximise{'=True' * (not goal.maximise)}.",
            stacklevel=4,
        )


def checked_goals(ranking: Sequence[str], maximise: Maximise, own: Collection[str]) -> list[Goal]:
    """One for each of these metrics. Only the user's `own` can be ones to maximise."""
    if isinstance(maximise, bool | np.bool_):
        chosen = [name for name in ranking if name in own] or ranking[:1] if maximise else []
    else:
        chosen = (
            list(maximise)
            if np.iterable(maximise) and not isinstance(maximise, str)
            else [maximise]
        )
    for name in chosen:
        if name not in own:
            raise ValueError(
                f"maximise={maximise!r} asks for the highest {name!r}, which is not a function of "
                "your own among the metrics; every built-in one is better when lower."
            )
    return [Goal(name, name in chosen) for name in ranking]


@dataclasses.dataclass(frozen=True, eq=False)
class Score(Immutable):
    """How a study ended. Whatever is not a finite number counts as the worst score."""

    seeds: np.ndarray
    # The exact mean, if it takes the place of the seeds' own; otherwise NaN.
    exact: float
    # Whether the true mean may be far above the seeds' own, for all that is known.
    is_doubtful: bool
    is_unresolved: bool

    @property
    def is_exact(self) -> bool:
        return not np.isnan(self.exact)

    @property
    def values(self) -> np.ndarray:
        """A value for each seed, whose mean is the best estimate that there is."""
        return np.full(len(self.seeds), self.exact) if self.is_exact else self.seeds

    @property
    def mean(self) -> float:
        with np.errstate(over="ignore"):
            return float(self.exact if self.is_exact else self.seeds.mean())


def score_of(study: Study, goal: Goal, *, prefers_exact: bool = False) -> Score:
    metric = goal.metric
    last, rare = study._samples(metric)[:, -1], study._rare_paths(metric)
    is_blurred = (
        study._kind(metric) in ("gap", "distance_sq") and study.below_resolution(metric)[-1]
    )
    is_wanted = prefers_exact and not is_blurred and np.isfinite(last).all()
    exact, unstable = (
        float((rare.exact if is_wanted else rare.correction)[-1]),
        study._instability(),
    )
    is_sampled = bool(np.isnan(exact))
    is_unbounded = bool(unstable and unstable.lasts) or has_infinite_noise(study.setup)
    is_doubtful = is_sampled and bool(rare.in_doubt[-1] or is_unbounded)
    seeds = np.where(np.isfinite(last), last, goal.sign * np.inf)
    return Score(seeds, exact, is_doubtful, is_sampled and bool(is_blurred))

"""What sweeps and comparisons share: many methods, each run as a study and given one score."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.precision import is_tracing
from ..base.settings import count
from ..base.trees import PyTree
from ..core.arguments import MetricsLike, Steps
from ..core.loop import example_start
from ..core.metrics import recorded_steps, resolve_metrics
from ..engines.memory import bytes_of, require_memory
from ..methods.base import Method
from ..problems.base import Problem
from ..storage.fingerprints import state_outline
from ..studies.monte_carlo import MAX_SEEDS, monte_carlo
from ..studies.study import Study
from .budget import Budget

_QUIET_SECONDS = 2.0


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

    def scored(self) -> tuple[str, MetricsLike]:
        """The metric that ranks the methods, and the metrics to record."""
        names = resolve_metrics(self.problem, example_start(self.x0), self.metrics).names
        if self.metrics is None:
            # The perceptron records its error by default, since its objective says nothing.
            name = next(name for name in ("gap", "error", "objective") if name in names)
            return name, [name]
        if not names:
            raise ValueError("metrics is empty, but its first entry ranks the methods; name one.")
        return names[0], self.metrics

    def _require_memory(self, methods: Sequence[Method], plans: list[dict[str, Any]]) -> None:
        """Every study is kept, with its iterates and at least one metric."""
        seeds = count("seeds", self.options["seeds"], maximum=MAX_SEEDS)
        iterate = bytes_of(state_outline(self.problem, methods[0], self.x0).parameters)
        needed = len(methods) * seeds * (iterate + 8 * len(recorded_steps(**plans[0])))
        subject = f"{len(methods):,} studies of {seeds:,} seeds"
        require_memory(needed, subject, "use fewer settings, seeds or steps in `at`")

    def run(self, methods: Sequence[Method], label: str) -> tuple[str, list[Study]]:
        from tqdm import tqdm

        plans = [self.budget.plan(self.problem, method, self.at) for method in methods]
        self._require_memory(methods, plans)
        (metric, metrics), studies = self.scored(), []
        quiet = {"delay": _QUIET_SECONDS, "leave": False, "disable": not self.options["progress"]}
        with tqdm(desc=label, total=len(methods), unit="study", **quiet) as bar:
            for method, plan in zip(methods, plans, strict=True):
                options: dict[str, Any] = plan | self.options | {"metrics": metrics}
                studies.append(monte_carlo(self.problem, method, self.x0, **options))
                if studies[0][metric].ndim != 2:
                    raise ValueError(
                        f"metrics starts with {metric!r}, which is an array, but the first entry "
                        "ranks the methods; put a single number first."
                    )
                bar.update()
        return metric, studies


def final_values(study: Study, metric: str) -> np.ndarray:
    """Each seed's score. Whatever is not a finite number counts as the worst one."""
    values = study[metric][:, -1]
    return np.where(np.isfinite(values), values, np.inf)


def final_mean(study: Study, metric: str) -> float:
    with np.errstate(over="ignore"):
        return float(final_values(study, metric).mean())


def is_unresolved(study: Study, metric: str) -> bool:
    return metric in ("gap", "distance_sq") and bool(study.below_resolution(metric)[-1])

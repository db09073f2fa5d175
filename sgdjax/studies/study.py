"""The outcome of many seeds."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..base.precision import is_traced, working_dtype
from ..base.tables import Table, Tabular, plain_values
from ..base.trees import PyTree, coarsest_dtype
from ..core.loop import example_start, lookup
from ..methods.base import Method
from ..problems.base import Problem, assembled
from ..storage.archive import PathLike, writable_path
from ..storage.fingerprints import described, plain_array, run_fingerprints, versions
from ..theory.resolution import resolution
from .frames import long_frame
from .statistics import hall_interval
from .summary import stability_warnings, study_table


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """What a study ran, kept so that checks can build bounds and replay the same paths."""

    problem: Problem
    method: Method
    x0: Any
    steps: int
    x64: bool = dataclasses.field(default_factory=lambda: working_dtype() == np.float64)
    # Of several processes that ran one study together, only one writes files.
    is_writer: bool = True
    # A replay is as quiet as the run was.
    progress: bool = True

    def settings(self) -> dict[str, Any]:
        with jax.enable_x64(self.x64):
            fingerprints = run_fingerprints(self.problem, self.method, self.x0)
        return {
            "problem": described(self.problem),
            "method": described(self.method),
            "steps": self.steps,
            "x64": self.x64,
            "fingerprints": fingerprints,
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Saved:
    """What a file knows about a study in place of its `Setup`."""

    settings: dict[str, Any]
    counts: np.ndarray | None


def study_settings(
    setup: Setup | None, key: Any, seeds: int, metrics: Iterable[str], backend: str
) -> dict[str, Any]:
    return ({} if setup is None else setup.settings()) | {
        "seeds": seeds,
        "key": {"impl": str(jax.random.key_impl(key)), "data": plain_array(key).tolist()},
        "metrics": list(metrics),
        "backend": backend,
        "versions": versions(),
    }


class Study(Tabular, eqx.Module):
    """Many independent runs, from `monte_carlo`.

    Attributes:
        steps: the recorded steps.
        x: the last iterates, one row a seed.
        diverged: for each seed, whether its iterate or objective stopped being finite. From then
            on its metrics are +inf, and so is their mean: no seed is ever dropped.
        diverged_at: the recorded step at which each seed was first seen to diverge, or -1.
        backend: "fused" or "general".
        resumed_from: the step at which a checkpoint was picked up, or 0.
    """

    values: dict[str, Any]
    moving: PyTree
    frozen: Any
    diverged_at: Any
    key: jax.Array
    recorded: tuple[int, ...] = eqx.field(static=True)
    backend: str = eqx.field(static=True)
    setup: Setup | None = eqx.field(static=True)
    resumed_from: int = eqx.field(static=True, default=0)
    saved: Saved | None = eqx.field(static=True, default=None)

    @property
    def steps(self) -> np.ndarray:
        return np.array(self.recorded)

    @property
    def seeds(self) -> int:
        return len(self.diverged_at)

    @property
    def x(self) -> PyTree:
        return assembled(self.moving, self.frozen)

    @property
    def diverged(self) -> Any:
        return self.diverged_at >= 0

    @property
    def gradient_counts(self) -> np.ndarray:
        """How many single-example gradients one seed had used at each of `steps`."""
        if self.saved is not None and self.saved.counts is not None:
            return self.saved.counts
        setup = self.required_setup()
        return setup.method.gradient_count(setup.problem, self.steps)

    def _known_counts(self) -> np.ndarray | None:
        is_known = self.setup is not None or (self.saved and self.saved.counts is not None)
        return self.gradient_counts if is_known else None

    @property
    def settings(self) -> dict[str, Any]:
        """What was run, as plain values: the key, fingerprints of the data and code, versions."""
        if self.saved is not None:
            return copy.deepcopy(self.saved.settings)
        own = study_settings(self.setup, self.key, self.seeds, self.values, self.backend)
        return {"steps": max(self.recorded)} | own

    def required_setup(self) -> Setup:
        if self.setup is None and self.saved is not None:
            raise ValueError(
                "this study was read from a file, which does not hold the problem and the method; "
                "pass them too: load_study(path, problem, method, x0)."
            )
        if self.setup is None:
            raise ValueError(
                "this study does not hold its problem and method, which theory needs as plain "
                "numbers; build them and x0 outside jit, and close over them."
            )
        return self.setup

    def __getitem__(self, name: str) -> Any:
        """The metric for every seed (rows) at every recorded step (columns)."""
        values = lookup(self.values, name)
        return values if is_traced(values) else np.asarray(values, np.float64)

    def mean(self, name: str) -> Any:
        """The estimate of the metric's expectation at each of `steps`."""
        with np.errstate(over="ignore"):
            return self[name].mean(axis=0)

    def interval(self, name: str, confidence: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """A pointwise, approximate confidence interval (low, high) for `mean`, aware of skew."""
        return hall_interval(self[name], confidence)

    def below_resolution(self, name: str = "gap") -> np.ndarray:
        """The steps at which the mean is so small that it may reflect rounding, not the method."""
        setup, dtype = self.required_setup(), coarsest_dtype(self.moving)
        floor = resolution(setup.problem, setup.method, example_start(setup.x0), self.steps, dtype)
        return self.mean(name) < floor.typical(name)

    def table(self) -> Table:
        """The means at about ten of the recorded steps."""
        return study_table(self)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each seed and step, and a column for each metric."""
        values = {name: self[name] for name in self.values}
        return long_frame(self.steps, np.asarray(self.diverged_at), values)

    def to_dict(self) -> dict[str, Any]:
        """The settings, means and 95% intervals for JSON, with None for what is not finite."""
        metrics = {}
        for name in self.values:
            low, high = self.interval(name)
            metrics[name] = {"mean": self.mean(name), "low": low, "high": high}
        found = {
            "settings": self.settings,
            "steps": self.steps,
            "gradient_counts": self._known_counts(),
            "metrics": metrics,
            "diverged_seeds": self.diverged.sum(),
            "warnings": stability_warnings(self),
        }
        return plain_values(found)

    def save(self, path: PathLike) -> None:
        """Write one file for `load_study`. An older file is replaced only by a complete one."""
        from .saving import packed

        if self.setup is None or self.setup.is_writer:
            packed(self, self.settings).write(writable_path("path", path))

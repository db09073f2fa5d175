"""The outcome of many seeds."""

import copy
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from ..base.immutable import Immutable
from ..base.precision import is_traced
from ..base.tables import Table, Tabular, plain_values
from ..base.trees import PyTree, coarsest_dtype
from ..core.loop import example_start, lookup
from ..problems.base import assembled
from ..storage.archive import Archive, PathLike, writable_path
from ..storage.fingerprints import described
from ..theory.exact import stability
from ..theory.resolution import resolution
from .frames import long_frame
from .setup import Saved, Setup, study_settings
from .statistics import hall_interval
from .summary import means_table

if TYPE_CHECKING:
    from pandas import DataFrame


class Study(Tabular, Immutable, eqx.Module):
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
    parameters: PyTree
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
        return assembled(self.parameters, self.frozen)

    @property
    def diverged(self) -> Any:
        return self.diverged_at >= 0

    @property
    def gradient_counts(self) -> np.ndarray:
        """How many single-example gradients one seed had used at each of `steps`."""
        if self.saved is not None and self.saved.counts is not None:
            return self.saved.counts.copy()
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

    def _samples(self, name: str) -> Any:
        values = lookup(self.values, name)
        return values if is_traced(values) else np.asarray(values, np.float64)

    def __getitem__(self, name: str) -> Any:
        """A copy of the metric for every seed (rows) at every recorded step (columns)."""
        return self._samples(name).copy()

    def mean(self, name: str) -> Any:
        """The estimate of the metric's expectation at each of `steps`."""
        with np.errstate(over="ignore"):
            return self._samples(name).mean(axis=0)

    def interval(self, name: str, confidence: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """A pointwise, approximate confidence interval (low, high) for `mean`, aware of skew."""
        return hall_interval(self._samples(name), confidence)

    def below_resolution(self, name: str = "gap") -> np.ndarray:
        """The steps at which the mean is so small that it may reflect rounding, not the method."""
        setup, dtype = self.required_setup(), coarsest_dtype(self.parameters)
        floor = resolution(setup.problem, setup.method, example_start(setup.x0), self.steps, dtype)
        return self.mean(name) < floor.typical(name)

    def _warnings(self) -> list[str]:
        """Why the mean cannot be trusted, if the study ran above the largest stable step."""
        setup = self.setup
        return [] if setup is None else stability.warnings(setup.problem, setup.method, setup.steps)

    def _title(self) -> str:
        size = f"{self.seeds:,} seed{'s' * (self.seeds != 1)}, {self.backend} path"
        if self.setup is not None:
            return f"{described(self.setup.method)} on {described(self.setup.problem)}: {size}"
        saved = self.saved.settings if self.saved else {}
        return f"{saved['method']} on {saved['problem']}: {size}" if "method" in saved else size

    def table(self) -> Table:
        """The means at about ten of the recorded steps."""
        if is_traced((self.values, self.diverged_at)) or np.ndim(self.diverged_at) != 1:
            return Table((), (), f"A traced or batched study of {', '.join(self.values) or 'x'}")
        values = {name: self._samples(name) for name in self.values}
        notes = []
        if "gap" in values and self.setup is not None and self.below_resolution().any():
            first = self.steps[self.below_resolution()][0]
            notes.append(f"At step {first:,} the gap falls below what this precision resolves.")
        notes += self._warnings()
        if self.resumed_from:
            notes.append(f"Resumed from a checkpoint at step {self.resumed_from:,}.")
        return means_table(self._title(), self.steps, values, np.asarray(self.diverged_at), notes)

    def to_dataframe(self) -> "DataFrame":
        """A pandas DataFrame with a row for each seed and step, and a column for each metric."""
        values = {name: self._samples(name) for name in self.values}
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
            "warnings": self._warnings(),
        }
        return plain_values(found)

    def _archive(self, settings: dict[str, Any]) -> Archive:
        archive = Archive()
        archive.header = {
            "settings": settings,
            "resumed_from": self.resumed_from,
            "steps": archive.put("steps", self.steps.astype(np.int64)),
            "gradient_counts": archive.put("counts", self._known_counts()),
            "metrics": [
                [name, archive.put("metrics", self._samples(name))] for name in self.values
            ],
            "diverged_at": archive.put("diverged_at", np.asarray(self.diverged_at, np.int64)),
            "x": archive.put("x", self.x),
        }
        return archive

    def save(self, path: PathLike) -> None:
        """Write one file for `load_study`. An older file is replaced only by a complete one."""
        if self.setup is None or self.setup.is_writer:
            self._archive(self.settings).write(writable_path("path", path))

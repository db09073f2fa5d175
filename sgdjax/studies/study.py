"""The outcome of many seeds."""

import copy
import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from ..base.immutable import Immutable
from ..base.precision import is_traced
from ..base.settings import count
from ..base.tables import Table, Tabular, plain_values
from ..base.trees import PyTree, coarsest_dtype
from ..core.loop import example_start, lookup
from ..core.metrics import BUILT_IN, kind_of
from ..methods.averaged import unwrapped
from ..problems.base import assembled
from ..storage.archive import Archive, PathLike, writable_path
from ..storage.fingerprints import described
from ..theory.exact.stability import Instability, instability
from ..theory.resolution import resolution
from .frames import long_frame
from .rare_paths import RarePaths, has_infinite_noise, rare_paths
from .rate import Rate, fitted_rate
from .setup import Saved, Setup, study_settings
from .statistics import Interval, are_identical, hall_interval, quantile_interval, quantile_of
from .summary import means_table, single_numbers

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

    def model(self, seed: int) -> PyTree:
        """One seed's last x, with its state: a model to call, or the x to `predict` with.

        Examples:
            >>> problem.predict(study.model(0)).shape
            (569,)
        """
        seed = count("seed", seed, 0, self.seeds - 1)
        if not is_traced(self.diverged_at) and self.diverged[seed]:
            warnings.warn(f"Seed {seed} diverged.", RuntimeWarning, stacklevel=2)
        return jax.tree.map(
            lambda leaf: jax.numpy.asarray(leaf[seed]) if eqx.is_array(leaf) else leaf, self.x
        )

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

    def quantile(self, name: str, q: float | Sequence[float]) -> np.ndarray:
        """The value that a share `q` of the seeds stay below, at each of `steps`.

        A diverged seed counts as infinite. Several shares give a row each.

        Examples:
            >>> median, bad_luck = study.quantile("gap", [0.5, 0.99])
        """
        return quantile_of(self._samples(name), q)

    def _kind(self, name: str) -> str:
        return kind_of(name, self.setup.renamed if self.setup else ())

    def _rare_paths(self, name: str) -> RarePaths:
        floor = functools.partial(self._resolved_above, name)
        return rare_paths(self._kind(name), self._samples(name), self.steps, self.setup, floor)

    def _mean_interval(self, name: str, confidence: float = 0.95) -> Interval:
        low, high = hall_interval(self._samples(name), confidence)
        if high.ndim > 1:
            return low, high
        exact = self._rare_paths(name).correction
        return np.fmin(low, exact), np.fmax(high, exact)

    def interval(
        self, name: str, confidence: float = 0.95, *, quantile: float | None = None
    ) -> Interval:
        """A confidence interval (low, high) at each of `steps`, for the mean or for a quantile.

        A quantile's holds for any distribution. The mean's is approximate, and aware of skew.
        Where rare paths carry the mean it is widened to hold the exact one; if the problem has
        none, a `RuntimeWarning` says so.

        Examples:
            >>> low, high = study.interval("gap", quantile=0.9)
        """
        if quantile is not None:
            return quantile_interval(self._samples(name), quantile, confidence)
        if (rare := self._rare_paths(name)).unsettled.any():
            found = rare.warnings(name, self._samples(name), self.steps)
            warnings.warn(found[-1], RuntimeWarning, stacklevel=2)
        return self._mean_interval(name, confidence)

    def rate(
        self, name: str, start: int = 1, stop: int | None = None, *, confidence: float = 0.95
    ) -> Rate:
        """The slope of log mean against log step, with an interval from resampling the seeds.

        Args:
            start, stop: the first and last steps to fit. Those below resolution are left out.

        Examples:
            >>> rate = study.rate("gap", start=100)
            >>> rate.low <= rate.slope <= rate.high
            True
        """
        steps, mean = self.steps, self.mean(name)
        if mean.ndim != 1:
            raise ValueError(f"{name!r} is an array at each step; choose a single number.")
        last = steps[-1] if stop is None else count("stop", stop)
        fitted = (steps >= max(count("start", start, 0), 1)) & (steps <= last)
        if self.setup is not None and self._kind(name) in BUILT_IN:
            fitted &= ~self.below_resolution(name)
        if fitted.sum() < 2:
            raise ValueError(
                f"start={start} and stop={last} hold fewer than two recorded steps above "
                "resolution; widen the range, record more steps with at=, or turn x64 on."
            )
        if (is_unfit := fitted & ~(np.isfinite(mean) & (mean > 0))).any():
            raise ValueError(
                f"the mean {name} is {mean[is_unfit][0]:g} at step {steps[is_unfit][0]:,}, which "
                "has no finite logarithm; choose start and stop to leave it out."
            )
        if (is_missed := fitted & self._rare_paths(name).in_doubt).any():
            warnings.warn(
                f"Rare paths carry the mean {name} at step {steps[is_missed][0]:,}, so the true "
                "slope may lie outside its interval.",
                RuntimeWarning,
                stacklevel=2,
            )
        return fitted_rate(self._samples(name)[:, fitted], steps[fitted], confidence)

    def _resolved_above(self, name: str) -> np.ndarray:
        setup, dtype = self.required_setup(), coarsest_dtype(self.parameters)
        floor = resolution(setup.problem, setup.method, example_start(setup.x0), self.steps, dtype)
        return floor.typical(self._kind(name))

    def below_resolution(self, name: str = "gap") -> np.ndarray:
        """The steps at which the mean is so small that it may reflect rounding, not the method."""
        return self.mean(name) < self._resolved_above(name)

    def _instability(self) -> Instability | None:
        setup = self.setup
        return None if setup is None else instability(setup.problem, setup.method, setup.steps)

    def _warnings(self, name: str | None = None, at: slice = slice(None)) -> list[str]:
        """Why a mean cannot be trusted at some of the recorded steps; by default the first's."""
        found = [str(unstable)] if (unstable := self._instability()) else []
        if has_infinite_noise(self.setup):
            found.append(
                "The gradient noise has an infinite variance, so the expectation may be infinite "
                "whatever the seeds show; use quantiles."
            )
        if name := name or next(iter(single_numbers(self.values)), None):
            rare = self._rare_paths(name).at(at)
            found += rare.warnings(name, self._samples(name)[:, at], self.steps[at])
        may_differ = self.seeds > 1 and any(self.recorded) and not self.diverged.any()
        may_differ &= self.setup is None or self.setup.method.sampler is not None
        if may_differ and are_identical(jax.tree.leaves((self.parameters, self.values))):
            found.append(
                f"All {self.seeds:,} seeds are identical: either nothing in the run is random, or "
                "its randomness ignores the seed, as when a function closes over a fixed key."
            )
        return found

    def _title(self) -> str:
        size = f"{self.seeds:,} seed{'s' * (self.seeds != 1)}, {self.backend} path"
        if self.setup is not None:
            return f"{described(self.setup.method)} on {described(self.setup.problem)}: {size}"
        saved = self.saved.settings if self.saved else {}
        return f"{saved['method']} on {saved['problem']}: {size}" if "method" in saved else size

    def table(self, quantile: float | Sequence[float] = ()) -> Table:
        """The means at about ten of the recorded steps, and any quantiles of the first metric."""
        if is_traced((self.values, self.diverged_at)) or np.ndim(self.diverged_at) != 1:
            return Table((), (), f"A traced or batched study of {', '.join(self.values) or 'x'}")
        values = {name: self._samples(name) for name in self.values}
        notes = []
        if "gap" in values and self.setup is not None and self.below_resolution().any():
            first = self.steps[self.below_resolution()][0]
            notes.append(f"At step {first:,} the gap falls below what this precision resolves.")
        notes += self._warnings()
        is_projected = self.setup and getattr(unwrapped(self.setup.method)[0], "projection", None)
        if is_projected and {"gap", "distance_sq"} & set(values):
            notes.append(
                "Gaps and distances are measured from the problem's own optimum, which the "
                "projection may rule out."
            )
        if self.resumed_from:
            notes.append(f"Resumed from a checkpoint at step {self.resumed_from:,}.")
        lost, shares = np.asarray(self.diverged_at), np.atleast_1d(quantile).tolist()
        return means_table(
            self._title(), self.steps, values, lost, notes, self._mean_interval, shares
        )

    def to_dataframe(self) -> "DataFrame":
        """A pandas DataFrame with a row for each seed and step, and a column for each metric."""
        values = {name: self._samples(name) for name in self.values}
        return long_frame(self.steps, np.asarray(self.diverged_at), values)

    def to_dict(self) -> dict[str, Any]:
        """The settings, means and 95% intervals for JSON, with None for what is not finite."""
        metrics = {}
        for name in self.values:
            low, high = self._mean_interval(name)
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

"""`cost_to_reach`: run until a tolerance is met, and say what that cost."""

import contextlib
import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from ..base.settings import count
from ..base.tables import Table
from ..base.trees import PyTree
from ..core.loop import checked_method, checked_start, example_start
from ..core.metrics import RUNNING_GRADIENT, Metrics, checked_steps, resolve_metrics
from ..engines.base import Engine, Job
from ..engines.devices import Processes
from ..engines.memory import require_memory
from ..engines.pacing import Slicer
from ..engines.recording import record
from ..methods.base import Method
from ..problems.base import Problem
from ..problems.facts import NoOptimum
from ..problems.linear import Linear
from ..problems.optimum import optimum
from ..storage.fingerprints import described, state_outline
from ..studies.monte_carlo import start_engine
from .arguments import checking_steps, listed, require_host, require_resolved
from .clock import Clock
from .gaussian import Gaussian
from .samples import MAX_SEEDS, Samples


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Cost(Samples):
    """What it took to meet each tolerance, from `cost_to_reach`.

    `cost["steps"]`, `cost["gradients"]` and `cost["seconds"]` are seeds × tolerances. They are
    infinite where a seed never got there, and so is their `mean`: no seed is dropped.

    Attributes:
        tolerances: from the loosest to the tightest.
        reached: seeds × tolerances, whether the seed met it.
        diverged: for each seed, whether it blew up before it had met every tolerance.
        backend: "fused" or "general".
    """

    tolerances: np.ndarray
    diverged: np.ndarray
    backend: str
    _metric: str
    _title: str
    _limit: int
    _least: np.ndarray

    @property
    def reached(self) -> np.ndarray:
        return np.isfinite(self["steps"])

    def table(self) -> Table:
        """The mean costs, a row for each tolerance."""
        seeds, reached = len(self.diverged), self.reached.sum(axis=0)
        steps, gradients, seconds = map(self.mean, ("steps", "gradients", "seconds"))
        rows = [
            [f"{tolerance:.10g}", f"{reached[at]} of {seeds}"]
            + (
                [round(steps[at]), round(gradients[at]), seconds[at]]
                if reached[at] == seeds
                else [None] * 3
            )
            for at, tolerance in enumerate(self.tolerances)
        ]
        notes = ["Means over the seeds. Seconds are those of one run, without compiling or checks."]
        if reached[-1] < seeds:
            notes.append(
                f"A dash means that some seed was not there after {self._limit:,} steps; the least "
                f"{self._metric} of the worst seed was {self._least.max():.6g}."
            )
        if self.diverged.any():
            notes.append(f"{self.diverged.sum():,} of {seeds:,} seeds diverged.")
        columns = [f"{self._metric} ≤", "seeds there", "steps", "gradients", "seconds"]
        return Table(columns, rows, self._title, notes)


def _one_metric(problem: Problem, x0: PyTree | None, metric: Any) -> Metrics:
    chosen = resolve_metrics(problem, x0, metric)
    if metric is None or len(chosen.names) != 1 or RUNNING_GRADIENT in chosen.names:
        raise ValueError(
            f"metric={metric!r} is not one function of the current x; pass a name such as 'gap', "
            "or a function such as test.risk."
        )
    return chosen


def _least_possible(problem: Problem, x0: PyTree | None, chosen: Metrics) -> float | None:
    """What no x can go below, where that is known at little cost."""
    name = chosen.names[0]
    function = chosen.functions.open().get(name)
    owner: Any = problem if function is None else getattr(function, "__self__", None)
    name = name if function is None else getattr(function, "__name__", "")
    if isinstance(owner, Gaussian) and name in ("risk", "expected_risk", "excess_risk"):
        return owner._least_risk(x0) - (owner.bayes_risk or 0) * (name == "excess_risk")
    if isinstance(owner, Linear) and name == "objective":
        with contextlib.suppress(NoOptimum):
            return optimum(owner).value - optimum(owner).certificate
    owner = getattr(owner, "template", owner)
    is_mean = name in ("objective", "risk", "error", "expected_risk")
    return 0.0 if isinstance(owner, Linear) and is_mean else None


def _require_reachable(
    tolerance: float, problem: Problem, method: Method, x0: Any, chosen: Metrics
) -> None:
    name, start = chosen.names[0], example_start(x0)
    if name in ("gap", "distance_sq", "grad_norm_sq"):
        parameters = state_outline(problem, method, x0).parameters
        require_resolved(tolerance, name, problem, method, start, parameters)
    elif (least := _least_possible(problem, start, chosen)) is not None and tolerance < least:
        raise ValueError(
            f"tolerances has {tolerance:g}, which cannot be reached: no x has a {name} below "
            f"{least:.6g}; raise it."
        )


def _first_passages(
    engine: Engine, chosen: Metrics, tolerances: np.ndarray, at: np.ndarray, pace: Slicer
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps that meet each tolerance, who diverged, and each seed's least value."""
    seeds, name = len(engine.key_bits), chosen.names[0]
    steps, least = np.full((seeds, len(tolerances)), np.inf), np.full(seeds, np.inf)
    diverged, no_probe = np.zeros(seeds, bool), np.full(seeds, -1, np.int32)
    for previous, stop in itertools.pairwise([0, *at.tolist()]):
        for start, end in pace.slices(previous, stop):
            engine.advance(start, end, no_probe)
        found, finite = record(chosen, engine, stop)
        values = np.asarray(found[name], np.float64)
        if values.ndim != 1:
            raise ValueError(f"metric returned shape {values.shape[1:]}; it must be one number.")
        diverged |= np.isinf(steps[:, -1]) & ~(finite & np.isfinite(values))
        least = np.where(diverged, least, np.fmin(least, values))
        steps[np.isinf(steps) & (least[:, None] <= tolerances)] = stop
        if np.all(diverged | np.isfinite(steps[:, -1])):
            break
    return steps, diverged, least


def cost_to_reach(
    problem: Problem,
    method: Any,
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    steps: int,
    tolerances: Any,
    metric: Any = "gap",
    at: Any = None,
    seeds: int = 16,
    backend: str = "auto",
    progress: bool = True,
) -> Cost:
    """Run until `metric` is at most each of `tolerances`; count steps, gradients and seconds.

    The seeds are those of `monte_carlo`. A seed meets a tolerance at the first checked step where
    its metric is that low, though a noisy method may rise above it again. Seconds come from
    replaying one run alone, already compiled and with no checks on the way.

    Args:
        steps: give up after this many; the result says who had not got there.
        metric: "gap" for an optimisation accuracy, `test.risk` for a test risk, or any other
            one of `run`'s metrics.
        at: the steps at which to check. By default they lie 5% apart.

    Raises:
        ValueError: if a tolerance is known to be out of any method's reach.
    """
    require_host("cost_to_reach")
    method = checked_method(problem, method)
    steps, at = checked_steps(steps, checking_steps(count("steps", steps, 0)) if at is None else at)
    tolerances = listed("tolerances", tolerances, positive=False)[::-1]
    if backend not in ("auto", "general", "fused"):
        raise ValueError(f"backend={backend!r} is unknown; use 'auto', 'general' or 'fused'.")
    seeds, start = count("seeds", seeds, maximum=MAX_SEEDS), checked_start(x0)
    chosen = _one_metric(problem, example_start(x0), metric)
    _require_reachable(tolerances[-1], problem, method, x0, chosen)

    job = Job(problem, method, start, key, seeds, Processes())
    needed = seeds * (2 * job.state_bytes + 64 * len(tolerances))
    require_memory(needed, f"seeds={seeds:,}", "use fewer")
    engine = start_engine(job, backend)
    with contextlib.closing(Slicer(steps, Processes(), progress)) as pace:
        met, diverged, least = _first_passages(
            engine, chosen, tolerances, np.union1d(at, [steps]), pace
        )

    reached = np.isfinite(met)
    finite = np.where(reached, met, 0).astype(np.int64)
    # The clock stops once for each tolerance; other seeds' times are read off between its stops.
    stops = np.union1d([0], finite.max(axis=0))
    seconds = np.interp(
        finite, stops, Clock(problem, method, start, key, engine.name).seconds(stops)
    )
    costs = {"steps": met, "gradients": method.gradient_count(problem, finite), "seconds": seconds}
    return Cost(
        {name: np.where(reached, cost, np.inf) for name, cost in costs.items()},
        tolerances,
        diverged,
        engine.name,
        chosen.names[0],
        f"{described(method)} on {described(problem)}: {engine.name} path",
        steps,
        least,
    )

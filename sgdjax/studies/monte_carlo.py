"""`monte_carlo`: the host driver that runs many seeds and records them."""

import contextlib
import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import hashing
from ..loop import checked_method, checked_start, example_start, run
from ..metrics import (
    BUILT_IN,
    RUNNING_GRADIENT,
    Metrics,
    checked_steps,
    probe_step,
    resolve_metrics,
    running_mean,
)
from ..precision import is_traced, is_tracing
from ..problems.base import Frozen, Problem
from ..settings import count
from ..trees import PyTree
from .engines import Engine, Job, start_engine
from .progress import Pace
from .recording import is_finite, record
from .study import Setup, Study

MAX_SEEDS = 10**7
_DEFAULT_MEMORY_GB = 16


def _require_memory(job: Job, recorded: int) -> None:
    allowed = float(os.environ.get("SGDJAX_MEMORY_GB", _DEFAULT_MEMORY_GB))
    needed = len(job.seeds) * (2 * job.state_bytes() + 8 * recorded) / 1e9
    if needed > allowed:
        raise ValueError(
            f"seeds={len(job.seeds):,} would need about {needed:,.0f} GB for the states and "
            f"{recorded:,} recorded numbers a seed, above the limit of {allowed:g} GB; use fewer "
            "seeds, metrics or steps in `at`, or raise SGDJAX_MEMORY_GB."
        )


def _with_divergence(
    xp: Any, values: dict[str, Any], finite: Any, at: np.ndarray, steps: int
) -> Any:
    """Mark diverged seeds. `finite` has a column for each recorded step, then one for the end."""
    lost = ~finite[:, :-1]
    for name in {"objective", "gap"} & set(values):
        lost = lost | xp.isinf(values[name]) | xp.isnan(values[name])
    lost = xp.cumsum(xp.concatenate([lost, ~finite[:, -1:]], axis=1), axis=1) > 0
    diverged_at = xp.where(lost[:, -1], xp.asarray([*at, steps])[xp.argmax(lost, axis=1)], -1)
    for name, value in values.items():
        is_lost = lost[:, :-1].reshape(*value.shape[:2], *[1] * (value.ndim - 2))
        values[name] = xp.where(is_lost | (xp.isnan(value) & (name in BUILT_IN)), xp.inf, value)
    return values, diverged_at


def _traced_study(setup: Setup, key: Any, seeds: int, at: np.ndarray, metrics: Any) -> Study:
    def one(seed: jax.Array) -> Any:
        own = jax.random.fold_in(key, seed)
        options = {"key": own, "steps": setup.steps, "at": at, "metrics": metrics}
        return run(setup.problem, setup.method, setup.x0, **options)

    result = jax.vmap(one)(jnp.arange(seeds, dtype=jnp.uint32))
    finite = jnp.ones((seeds, len(at) + 1), bool).at[:, -1].set(is_finite(jnp, result.state.moving))
    values, diverged_at = _with_divergence(jnp, dict(result.values), finite, at, setup.steps)
    frozen = result.state.context if isinstance(result.state.context, Frozen) else None
    kept = None if is_traced((setup.problem, setup.method, setup.x0)) else setup
    return Study(
        values, result.state.moving, frozen, diverged_at, key, tuple(at.tolist()), "general", kept
    )


class _Records:
    """The table that a study fills, one recorded step at a time."""

    def __init__(self, seeds: int, at: np.ndarray):
        self.at, self.filled = at, 0
        self.values: dict[str, np.ndarray] = {}
        self.finite = np.ones((seeds, len(at) + 1), bool)

    def add(self, found: dict[str, np.ndarray], finite: np.ndarray) -> None:
        for name, value in found.items():
            if name not in self.values:
                self.values[name] = np.empty((len(value), len(self.at), *value.shape[1:]))
            self.values[name][:, self.filled] = value
        self.finite[:, self.filled] = finite
        self.filled += 1


def _drive(job: Job, engine: Engine, metrics: Metrics, records: _Records, pace: Pace) -> None:
    never = np.full(len(job.seeds), -1, np.int32)
    step = 0
    for stop in [*records.at.tolist(), pace.total]:
        is_recorded = records.filled < len(records.at)
        probes = probe_step(np, engine.words, step, stop) if job.with_probes else never
        for start, end in pace.slices(step, stop):
            engine.advance(start, end, probes)
        if is_recorded:
            records.add(*record(job.problem, metrics, engine, stop))
        step = stop


def monte_carlo(
    problem: Problem,
    method: Any,
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    steps: int,
    at: Any = None,
    metrics: Any = None,
    seeds: int = 256,
    backend: str = "auto",
    progress: bool = True,
) -> Study:
    """`run` for many seeds: seed i is the path of `run(..., key=jax.random.fold_in(key, i))`.

    Under `jit`, `vmap` or `grad` this is a plain `vmap` of `run`.

    Args:
        backend: "fused" for a compiled kernel, "general" for JAX, or "auto" for the former
            wherever one fits. They give the same paths, up to rounding.
        progress: show a progress bar once the study has taken a few seconds.
    """
    method = checked_method(problem, method)
    steps, at = checked_steps(steps, at)
    seeds = count("seeds", seeds, maximum=MAX_SEEDS)
    if backend not in ("auto", "general", "fused"):
        raise ValueError(f"backend={backend!r} is unknown; use 'auto', 'general' or 'fused'.")
    hashing.key_words(key)
    setup = Setup(problem, method, x0, steps)
    if is_tracing():
        if backend == "fused":
            raise ValueError("backend='fused' cannot run under jit, vmap or grad; use 'auto'.")
        return _traced_study(setup, key, seeds, at, metrics)

    job = Job(problem, method, checked_start(x0), key, np.arange(seeds, dtype=np.uint32), False)
    _require_memory(job, len(at))
    chosen = resolve_metrics(problem, example_start(x0), metrics)
    _require_memory(job, len(at) * len(chosen.names))
    job = dataclasses.replace(job, with_probes=RUNNING_GRADIENT in chosen.names)
    engine, records = start_engine(job, backend), _Records(seeds, at)
    with contextlib.closing(Pace(steps, 1, progress)) as pace:
        _drive(job, engine, chosen, records, pace)
    moving = engine.iterates()
    records.finite[:, -1] = is_finite(np, moving)
    if job.with_probes:
        records.values[RUNNING_GRADIENT] = running_mean(np, records.values[RUNNING_GRADIENT], at)
    values = {name: records.values.pop(name) for name in chosen.names}
    values, diverged_at = _with_divergence(np, values, records.finite, at, steps)
    return Study(
        values, moving, engine.frozen(), diverged_at, key, tuple(at.tolist()), engine.name, setup
    )

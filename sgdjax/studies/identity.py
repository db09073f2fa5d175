"""Telling whether a file ran this code, when other versions wrote it.

They trace the same functions to another program, so its fingerprint says nothing. The paths do.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ..base.trees import PyTree, coarsest_dtype
from ..core.loop import checked_start
from ..core.metrics import Metrics
from ..engines.base import Job
from ..engines.driver import Driver
from ..engines.recording import record
from .setup import Setup
from .study import Study

# Rounding can set one seed on another path, at a kink for instance. Other code moves them all.
_SEEDS = 4


def retraces(saved: Study, x: PyTree, setup: Setup, metrics: Metrics, last: int) -> bool:
    """Run the first seeds again up to step `last`. Does one give the saved metrics and `x`?"""
    seeds, end = min(saved.seeds, _SEEDS), saved.settings["steps"]
    job = Job(setup.problem, setup.method, checked_start(setup.x0), saved.key, seeds)
    driver = Driver(job, "general" if saved.backend == "general" else "auto")
    metrics = metrics.only(name for name in metrics.names if name not in metrics.probed)
    stops = np.union1d(saved.steps, [0, end]).astype(np.int64)
    visits = driver.visits(stops[stops <= last], setup.progress)
    found = [record(metrics, driver.engine, step)[0] for step in visits if step in saved.recorded]
    pairs = [
        (np.stack([each[name] for each in found], 1), saved.values[name][:, : len(found)])
        for name in (metrics.names if found else ())
    ]
    if end <= last:
        pairs += zip(jax.tree.leaves(driver.engine.outcome()[0]), jax.tree.leaves(x), strict=True)
    tolerance, agrees = float(jnp.finfo(coarsest_dtype(x)).eps) ** 0.5, np.ones(seeds, bool)
    for own, theirs in pairs:
        own, theirs = (np.array(each[:seeds], float).reshape(seeds, -1) for each in (own, theirs))
        # The file holds no numbers for a seed that has diverged.
        is_lost = ~np.isfinite(theirs)
        own[is_lost] = theirs[is_lost] = 0
        scale = np.abs(theirs).max(axis=1, initial=0, keepdims=True)
        agrees &= (np.abs(own - theirs) <= tolerance * scale).all(axis=1)
    return bool(agrees.any())

"""What a run records, and at which steps."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..base import hashing, trees
from ..base.precision import is_traced
from ..base.settings import count
from ..base.trees import PyTree, Sealed
from ..problems.base import Problem, assembled
from ..problems.facts import NoOptimum

# |∇f|² averaged over all earlier steps, estimated without bias from one random step an interval.
RUNNING_GRADIENT = "mean_grad_norm_sq"
POINTWISE = ("objective", "gap", "grad_norm_sq", "distance_sq")
BUILT_IN = (*POINTWISE, RUNNING_GRADIENT)
_NEED_OPTIMUM = ("gap", "distance_sq")


def recorded_steps(steps: int, at: Any) -> np.ndarray:
    if at is None:
        # Short runs repeat their smallest steps when rounded, so ask for more until 50 remain.
        for wanted in range(50, 200):
            spaced = np.unique(np.rint(np.geomspace(1, max(steps, 1), wanted)).astype(np.int64))
            if len(spaced) >= min(50, steps):
                break
        return np.union1d([0], spaced[spaced <= steps])
    if is_traced(at):
        raise TypeError("at is traced, but it sets array shapes; pass a list or a NumPy array.")
    listed = np.atleast_1d(np.asarray(at))
    if listed.ndim != 1 or not listed.size or listed.dtype.kind not in "iuf" or (listed % 1).any():
        raise ValueError(f"at={at!r} is not a list of whole steps; try at=[0, {steps}].")
    if listed.min() < 0 or listed.max() > steps:
        raise ValueError(
            f"at runs from {listed.min()} to {listed.max()}, outside 0..steps={steps}; "
            "drop those entries or raise steps."
        )
    return np.unique(listed.astype(np.int64))


def checked_steps(steps: Any, at: Any) -> tuple[int, np.ndarray]:
    steps = count("steps", steps, 0)
    return steps, recorded_steps(steps, at)


def probe_step(xp: Any, key_bits: Any, start: Any, stop: Any) -> Any:
    """A uniform step in start..stop-1 for each run, independent of everything else it draws."""
    start, stop = (xp.asarray(bound).astype(xp.uint32) for bound in (start, stop))
    key = (key_bits[..., 0], key_bits[..., 1])
    word = hashing.random_bits(key, xp.broadcast_to(stop, key[0].shape), hashing.PROBE)[0]
    return (start + word % xp.maximum(stop - start, 1)).astype(xp.int32)


def running_mean(xp: Any, probed: Any, at: np.ndarray) -> Any:
    """From one probe in each interval before a recorded step to the mean over all of them."""
    shares = np.diff(at, prepend=0) / max(at[-1], 1)
    totals = xp.cumsum(xp.where(shares > 0, probed, 0) * shares, axis=-1)
    return xp.where(at > 0, totals * (max(at[-1], 1) / np.maximum(at, 1)), probed)


class Metrics(eqx.Module):
    names: tuple[str, ...] = eqx.field(static=True)
    functions: Sealed
    minimiser: PyTree | None

    def only(self, names: Any) -> "Metrics":
        return Metrics(tuple(names), self.functions, self.minimiser)

    def __call__(self, problem: Problem, parameters: PyTree, context: Any) -> dict[str, jax.Array]:
        problem, own = problem.for_run(context), self.functions.open()

        def measure(name: str) -> Any:
            if name in own:
                return own[name](assembled(parameters, context))
            if name == "gap":
                return problem.excess(parameters, trees.cast_like(self.minimiser, parameters))
            if name == "distance_sq":
                return trees.norm_sq(
                    trees.subtract(parameters, trees.cast_like(self.minimiser, parameters))
                )
            if name in ("grad_norm_sq", RUNNING_GRADIENT):
                return trees.norm_sq(problem.gradient(parameters))
            return getattr(problem, "value" if name == "objective" else name)(parameters)

        return {name: jnp.asarray(measure(name)) for name in self.names}


def _requested(problem: Problem, metrics: Any) -> dict[str, Callable[..., Any] | None]:
    if isinstance(metrics, str | Mapping) or callable(metrics):
        metrics = [metrics]
    known = (*BUILT_IN, *problem.metric_names)
    found: dict[str, Callable[..., Any] | None] = {}
    for entry in metrics:
        if isinstance(entry, str) and entry in known:
            found[entry] = None
            continue
        named = entry if isinstance(entry, Mapping) else {getattr(entry, "__name__", ""): entry}
        for name, function in named.items():
            if not callable(function):
                raise ValueError(
                    f"metrics has {function!r}; use one of {', '.join(known)}, or your own "
                    "function of x as {'name': function}."
                )
            if not isinstance(name, str) or not name or name in BUILT_IN or name in found:
                raise ValueError(
                    f"metrics has a function named {name!r}, which is empty or taken; "
                    "name it as {'name': function}."
                )
            found[name] = function
    return found


def resolve_metrics(problem: Problem, x0: PyTree | None, metrics: Any) -> Metrics:
    """`metrics=None` means each of the four pointwise metrics that makes sense for the problem."""
    is_default = metrics is None
    requested = _requested(problem, problem.default_metrics if is_default else metrics)
    minimiser = None
    if any(name in requested for name in _NEED_OPTIMUM):
        try:
            minimiser = problem.minimiser_for(x0)
        except NoOptimum as error:
            if not is_default:
                raise NoOptimum(f"metrics asks for a distance from the optimum: {error}") from None
            requested = {name: None for name in requested if name not in _NEED_OPTIMUM}
    functions = {name: function for name, function in requested.items() if function is not None}
    return Metrics(tuple(requested), Sealed(functions), minimiser)

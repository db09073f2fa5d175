"""`optimum`: a float64 minimiser and a certificate of how far off its value can be."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from ..base.precision import float64_on_host, in_float64, is_traced, notes
from ..base.trees import PyTree, Sealed
from .base import Problem, require_problem
from .facts import NoOptimum, Optimum
from .finite_sum import FiniteSum
from .host import HostLinear, on_host
from .linear import Linear
from .solver import minimise


def linear_optimum(host: HostLinear) -> Optimum:
    cache = notes(host)
    if "optimum" not in cache:
        try:
            cache["optimum"] = minimise(host)
        except NoOptimum as error:
            cache["optimum"] = str(error)
    if isinstance(cache["optimum"], str):
        raise NoOptimum(cache["optimum"])
    return cache["optimum"]


@jax.jit
def _value_and_gradient(problem: Problem, x: PyTree) -> tuple[jax.Array, jax.Array]:
    return problem.value(x), ravel_pytree(problem.gradient(x))[0]


def _finite_sum_optimum(problem: FiniteSum, x0: PyTree | None) -> Optimum:
    stated, strong_convexity = problem.minimiser.open(), problem.stated.strong_convexity
    if stated is None and (not strong_convexity or problem.has_l1 or problem.needs_key):
        raise NoOptimum(
            "the optimum of this FiniteSum cannot be certified; pass minimiser=x_star or, for a "
            "smooth loss without a key, constants={'strong_convexity': ...}."
        )
    if stated is None and x0 is None:
        raise NoOptimum("a FiniteSum does not know the shape of x; call optimum(problem, x0).")
    with float64_on_host():
        parameters, frozen = problem.split(in_float64(x0 if stated is None else stated))
        exact = jax.device_put(in_float64(problem.for_run(Sealed(frozen))))
        flat, unravel = ravel_pytree(parameters)

        def evaluate(flat: Any) -> tuple[float, np.ndarray]:
            value, gradient = _value_and_gradient(exact, unravel(flat))
            return float(value), np.asarray(gradient)

        if stated is None:
            from scipy.optimize import minimize

            options = {"ftol": 0, "gtol": 1e-14, "maxiter": 5000, "maxcor": 30}
            flat = minimize(evaluate, flat, jac=True, method="L-BFGS-B", options=options).x
        value, gradient = evaluate(flat)
        x = in_float64(eqx.combine(unravel(flat), frozen))
    # A stated minimiser is taken on trust, unless strong convexity lets us measure it.
    measurable = strong_convexity and not problem.has_l1
    return Optimum(
        x, value, float(gradient @ gradient) / (2 * strong_convexity) if measurable else 0.0
    )


def optimum(problem: Problem, x0: PyTree | None = None) -> Optimum:
    """The minimiser `.x` and the least value `.value`, in float64 whatever JAX's precision.

    The true minimum is at most `.certificate` below `.value`: a duality gap for linear
    problems, and |∇f|²/2γ for a `FiniteSum`, which needs `x0` for the shape of x.

    Raises:
        NoOptimum: if no minimiser exists, or none can be certified.
    """
    require_problem(problem)
    if is_traced((problem, x0)):
        raise TypeError("problem or x0 is traced; call optimum outside jit, vmap and grad.")
    if isinstance(problem, Linear):
        return linear_optimum(on_host(problem))
    if not isinstance(problem, FiniteSum):
        raise NoOptimum(f"{type(problem).__name__} has no certified optimum; use 'objective'.")
    # Frozen arrays are part of the problem, so a result that depends on them is not kept.
    cache = notes(problem)
    if "optimum" in cache:
        return cache["optimum"]
    found = _finite_sum_optimum(problem, x0)
    with float64_on_host():
        if not Sealed(eqx.filter(problem.split(found.x)[1], eqx.is_array)).arrays:
            cache["optimum"] = found
    return found


def traced_minimiser(problem: Linear) -> jax.Array:
    """x* of a problem whose numbers are traced, through a callback; NaN if there is none."""

    def on_the_host(concrete: Linear) -> np.ndarray:
        try:
            return minimise(HostLinear(concrete)).x.astype(dtype)
        except NoOptimum:
            return np.full(shape, np.nan, dtype)

    shape, dtype = problem.shape, problem.dtype
    result = jax.ShapeDtypeStruct(shape, dtype)
    fixed = jax.lax.stop_gradient(problem)
    return jax.pure_callback(on_the_host, result, fixed, vmap_method="sequential")

"""Any optax optimiser as a method."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ..base import hashing, trees
from ..base.precision import usual_promotion
from ..base.settings import describe
from ..base.trees import PyTree, Sealed
from ..problems.base import Problem
from ..sampling import Batch, Sampler
from .base import Method, Transformation, as_sampler
from .projection import Projection, checked_projection, describe_projection, projected


def _is_transformation(candidate: Any) -> bool:
    return not isinstance(candidate, Method) and all(
        callable(getattr(candidate, name, None)) for name in ("init", "update")
    )


def _parts(state: Any, kind: type) -> list[Any]:
    """The states of this kind inside an optimiser's state, however it is chained or wrapped."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _shapes(tree: PyTree) -> str:
    leaves = jax.tree.leaves_with_path(tree)
    return ", ".join(f"{jax.tree_util.keystr(path)}{jnp.shape(leaf)}" for path, leaf in leaves)


def _schedule_free_readout(state: Any, parameters: PyTree) -> PyTree:
    import optax

    def is_left_out(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def evaluated(part: Any, base: Any, leaf: Any) -> Any:
        if is_left_out(base):
            return leaf
        if _shapes(base) != _shapes(leaf):
            raise ValueError(
                "optimiser keeps a schedule-free state in other shapes than x, as under "
                "optax.flatten; pass readout=lambda state, parameters: ... to say what to report."
            )
        return optax.contrib.schedule_free_eval_params(part._replace(z=base), leaf)

    for part in _parts(state, optax.contrib.ScheduleFreeState):
        own = functools.partial(evaluated, part)
        parameters = jax.tree.map(own, part.z, parameters, is_leaf=is_left_out)
    return parameters


def _refuse_other_conventions(state: Any) -> None:
    import optax

    if _parts(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "optimiser is DP-SGD, which needs a gradient for each example but gets the batch's "
            "mean; write it as a Method, with example_gradients and noise from batch.key."
        )
    if _parts(state, optax.LookaheadState):
        raise ValueError(
            "optimiser is optax.lookahead, which needs fast and slow parameters, but gets x; "
            "write it as a Method, with the slow ones in its memory."
        )


class Optax(Method):
    """An optax optimiser, fed the batch's `value`, `grad` and `value_fn`.

    A bare transformation is accepted wherever a method is, and sees one example a step; this
    wrapper chooses the sampler. An l1 penalty enters through its subgradient. An optimiser that
    keeps a key in its state, such as `optax.add_noise`, draws other numbers for every seed.

    Source: optax's own documentation, for each optimiser.

    Args:
        optimiser: a transformation such as `optax.adam(1e-3)`, or a factory such as `optax.adam`
            followed by its keyword settings. A factory's floats can change without recompiling.
        readout: `(optax_state, parameters) -> x`, if the model to report is not the one being
            updated. Schedule-free optimisers get theirs automatically.
        projection: a function x -> x that ends each step, such as one of `optax.projections`.

    Examples:
        >>> adam = sj.Optax(optax.adam, learning_rate=0.01, sampler=sj.Reshuffle(32))
        >>> result = sj.run(problem, adam, key=key, steps=500)
        >>> print(result["gap"][-1] < 0.01)
        True
    """

    optimiser: Any = eqx.field(static=True)
    settings: Sealed | None
    sampler: Sampler
    readout: Callable[[Any, PyTree], PyTree] = eqx.field(static=True)
    projection: Projection | None = eqx.field(static=True)

    def __init__(
        self,
        optimiser: Transformation | Callable[..., Transformation],
        *,
        sampler: Sampler | None = None,
        readout: Callable[[Any, PyTree], PyTree] | None = None,
        projection: Projection | None = None,
        **settings: Any,
    ):
        self.optimiser = optimiser
        self.sampler = as_sampler(sampler)
        self.projection = checked_projection(projection)
        self.readout = readout or _schedule_free_readout
        if _is_transformation(optimiser) and not settings:
            self.settings = None
        elif callable(optimiser) and _is_transformation(optimiser(**settings)):
            self.settings = Sealed(trees.floats_as_arrays(settings))
        else:
            raise TypeError(
                f"optimiser={optimiser!r} is not usable; pass a transformation such as "
                "optax.adam(1e-3), or a factory with its settings: "
                "Optax(optax.adam, learning_rate=1e-3)."
            )

    def __repr__(self) -> str:
        ending = f"sampler={self.sampler!r}{describe_projection(self.projection)}"
        if self.settings is None:
            return f"Optax(..., {ending})"
        shown = "".join(f", {key}={describe(value)}" for key, value in self.settings.open().items())
        name = getattr(self.optimiser, "__name__", "...")
        return f"Optax({name}{shown}, {ending})"

    def _transformation(self) -> Any:
        import optax

        built = self.optimiser if self.settings is None else self.optimiser(**self.settings.open())
        if isinstance(built, optax.MultiSteps):
            # It passes extra arguments on, but its type does not say so.
            return built
        return optax.with_extra_args_support(built)

    @usual_promotion()
    def init(self, problem: Problem, x: PyTree) -> tuple[PyTree | None, Any]:
        state = self._transformation().init(x)
        _refuse_other_conventions(state)
        # A second copy of the parameters is carried only if it differs from what is reported.
        return (None if self.readout(state, x) is x else x), jax.tree.map(jnp.asarray, state)

    @usual_promotion()
    def update(self, problem: Problem, x: PyTree, memory: Any, batch: Batch) -> tuple[PyTree, Any]:
        import optax

        hidden, state = memory
        parameters = x if hidden is None else hidden
        if any(map(hashing.is_key, jax.tree.leaves(state))):
            # Its own key is the same for every seed, which would all get the same noise.
            state = hashing.reseeded(state, batch.key)

        def value_at(point: PyTree) -> jax.Array:
            return problem.batch_value(point, batch)

        def gradient_at(point: PyTree, _: int = 0) -> PyTree:
            gradient = problem.batch_gradient(point, batch)
            if not problem.has_l1:
                return gradient
            signs = jax.tree.map(jnp.sign, problem.penalised(point))
            return trees.add_scaled(gradient, problem.l1, signs)

        gradient = gradient_at(parameters)
        extras = {"value": value_at(parameters), "grad": gradient, "value_fn": value_at}
        if _parts(state, optax.contrib.HutchinsonState):
            extras["obj_fn"] = value_at
        if _parts(state, optax.contrib.SAMState):
            extras = {"grad_fn": gradient_at}  # it accepts nothing else
        updates, new_state = self._transformation().update(gradient, state, parameters, **extras)
        # optax would broadcast an update of another shape.
        if _shapes(updates) != _shapes(parameters):
            raise ValueError(
                f"optimiser returned an update of shape {_shapes(updates)} for x of shape "
                f"{_shapes(parameters)}; make it return one like the batch's mean gradient."
            )
        parameters = projected(self.projection, optax.apply_updates(parameters, updates))
        # Under x64, float64 settings would promote the state of a float32 model.
        state = trees.cast_like(new_state, state)
        x = trees.cast_like(self.readout(state, parameters), x)
        return x, (None if hidden is None else parameters, state)


def as_method(method: Any) -> Method:
    if isinstance(method, Method):
        return method
    if _is_transformation(method) and not isinstance(method, type):
        return Optax(method)
    raise TypeError(
        f"method={method!r} is not a method; pass one such as SGD(0.1) or optax.adam(1e-3)."
    )

"""Training on a fresh training set for each seed, and scoring what comes out in float64."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..base import hashing, trees
from ..base.precision import float64_on_host
from ..base.trees import PyTree, Sealed
from ..core.loop import State, checked_method, checked_start, example_start, initial_state
from ..engines.base import SEED_AXES, chunked
from ..engines.general import advance_seeds
from ..engines.memory import bytes_of
from ..methods.base import Method
from ..methods.batch import GD
from ..problems.base import Problem, assembled
from ..problems.facts import NoOptimum
from ..problems.finite_sum import FiniteSum
from ..problems.optimum import in_float64, optimum
from ..problems.rows import SparseRows
from .sources import Source

_CHUNK_BYTES = 2**28
# A full-batch run is at rest once doubling its length changes the objective by this share of
# a rounding error. Such a run is not continued, since nothing that is measured could move.
_AT_REST = 1e-3
_FIRST_POWER = 3


def method_for(problem: Problem, method: Any) -> Method:
    """A method, or what a function of the training problem builds."""
    is_builder = callable(method) and not isinstance(method, Method)
    return checked_method(problem, method(problem) if is_builder else method)


@jax.jit
def _seed_keys(key: jax.Array, seeds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each seed's key, and the key with which `redrawn` would draw its training set."""

    def one(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        key_bits = hashing.bits_of_key(jax.random.fold_in(key, seed))
        return key_bits, hashing.bits_of_key(hashing.derived_key(key_bits, 0, hashing.START))

    return jax.vmap(one)(seeds)


class Runs(eqx.Module):
    """What compiled code needs of a chunk of seeds."""

    redrawn: Problem
    problems: Problem  # the training sets, stacked
    start: Sealed
    key_bits: Any

    def begin(self, method: Method) -> State:
        """The states of a study of `redrawn`, whose contexts are the training sets."""

        def one(problem: Problem, key_bits: jax.Array) -> State:
            state = initial_state(problem, method, self.start, key_bits)
            return dataclasses.replace(state, context=problem.for_run(state.context))

        return jax.vmap(one, out_axes=SEED_AXES)(self.problems, self.key_bits)

    def advance(self, method: Method, state: State, stop: jax.Array) -> State:
        return advance_seeds(self.redrawn, method, state, None, None, stop)[0]


def _excess(state: State, references: PyTree) -> jax.Array:
    def one(problem: Problem, parameters: PyTree, reference: PyTree) -> jax.Array:
        return problem.excess(parameters, trees.cast_like(reference, parameters))

    return jax.vmap(one)(state.context, state.parameters, references)


def _is_at_rest(state: State, anchor: PyTree) -> jax.Array:
    values = jax.vmap(lambda problem, x: problem.value(x))(state.context, state.parameters)
    least = _AT_REST * jnp.finfo(values.dtype).eps * jnp.abs(values)
    # The first anchor is the start, from which a warm-up may not have moved yet.
    return ~jnp.any(jnp.abs(_excess(state, anchor)) > least) & (state.step > 2**_FIRST_POWER)


@jax.jit
def stopped_within(
    runs: Runs, method: Method, minimisers: PyTree, tolerances: jax.Array, at: jax.Array
) -> tuple[PyTree, jax.Array]:
    """The first iterates within each tolerance of the optimum, or else the last; and which."""
    state = runs.begin(method)
    repeated = lambda leaf: jnp.repeat(leaf[:, None], len(tolerances), axis=1)  # noqa: E731

    def check(carry: Any) -> Any:
        index, state, kept, met, _ = carry
        state = runs.advance(method, state, at[index])
        kept = jax.vmap(jax.vmap(trees.select, (0, 0, None)))(met, kept, state.parameters)
        gaps = _excess(state, minimisers)
        met |= gaps[:, None] <= tolerances
        is_open = jnp.any(~met.all(axis=1) & ~jnp.isnan(gaps)) & (index + 1 < len(at))
        return index + 1, state, kept, met, is_open

    met = jnp.zeros((len(runs.key_bits), len(tolerances)), bool)
    first = (0, state, jax.tree.map(repeated, state.parameters), met, True)
    return jax.lax.while_loop(lambda carry: carry[-1], check, first)[2:4]


@jax.jit
def iterates_at(runs: Runs, method: Method, stops: jax.Array) -> PyTree:
    """The iterates at these steps, as seeds × stops."""
    state = runs.begin(method)

    def stochastic(state: State, stop: jax.Array) -> tuple[State, PyTree]:
        state = runs.advance(method, state, stop)
        return state, state.parameters

    def until_rest(carry: Any, stop: jax.Array) -> tuple[Any, PyTree]:
        def leg(carry: Any) -> Any:
            state, anchor, _ = carry
            # The next power of two, but early steps are too soon to tell.
            due = jnp.left_shift(1, jnp.clip(32 - jax.lax.clz(state.step), _FIRST_POWER, 30))
            state = runs.advance(
                method, state, jnp.where(due > state.step, jnp.minimum(due, stop), stop)
            )
            is_due = state.step == due
            at_rest = jax.lax.cond(is_due, _is_at_rest, lambda *_: jnp.array(False), state, anchor)
            return state, trees.select(is_due, state.parameters, anchor), at_rest

        carry = jax.lax.while_loop(lambda now: (now[0].step < stop) & ~now[2], leg, carry)
        return carry, carry[0].parameters

    if method.sampler is None:
        found = jax.lax.scan(until_rest, (state, state.parameters, jnp.array(False)), stops)[1]
    else:
        found = jax.lax.scan(stochastic, state, stops)[1]
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), found)


@jax.jit
def _starts(runs: Runs) -> tuple[PyTree, Any]:
    begin = jax.vmap(initial_state, (0, None, None, 0), SEED_AXES)
    state = begin(runs.problems, GD(0.0), runs.start, runs.key_bits)
    return state.parameters, state.context


@jax.jit
def _risks(source: Source, parameters: PyTree, contexts: Any) -> jax.Array:
    points = len(jax.tree.leaves(parameters)[0][0])
    together = min(max(_CHUNK_BYTES // (16 * source.template.floats_per_pass), 1), points)

    def of_seed(own: tuple[PyTree, Any]) -> jax.Array:
        risk = lambda x: source.expected_risk(assembled(x, own[1]))  # noqa: E731
        return jax.lax.map(risk, own[0], batch_size=together)

    return jax.lax.map(of_seed, (parameters, contexts))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Seeds that are trained together. The last chunk may repeat a seed."""

    seeds: np.ndarray
    problems: list[Problem]
    runs: Runs
    starts: PyTree
    contexts: Any

    def minimisers(self) -> PyTree:
        """Each training set's optimum in float64, as the arrays that methods move."""
        found = []
        for index, problem in enumerate(self.problems):
            own = jax.tree.map(lambda leaf, at=index: leaf[at], (self.starts, self.contexts))
            try:
                best = optimum(problem, assembled(*own))
                if not best.is_certified:
                    raise NoOptimum("it could not be certified; set l2 > 0.")
            except NoOptimum as error:
                raise NoOptimum(
                    f"the optimum of seed {self.seeds[index]}'s {problem.num_examples:,} training "
                    f"examples is needed, but {error}"
                ) from None
            with float64_on_host():
                parameters = problem.split(best.x)[0] if isinstance(problem, FiniteSum) else best.x
                found.append(jax.device_get(parameters))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *found)


class Trials:
    """Seed i trains on the set, and takes the path, that it has in a study of `redrawn`."""

    def __init__(self, source: Source, x0: PyTree | None, key: jax.Array, seeds: int):
        hashing.bits_of_key(key)
        self.source, self.start = source, checked_start(x0)
        self.key_bits, self.data_bits = jax.device_get(
            _seed_keys(key, np.arange(seeds, dtype="u4"))
        )
        self.example_start = example_start(x0)
        self.parameters = source.template.begin(self.example_start, key)[0]
        with float64_on_host():
            self.precise = jax.device_put(in_float64(source))

    def training_set(self, examples: int, seed: int = 0) -> Problem:
        return self.source.sample(examples, key=self.data_bits[seed])

    def chunks(self, examples: int, points: int) -> Iterator[Chunk]:
        first, seeds = self.training_set(examples), len(self.key_bits)
        each = bytes_of(first) + 32 * first.floats_per_pass
        each += (points + 4) * 8 * bytes_of(self.parameters)
        # Sparse sets differ in their number of entries, so they do not stack.
        is_sparse = isinstance(getattr(first, "rows", None), SparseRows)
        parts = -(-seeds // (1 if is_sparse else max(_CHUNK_BYTES // each, 1)))
        for own in chunked(np.arange(seeds), -(-seeds // parts)):
            problems = [self.training_set(examples, seed) for seed in own]
            stacked = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *problems))
            runs = Runs(self.source.redrawn(examples), stacked, self.start, self.key_bits[own])
            yield Chunk(own, problems, runs, *jax.device_get(_starts(runs)))

    def risks(self, chunk: Chunk, parameters: PyTree) -> np.ndarray:
        """The expected risks of seeds × points iterates; infinite where one has diverged."""
        with float64_on_host():
            risks = np.asarray(_risks(self.precise, *in_float64((parameters, chunk.contexts))))
        return np.where(np.isnan(risks), np.inf, risks)

    def optimal_risks(self, chunk: Chunk, minimisers: PyTree) -> np.ndarray:
        return self.risks(chunk, jax.tree.map(lambda leaf: leaf[:, None], minimisers))[:, 0]

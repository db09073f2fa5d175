"""The two ways to advance many seeds: `vmap` of the loop, and a fused kernel."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import hashing, trees
from ..kernels.choice import NoKernel, pick_kernel
from ..loop import State, initial_state, step_on_rows
from ..methods.base import Method
from ..problems.base import Frozen, Problem
from ..sampling import draw_rows
from ..threads import core_count, on_all_cores
from ..trees import PyTree, Sealed

# The step counter is shared by all seeds, so that a `cond` on it stays a real branch.
SEED_AXES: Any = State(None, 0, 0, 0, 0)  # type: ignore[arg-type]
_ROWS_AT_A_TIME = 64
_CACHE_BYTES = 2**20
_CHUNK_BYTES = 2**28

Piece = tuple[PyTree, Any]  # the moving arrays and the context of a chunk of seeds


def size_in_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def stacked(parts: list[PyTree], seeds: int) -> PyTree:
    """Chunks joined on the host, without the seeds that padded the last one."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:seeds], *parts)


def chunked(tree: PyTree, size: int) -> list[PyTree]:
    """Equal chunks along axis 0, so that all share one compilation; the last repeats a seed."""
    length = len(jax.tree.leaves(tree)[0])
    indices = np.minimum(np.arange(-(-length // size) * size), length - 1).reshape(-1, size)
    return [jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], tree) for chosen in indices]


@jax.jit
def initial_states(problem: Problem, method: Method, start: Sealed, key: Any, seeds: Any) -> State:
    def one(seed: jax.Array) -> State:
        words = hashing.key_words(jax.random.fold_in(key, seed))
        return initial_state(problem, method, start, words)

    return jax.vmap(one, out_axes=SEED_AXES)(seeds)


def advance_seeds(
    problem: Problem, method: Method, state: State, probe: PyTree, probe_steps: Any, stop: Any
) -> tuple[State, PyTree]:
    """Step until `stop`. Rows are drawn for many steps at once, which XLA vectorises well."""
    sampler = method.sampler
    size = 1 if sampler is None or sampler.grows else sampler.batch_size
    block = max(_ROWS_AT_A_TIME // size, 1)
    step_all = jax.vmap(step_on_rows, (None, None, SEED_AXES, 0), SEED_AXES)

    def run_block(carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
        first, words = carry[0].step, carry[0].words

        def draw(step: jax.Array) -> Any:
            return jax.vmap(lambda own: draw_rows(sampler, own, step, problem.num_examples))(words)

        rows = jax.vmap(draw)(first + jnp.arange(block, dtype=jnp.int32))

        def run_step(index: jax.Array, carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
            state, probe = carry
            if probe is not None:
                probe = jax.vmap(trees.select)(probe_steps == state.step, state.moving, probe)
            return step_all(problem, method, state, None if rows is None else rows[index]), probe

        return jax.lax.fori_loop(jnp.int32(0), jnp.minimum(block, stop - first), run_step, carry)

    return jax.lax.while_loop(lambda carry: carry[0].step < stop, run_block, (state, probe))


_advance_seeds = jax.jit(advance_seeds)


@dataclasses.dataclass(frozen=True)
class Job:
    """The seeds that one engine runs."""

    problem: Problem
    method: Method
    start: Sealed
    key: jax.Array
    seeds: np.ndarray
    with_probes: bool

    def state_bytes(self) -> int:
        """The size of one seed's state, found without allocating it."""
        words = jax.ShapeDtypeStruct((2,), np.uint32)
        return size_in_bytes(initial_state.eval_shape(self.problem, self.method, self.start, words))

    def initial_states(self, seeds: np.ndarray) -> State:
        return initial_states(self.problem, self.method, self.start, self.key, seeds)


class Engine(abc.ABC):
    name: str
    words: np.ndarray  # each seed's key

    @abc.abstractmethod
    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        """Take steps start..stop-1, keeping a copy of each seed's x at its probe step."""

    @abc.abstractmethod
    def pieces(self, *, probes: bool = False) -> list[Piece]:
        """The iterates, or the probes, in equal chunks; the last may end in padding."""

    @abc.abstractmethod
    def snapshot(self) -> list[np.ndarray]:
        """The whole state, as arrays with a row for each seed."""

    @abc.abstractmethod
    def restore(self, arrays: list[np.ndarray], step: int) -> None: ...

    def iterates(self) -> PyTree:
        return stacked([moving for moving, _ in self.pieces()], len(self.words))

    def frozen(self) -> Frozen | None:
        contexts = [context for _, context in self.pieces()]
        return stacked(contexts, len(self.words)) if isinstance(contexts[0], Frozen) else None


def _chunk_size(job: Job, on_cpu: bool) -> int:
    problem, sampler, seeds = job.problem, job.method.sampler, len(job.seeds)
    if sampler is None:
        floats = problem.floats_per_pass
    else:
        floats = problem.floats_per_example * (16 if sampler.grows else sampler.batch_size)
    per_seed = 2 * job.state_bytes() + 4 * floats
    size = max(4 * _CHUNK_BYTES // per_seed, 1)
    if not on_cpu:
        return -(-seeds // -(-seeds // size))
    # A chunk should stay in one core's cache, unless that leaves too few seeds to vectorise.
    size = min(max(_CACHE_BYTES // per_seed, 16), 256, max(_CHUNK_BYTES // per_seed, 1))
    chunks = -(-seeds // (size * core_count())) * core_count()
    return -(-seeds // chunks)


class GeneralEngine(Engine):
    name = "general"

    def __init__(self, job: Job):
        self.on_cpu = jax.default_backend() == "cpu"
        self.size = _chunk_size(job, self.on_cpu)
        self.fixed = jax.device_put((job.problem, job.method))
        states = [job.initial_states(seeds) for seeds in chunked(job.seeds, self.size)]
        self.chunks = [(state, state.moving if job.with_probes else None) for state in states]
        self.words = stacked([state.words for state in states], len(job.seeds))
        example = (*self.fixed, *self.chunks[0], np.zeros(self.size, np.int32), np.int32(0))
        # Compiled here, under the caller's settings, which other threads do not share.
        self.compiled = _advance_seeds.lower(*example).compile()

    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        x64, steps = jax.config.jax_enable_x64, chunked(probe_steps, self.size)  # type: ignore[attr-defined]

        def advance_chunk(index: int) -> None:
            with jax.enable_x64(x64):
                moved = self.compiled(
                    *self.fixed, *self.chunks[index], steps[index], np.int32(stop)
                )
                self.chunks[index] = jax.block_until_ready(moved)

        list((on_all_cores if self.on_cpu else map)(advance_chunk, range(len(self.chunks))))

    def pieces(self, *, probes: bool = False) -> list[Piece]:
        return [(probe if probes else state.moving, state.context) for state, probe in self.chunks]

    def snapshot(self) -> list[np.ndarray]:
        parts = [(state.moving, state.memory, probe) for state, probe in self.chunks]
        return jax.tree.leaves(
            stacked([jax.tree.map(_plain, part) for part in parts], len(self.words))
        )

    def restore(self, arrays: list[np.ndarray], step: int) -> None:
        for index, leaves in enumerate(chunked(arrays, self.size)):
            state, probe = self.chunks[index]
            like = (state.moving, state.memory, probe)
            saved = jax.tree.unflatten(jax.tree.structure(like), leaves)
            moving, memory, probe = jax.tree.map(_restored, saved, like)
            self.chunks[index] = (
                State(jnp.int32(step), state.words, moving, memory, state.context),
                probe,
            )


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _restored(saved: Any, like: jax.Array) -> jax.Array:
    if _is_key(like):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like))
    return jnp.asarray(saved, like.dtype)


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, job: Job, kernel: Any):
        self.size = min(len(job.seeds), max(_CHUNK_BYTES // 8 // job.state_bytes(), 1), 4096)
        states = (job.initial_states(seeds) for seeds in chunked(job.seeds, self.size))
        x0, self.words = stacked([(state.moving, state.words) for state in states], len(job.seeds))
        self.kernel = kernel(job.problem, job.method, x0, self.words)

    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        self.kernel.advance(start, stop, probe_steps)

    def pieces(self, *, probes: bool = False) -> list[Piece]:
        x = self.kernel.probes() if probes else self.kernel.iterates()
        return [(part, None) for part in chunked(x, self.size)]

    def snapshot(self) -> list[np.ndarray]:
        return [np.array(array) for array in self.kernel.arrays]

    def restore(self, arrays: list[np.ndarray], step: int) -> None:
        for own, saved in zip(self.kernel.arrays, arrays, strict=True):
            own[:] = saved


def start_engine(job: Job, backend: str) -> Engine:
    if backend != "general":
        try:
            kernel = pick_kernel(job.problem, job.method, insist=backend == "fused")
        except NoKernel as reason:
            if backend == "fused":
                raise ValueError(
                    f"backend='fused' has no kernel for this study: {reason}. Use backend='auto'."
                ) from None
        else:
            return FusedEngine(job, kernel)
    return GeneralEngine(job)

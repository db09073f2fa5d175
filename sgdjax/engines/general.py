"""The general path: `vmap` of the loop, over chunks of seeds on every core or device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ..base import trees
from ..base.programs import Programs
from ..base.threads import core_count, on_all_cores
from ..base.trees import PyTree
from ..core.loop import State, step_on_rows
from ..kernels.choice import platform_of
from ..methods.base import Method
from ..problems.base import Problem
from ..sampling import draw_rows
from .base import SEED_AXES, Engine, Job, Piece, chunked, plain, restored
from .devices import BY_SEED, SHARED, over_seeds, placed, seed_mesh

# A block of steps draws at most this many rows: for a seed on a CPU, and in all on an accelerator.
_BLOCK_STEPS, _CPU_ROWS, _ACCELERATOR_ROWS = 64, 64, 2**24
_CACHE_BYTES = 2**23
_CHUNK_BYTES = 2**28
# How a chunk, which is a state and its probe, lies on a mesh.
_LAYOUT: Any = (State(SHARED, BY_SEED, BY_SEED, BY_SEED, BY_SEED), BY_SEED)  # type: ignore[arg-type]


def advance_seeds(
    on_cpu: bool,
    problem: Problem,
    method: Method,
    state: State,
    probe: PyTree,
    probe_steps: Any,
    stop: Any,
) -> tuple[State, PyTree]:
    """Step until `stop`. Rows are drawn for many steps at once, which XLA vectorises well."""
    sampler = method.sampler
    size = 1 if sampler is None or sampler.grows else sampler.batch_size
    fitting = _CPU_ROWS if on_cpu else _ACCELERATOR_ROWS // len(probe_steps)
    block = min(max(fitting // size, 1), _BLOCK_STEPS)
    step_all = jax.vmap(step_on_rows, (None, None, SEED_AXES, 0), SEED_AXES)

    def run_block(carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
        first, key_bits = carry[0].step, carry[0].key_bits

        def draw(step: jax.Array) -> Any:
            return jax.vmap(lambda own: draw_rows(sampler, own, step, problem.num_examples))(
                key_bits
            )

        rows = jax.vmap(draw)(first + jnp.arange(block, dtype=jnp.int32))

        def run_step(index: jax.Array, carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
            state, probe = carry
            if probe is not None:
                probe = jax.vmap(trees.select)(probe_steps == state.step, state.parameters, probe)
            return step_all(problem, method, state, None if rows is None else rows[index]), probe

        def run_steps(count: Any) -> tuple[State, PyTree]:
            return jax.lax.fori_loop(np.int32(0), count, run_step, carry)

        left = stop - first
        if on_cpu:
            return run_steps(jnp.minimum(block, left))
        # A GPU waits for the host at every turn of a loop whose length it cannot foresee.
        whole = np.int32(block)
        return jax.lax.cond(left < whole, lambda: run_steps(left), lambda: run_steps(whole))

    return jax.lax.while_loop(lambda carry: carry[0].step < stop, run_block, (state, probe))


def _advance(mesh: Mesh | None, on_cpu: bool, *arguments: Any) -> tuple[State, PyTree]:
    inputs = (SHARED, SHARED, *_LAYOUT, BY_SEED, SHARED)
    return over_seeds(functools.partial(advance_seeds, on_cpu), mesh, inputs, _LAYOUT)(*arguments)


@functools.cache
def _tuned_advance(cores_are_busy: bool) -> Any:
    """Use the widest vectors, and sum a row in one vectorised loop rather than in scalar windows.

    Splitting an operation over cores that each have a chunk already only adds handovers.
    """
    skipped = ["tree_reduction_rewriter"] + ["cpu-parallel-task-assigner"] * cores_are_busy
    options = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": ",".join(skipped)}
    return Programs(_advance, static_argnums=(0, 1), compiler_options=options)


def _chunk_size(job: Job, seeds: int, on_cpu: bool, workers: int) -> int:
    """The seeds that one core or device advances together."""
    problem, sampler = job.problem, job.method.sampler
    if sampler is None:
        floats = problem.floats_per_pass
    else:
        floats = problem.floats_per_example * (16 if sampler.grows else sampler.batch_size)
    per_seed = 2 * job.state_bytes + 4 * floats
    size = max(4 * _CHUNK_BYTES // per_seed, 1)
    if on_cpu:
        # Large chunks share XLA's overhead for each operation, but should stay in the cache.
        size = min(max(_CACHE_BYTES // per_seed, 16), 256, max(_CHUNK_BYTES // per_seed, 1))
    chunks = -(-seeds // (size * workers)) * workers
    if on_cpu and sampler is not None and sampler.batch_size == 1 and size > 1:
        # For a lone seed and row, XLA transposes a layer's gradient, and takes 8 times as long.
        return max(-(-seeds // chunks), min(seeds, 2))
    return -(-seeds // chunks)


class GeneralEngine(Engine):
    name = "general"
    compiled: Any

    def __init__(self, job: Job):
        super().__init__(job)
        self.on_cpu, mesh = platform_of(job.processes.own_devices) == "cpu", job.processes.mesh
        self.is_eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        self._prepare(mesh)
        # Batched LAPACK calls wait for XLA's own threads, so two at once can deadlock. And a
        # debugger expects eager code in the caller's thread.
        if self.on_cpu and (self.is_eager or "custom-call" in str(self.compiled.as_text())):
            if mesh is not None and mesh.size > 1:
                self._prepare(seed_mesh(mesh.devices[:1]))
            self.threads = 1
        self.turns = -(-len(self.chunks) // self.threads)

    def _prepare(self, mesh: Mesh | None) -> None:
        job, seeds, self.mesh = self.job, self.job.own_seeds, mesh
        devices = 1 if mesh is None else mesh.size
        # One CPU device is all the cores, but XLA runs a loop of small steps on only one.
        self.threads = core_count() if self.on_cpu and devices == 1 else 1
        self.size = devices * _chunk_size(job, len(seeds), self.on_cpu, devices * self.threads)
        self.problem, self.method = placed((job.problem, job.method), mesh, SHARED)
        self.chunks = []
        for chunk in chunked(seeds, self.size):
            state = job.initial_states(chunk)
            probe = state.parameters if job.with_probes else None
            self.chunks.append(placed((state, probe), mesh, _LAYOUT))
        self.key_bits = np.concatenate([state.key_bits for state, _ in self.chunks])[: len(seeds)]
        if self.is_eager:
            self.compiled = functools.partial(_advance, mesh, self.on_cpu)
            return
        example = (*self.chunks[0], np.zeros(self.size, np.int32), np.int32(0))
        advance = _tuned_advance(len(self.chunks) >= self.threads > 1)
        # Compiled here, under the caller's settings, which other threads do not share.
        lowered = advance.lower(mesh, self.on_cpu, self.problem, self.method, *example)
        self.compiled = lowered.compile()

    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        x64, steps = jax.config.jax_enable_x64, chunked(probe_steps, self.size)  # type: ignore[attr-defined]

        def advance_chunk(index: int) -> None:
            with jax.enable_x64(x64):
                arguments = (*self.chunks[index], steps[index], np.int32(stop))
                moved = self.compiled(self.problem, self.method, *arguments)
                self.chunks[index] = jax.block_until_ready(moved)

        list((on_all_cores if self.threads > 1 else map)(advance_chunk, range(len(self.chunks))))

    def pieces(self, *, probes: bool = False) -> list[Piece]:
        return [
            (probe if probes else state.parameters, state.context) for state, probe in self.chunks
        ]

    def states(self) -> list[State]:
        return [state for state, _ in self.chunks]

    def _changing(self, state: State, probe: PyTree) -> PyTree:
        context = state.context if self.job.problem.carries_state else None
        return state.parameters, state.memory, probe, context

    def snapshot(self) -> list[np.ndarray]:
        parts = [self._changing(*chunk) for chunk in self.chunks]
        return jax.tree.leaves(self.joined(jax.tree.map(plain, parts)))

    def restore(self, arrays: list[np.ndarray], step: int) -> None:
        own = [self.job.processes.share(array) for array in arrays]
        for index, leaves in enumerate(chunked(own, self.size)):
            state, like = self.chunks[index][0], self._changing(*self.chunks[index])
            saved = jax.tree.unflatten(jax.tree.structure(like), leaves)
            parameters, memory, probe, context = jax.tree.map(restored, saved, like)
            context = state.context if context is None else context
            state = State(jnp.int32(step), state.key_bits, parameters, memory, context)
            self.chunks[index] = placed((state, probe), self.mesh, _LAYOUT)

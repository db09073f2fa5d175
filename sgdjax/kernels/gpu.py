"""SGD and ASGD on dense rows as a Pallas kernel for Mosaic GPU. On a CPU it is interpreted.

Each seed gets a block of 128 threads, which holds its iterate in registers for thousands of steps.
XLA draws the rows beforehand. There is no matrix product, so nothing is rounded to TF32.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..methods.averaged import blend
from ..methods.base import Method
from ..methods.sgd import settle_shrink
from ..problems.linear import Linear
from ..sampling import draw_rows
from .recipe import Recipe, loss_numbers, schedule_arguments
from .refusal import NoKernel

_THREADS = 128
_DRAWS_A_SEED, _DRAWS = 2**12, 2**24  # in one launch
_WIDEST = 2048


class _State(NamedTuple):
    """A row for each seed. `owed` is one number, spread out so that it is stored like the rest."""

    x: Any
    average: Any
    lost: Any
    probe: Any
    owed: Any


class _Shared(NamedTuple):
    values: Any
    penalised: Any
    loss_numbers: Any
    # For each step of a launch: -α/batch size, α·l2 and the average's rate.
    factors: Any
    shrinks: Any
    rates: Any
    steps: Any


class _Drawn(NamedTuple):
    """For each seed: its draws in this launch, and how many steps into it the probe comes."""

    rows: Any
    targets: Any
    weights: Any
    probe_steps: Any


def _one_seed(recipe: Recipe, seed: Any, shared: _Shared, drawn: _Drawn, state: _State) -> _State:
    size, structure = recipe.sampler.batch_size, recipe.loss.structure
    loss = structure.unflatten([shared.loss_numbers[each] for each in range(structure.num_leaves)])
    penalised, probe_step = shared.penalised[...], drawn.probe_steps[seed]

    def step(index: Any, carry: tuple[_State, Any]) -> tuple[_State, Any]:
        (x, average, lost, probe, owed), row = carry

        def add_row(slot: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            (move, row), draw = carry, index * size + slot
            # Loaded a draw early, so that it arrives while this row's score is summed.
            following = shared.values[drawn.rows[seed, draw + 1]]
            slope = loss.slope(jnp, jnp.sum(row * x), drawn.targets[seed, draw])
            if recipe.has_weights:
                slope = slope * drawn.weights[seed, draw]
            return move + (shared.factors[index] * slope) * row, following

        shrink, owed = settle_shrink(jnp, owed + shared.shrinks[index], recipe.dtype)
        first = (-shrink * penalised * x, row)
        move, row = add_row(0, first) if size == 1 else jax.lax.fori_loop(0, size, add_row, first)
        # Mosaic needs the condition of a `where` to have the shape of its branches.
        is_due = jnp.full(x.shape, index) == probe_step
        probe = jnp.where(is_due, average if recipe.has_average else x, probe)
        if recipe.has_average:
            rate = jnp.full(x.shape, shared.rates[index])
            average, lost = blend(jnp, average, lost, x + move, rate)
        return _State(x + move, average, lost, probe, owed), row

    first = (_State(*(part[seed] for part in state)), shared.values[drawn.rows[seed, 0]])
    return jax.lax.fori_loop(0, shared.steps[0], step, first)[0]


def _launch(recipe: Recipe, interpret: bool, shared: _Shared, drawn: _Drawn, state: _State) -> Any:
    inputs, structure = jax.tree.flatten((shared, drawn, state))

    def body(*references: Any) -> None:
        seed = pl.program_id(0) if interpret else jax.lax.axis_index("seed")
        moved = _one_seed(recipe, seed, *jax.tree.unflatten(structure, references[: len(inputs)]))
        for output, part in zip(references[len(inputs) :], moved, strict=True):
            output[seed] = part

    outputs = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in state]
    if interpret:
        kernel = pl.pallas_call(body, outputs, grid=(len(state.x),), interpret=True)
    else:
        kernel = plgpu.kernel(body, out_type=outputs, grid=(len(state.x),), grid_names=("seed",))
    return _State(*kernel(*inputs))


@jax.jit(static_argnums=(0, 1, 2))
def advance(recipe: Recipe, mesh: Mesh, interpret: bool, common: Any, own: Any) -> _State:
    def on_one_device(common: Any, own: Any) -> _State:
        (shared, targets, weights, start), (key_bits, probe_steps, state) = common, own
        # One step more than is taken, for the row that is loaded early.
        steps = start + jnp.arange(len(shared.factors) + 1, dtype=jnp.int32)
        draw = functools.partial(draw_rows, recipe.sampler, num_examples=recipe.length)
        rows: Any = jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(key_bits, steps)
        rows = rows.reshape(len(key_bits), -1)
        drawn = _Drawn(rows, targets[rows], weights[rows], probe_steps - start)
        return _launch(recipe, interpret, shared, drawn, state)

    by_seed = PartitionSpec(*mesh.axis_names)
    layout: Any = {"in_specs": (PartitionSpec(), by_seed), "out_specs": by_seed}
    return jax.shard_map(on_one_device, mesh=mesh, check_vma=False, **layout)(common, own)


def _padded(array: Any, length: int) -> np.ndarray:
    """In float32, with zeros along the last axis."""
    padding = [(0, 0)] * (np.ndim(array) - 1) + [(0, length - np.shape(array)[-1])]
    return np.pad(np.asarray(array, np.float32), padding)


class PallasSGD:
    """Many seeds of SGD, spread over the devices of `mesh`."""

    def __init__(self, problem: Linear, method: Method, x0: Any, key_bits: np.ndarray, mesh: Mesh):
        recipe = self.recipe = Recipe.of(problem, method)
        self.method, self.mesh, self.seeds, self.l2 = method, mesh, len(key_bits), float(problem.l2)
        self.total = -(-self.seeds // mesh.size) * mesh.size
        draws = min(_DRAWS_A_SEED, _DRAWS * mesh.size // self.total)
        self.block = max(draws // recipe.sampler.batch_size, 1)
        width = -(-recipe.width // _THREADS) * _THREADS
        weights = np.ones(recipe.length) if problem.weights is None else problem.weights
        data = (
            _padded(problem.rows.values, width),
            _padded(np.ones(recipe.width - recipe.intercept), width),
            np.append(loss_numbers(problem.loss), 0).astype(np.float32),
            np.asarray(problem.targets, np.float32),
            np.asarray(weights, np.float32),
        )
        self.data = jax.device_put(data, NamedSharding(mesh, PartitionSpec()))
        self.key_bits, x0 = self._placed(key_bits), _padded(x0, width)
        self.restore([x0, x0, *[np.zeros_like(x0)] * 3])

    def _placed(self, array: np.ndarray) -> jax.Array:
        layout = NamedSharding(self.mesh, PartitionSpec(*self.mesh.axis_names))
        return jax.device_put(np.resize(array, (self.total, *array.shape[1:])), layout)

    def arguments(self, start: int, stop: int, probe_steps: Any) -> tuple[Any, Any]:
        """What `advance` needs for at most one block of steps."""
        tables = schedule_arguments(self.method, start, stop)
        step_sizes, size = tables["step_sizes"], self.recipe.sampler.batch_size
        columns = (-step_sizes / size, step_sizes * self.l2, tables["rates"])
        steps = np.array([stop - start], np.int32)
        shared = _Shared(*self.data[:3], *(_padded(each, self.block) for each in columns), steps)  # type: ignore[call-arg]
        return (shared, *self.data[3:], np.int32(start)), (self.key_bits, probe_steps, self.state)

    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        interpret, probes = self.mesh.devices.flat[0].platform == "cpu", self._placed(probe_steps)
        with jax.enable_x64(False):
            for first in range(start, stop, self.block):
                arguments = self.arguments(first, min(first + self.block, stop), probes)
                self.state = advance(self.recipe, self.mesh, interpret, *arguments)
        jax.block_until_ready(self.state)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [np.asarray(part)[: self.seeds] for part in self.state]

    def restore(self, arrays: list[np.ndarray]) -> None:
        self.state = _State(*map(self._placed, arrays))

    def iterates(self) -> np.ndarray:
        reported = self.state.average if self.recipe.has_average else self.state.x
        return np.asarray(reported)[: self.seeds, : self.recipe.width]

    def probes(self) -> np.ndarray:
        return np.asarray(self.state.probe)[: self.seeds, : self.recipe.width]


def gpu_kernel(problem: Linear, method: Method, mesh: Mesh, *, insist: bool) -> Any:
    if not insist:
        raise NoKernel("no kernel is known to work on this accelerator")
    if Recipe.of(problem, method).has_momentum or problem.has_l1 or problem.dtype != np.float32:
        raise NoKernel("the GPU kernel has no momentum, l1 or float64")
    if problem.rows.shape[1] > _WIDEST:
        raise NoKernel(f"the GPU kernel holds at most {_WIDEST:,} weights in registers")
    return functools.partial(PallasSGD, mesh=mesh)

"""What advances many seeds for `monte_carlo`, and how seeds are cut into chunks."""

import abc
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ..base import hashing
from ..base.errors import named
from ..base.programs import Programs
from ..base.trees import PyTree, Sealed
from ..core.loop import State, initial_state
from ..core.metrics import HostMetric, Metrics
from ..methods.base import Method
from ..problems.base import Frozen, Problem
from .devices import Processes
from .memory import bytes_of, require_memory

# The step counter is shared by all seeds, so that a `cond` on it stays a real branch.
SEED_AXES: Any = State(None, 0, 0, 0, 0)  # type: ignore[arg-type]

Piece = tuple[PyTree, Any]  # the parameters and the context of a chunk of seeds


def plain(leaf: Any) -> Any:
    """An array that NumPy can hold, which a key is not."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def restored(array: Any, like: Any) -> Any:
    """Undo `plain`."""
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if _is_key(like) else array
    )


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def chunked(tree: PyTree, size: int) -> list[PyTree]:
    """Equal chunks along axis 0, so that all share one compilation; the last repeats a seed."""
    length = len(jax.tree.leaves(tree)[0])
    indices = np.minimum(np.arange(-(-length // size) * size), length - 1).reshape(-1, size)
    return [jax.tree.map(lambda leaf, chosen=chosen: leaf[chosen], tree) for chosen in indices]


@Programs
def initial_states(problem: Problem, method: Method, start: Sealed, key: Any, seeds: Any) -> State:
    def one(seed: jax.Array) -> State:
        key_bits = hashing.bits_of_key(jax.random.fold_in(key, seed))
        return initial_state(problem, method, start, key_bits)

    return jax.vmap(one, out_axes=SEED_AXES)(seeds)


@dataclasses.dataclass(frozen=True)
class Job:
    """A study's seeds, of which this process runs its share."""

    problem: Problem
    method: Method
    start: Sealed
    key: jax.Array
    seeds: int
    processes: Processes = dataclasses.field(default_factory=Processes)
    with_probes: bool = False
    with_states: bool = False
    shares_cores: bool = False  # with other jobs that run side by side

    @property
    def own_seeds(self) -> np.ndarray:
        return self.processes.share(np.arange(self.seeds, dtype=np.uint32))

    @functools.cached_property
    def outline(self) -> State:
        """One seed's state, with shapes in place of its arrays."""
        key_bits = jax.ShapeDtypeStruct((2,), np.uint32)
        return initial_state.eval_shape(self.problem, self.method, self.start, key_bits)

    @functools.cached_property
    def state_bytes(self) -> int:
        return bytes_of(self.outline)

    def metric_sizes(self, metrics: Metrics) -> list[int]:
        """How many numbers each metric gives."""
        functions, state = metrics.functions.open(), self.outline
        own = metrics.only(
            name for name in functions if not isinstance(functions[name], HostMetric)
        )
        shapes = jax.eval_shape(Metrics.own, own, self.problem, state) if own.names else {}
        return [shapes[name].size if name in shapes else 1 for name in metrics.names]

    def require_room(self, held: int, kept: int) -> None:
        """`held` bytes for each seed in the engine, and `kept` for what is recorded."""
        # Two more copies of x exist while it is gathered, and there are keys and flags.
        working = held + 2 * bytes_of((self.outline.parameters, self.outline.context)) + 100
        require_memory(
            self.seeds * (working + kept),
            f"{named('seeds', f'{self.seeds:,}')}, each with {working:,} bytes to run and "
            f"{kept:,} to record,",
            "use fewer seeds, metrics or steps in `at`",
        )

    def initial_states(self, seeds: np.ndarray) -> State:
        return initial_states(self.problem, self.method, self.start, self.key, seeds)


class Engine(abc.ABC):
    """Holds the state of this process's seeds. What it returns on the host covers all seeds."""

    name: str
    key_bits: np.ndarray  # the key of each of this process's seeds
    problem: Problem  # placed where the pieces are
    turns: int = 1  # how many chunks a core or device takes one after another
    mesh: Mesh | None = None  # over which each piece is spread

    def __init__(self, job: Job):
        self.job, self.problem = job, job.problem

    @abc.abstractmethod
    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        """Take steps start..stop-1, keeping a copy of each seed's x at its probe step."""

    @abc.abstractmethod
    def pieces(self, *, probes: bool = False) -> list[Piece]:
        """The iterates, or the probes, in equal chunks; the last may end in padding."""

    def states(self) -> list[State]:
        """The whole states, in the chunks of `pieces`. A kernel keeps them in a form of its own."""
        raise NotImplementedError

    @abc.abstractmethod
    def snapshot(self) -> list[np.ndarray]:
        """The whole state, as arrays with a row for each seed."""

    @abc.abstractmethod
    def restore(self, arrays: list[np.ndarray], step: int) -> None: ...

    def joined(self, parts: list[PyTree]) -> PyTree:
        """Every process's chunks as one tree on the host, without padding."""

        def join(*leaves: Any) -> Any:
            own = np.concatenate([plain(leaf) for leaf in leaves])[: len(self.key_bits)]
            return restored(self.job.processes.gathered(own)[: self.job.seeds], leaves[0])

        return jax.tree.map(join, *parts)

    def outcome(self) -> tuple[PyTree, Frozen | None]:
        """The two parts of every seed's x."""
        pieces = self.pieces()
        is_split = isinstance(pieces[0][1], Frozen)
        return self.joined(
            [(parameters, context if is_split else None) for parameters, context in pieces]
        )

"""What a study ran, as objects and as the plain settings that a file keeps."""

import dataclasses
import pickle
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np

from ..base.precision import working_dtype
from ..base.trees import PyTree, functions_in
from ..core.metrics import Renamed
from ..methods.base import Method
from ..problems.base import Problem
from ..storage.fingerprints import described, plain_array, run_fingerprints, versions


@dataclasses.dataclass
class _ByValue:
    """Unpickles as `thing`, with the code of its functions."""

    thing: object

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(self.thing),)


def _picklable(thing: object) -> object:
    """`pickle` stores a function by its name, and a lambda or an optax optimiser has none."""
    try:
        pickle.dumps(functions_in(thing))
    except (pickle.PicklingError, AttributeError, TypeError):
        return _ByValue(thing)
    return thing


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """What a study ran, kept so that checks can build bounds and replay the same paths."""

    problem: Problem
    method: Method
    x0: PyTree | None
    steps: int
    x64: bool = dataclasses.field(default_factory=lambda: working_dtype() == np.float64)
    # Of several processes that ran one study together, only one writes files.
    is_writer: bool = True
    # A replay is as quiet as the run was.
    progress: bool = True
    # The metrics that are the user's functions, of which one may be named like a built-in one.
    own_metrics: tuple[str, ...] = ()
    renamed: Renamed = ()

    def __deepcopy__(self, _: object) -> Self:
        """Nothing in it changes, and copies of its functions would be compiled again."""
        return self

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[object, ...]]:
        return type(self), tuple(map(_picklable, vars(self).values()))

    def settings(self) -> dict[str, Any]:
        with jax.enable_x64(self.x64):
            fingerprints = run_fingerprints(self.problem, self.method, self.x0)
        return {
            "problem": described(self.problem),
            "method": described(self.method),
            "steps": self.steps,
            "x64": self.x64,
            "fingerprints": fingerprints,
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Saved:
    """What a file knows about a study in place of its `Setup`."""

    settings: dict[str, Any]
    counts: np.ndarray | None


def study_settings(
    setup: Setup | None, key: jax.Array, seeds: int, metrics: Iterable[str], backend: str
) -> dict[str, Any]:
    return ({} if setup is None else setup.settings()) | {
        "seeds": seeds,
        "key": {"impl": str(jax.random.key_impl(key)), "data": plain_array(key).tolist()},
        "metrics": list(metrics),
        "backend": backend,
        "versions": versions(),
    }

"""What a study ran, as objects and as the plain settings that a file keeps."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ..base.precision import working_dtype
from ..methods.base import Method
from ..problems.base import Problem
from ..storage.fingerprints import described, plain_array, run_fingerprints, versions


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """What a study ran, kept so that checks can build bounds and replay the same paths."""

    problem: Problem
    method: Method
    x0: Any
    steps: int
    x64: bool = dataclasses.field(default_factory=lambda: working_dtype() == np.float64)
    # Of several processes that ran one study together, only one writes files.
    is_writer: bool = True
    # A replay is as quiet as the run was.
    progress: bool = True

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
    setup: Setup | None, key: Any, seeds: int, metrics: Iterable[str], backend: str
) -> dict[str, Any]:
    return ({} if setup is None else setup.settings()) | {
        "seeds": seeds,
        "key": {"impl": str(jax.random.key_impl(key)), "data": plain_array(key).tolist()},
        "metrics": list(metrics),
        "backend": backend,
        "versions": versions(),
    }

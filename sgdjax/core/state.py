"""Where a run stands."""

from typing import Any

import equinox as eqx
import jax

from ..base.trees import PyTree
from ..problems.base import assembled


class State(eqx.Module):
    """Where a run stands: `.x`, after `.step` steps, and what the method keeps in `.memory`."""

    step: jax.Array
    key_bits: jax.Array
    parameters: PyTree
    memory: Any
    context: Any

    @property
    def x(self) -> PyTree:
        return assembled(self.parameters, self.context)

"""Results that cannot be changed through the arrays that they hand out."""

import jax
import numpy as np


class Immutable:
    """A dataclass that takes over its NumPy arrays and makes them read-only, also in a copy."""

    def __post_init__(self) -> None:
        for leaf in jax.tree.leaves(list(vars(self).values())):
            if isinstance(leaf, np.ndarray):
                leaf.flags.writeable = False

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        Immutable.__post_init__(self)

"""Which examples a step sees. The rows depend on the key and the step alone."""

from .base import Sampler, require_independent, require_shuffled
from .batch import Batch, Examples, draw_rows, require_rows_in_range
from .epochs import Cyclic, Reshuffle, ShuffleOnce
from .independent import Importance, WithoutReplacement, WithReplacement

BUILT_IN_SAMPLERS = (WithReplacement, WithoutReplacement, Reshuffle, ShuffleOnce, Cyclic)

__all__ = [
    "BUILT_IN_SAMPLERS",
    "Batch",
    "Cyclic",
    "Examples",
    "Importance",
    "Reshuffle",
    "Sampler",
    "ShuffleOnce",
    "WithReplacement",
    "WithoutReplacement",
    "draw_rows",
    "require_independent",
    "require_rows_in_range",
    "require_shuffled",
]

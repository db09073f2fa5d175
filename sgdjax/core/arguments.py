"""The types of the arguments that many public functions share."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ..methods.base import Method, Transformation
from ..problems.facts import Constants

MethodLike: TypeAlias = Method | Transformation
ConstantsLike: TypeAlias = Constants | Mapping[str, float | bool | None] | None
Steps: TypeAlias = int | Sequence[int] | np.ndarray
_Metric: TypeAlias = str | Callable[..., object] | Mapping[str, object]
MetricsLike: TypeAlias = _Metric | Sequence[_Metric] | None

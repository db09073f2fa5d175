"""Picking the fused kernel for a problem and a method, or saying why none fits."""

from typing import Any

from ..methods.averaged import unwrapped
from ..methods.base import Method
from ..methods.sgd import SGD
from ..problems import learners
from ..problems.base import Problem
from ..problems.linear import Linear
from ..problems.rows import SparseRows
from ..sampling import BUILT_IN_SAMPLERS

# Exact types, because a subclass may override anything that a kernel would ignore.
_ONE_SCORE = (
    learners.LeastSquares,
    learners.Huber,
    learners.Logistic,
    learners.Hinge,
    learners.SquaredHinge,
    learners.Perceptron,
)


class NoKernel(ValueError):
    """No fused kernel fits."""


def has_compiled_loss(problem: Problem) -> bool:
    return type(problem) in _ONE_SCORE


def pick_kernel(problem: Problem, method: Method, *, insist: bool) -> Any:
    """The class that runs this study fused. Unless `insist`, only where it is known to win."""
    sgd, weighting = unwrapped(method)
    if not (isinstance(problem, Linear) and has_compiled_loss(problem)):
        raise NoKernel(f"{type(problem).__name__} is not a built-in linear problem with one score")
    if type(sgd) is not SGD:
        raise NoKernel(f"the method is {type(sgd).__name__}, not SGD or Averaged(SGD)")
    if sgd.preconditioner is not None:
        raise NoKernel("the method has a preconditioner")
    if type(sgd.sampler) not in BUILT_IN_SAMPLERS or sgd.sampler.grows:
        raise NoKernel("the sampler is not a built-in one with a fixed batch size")
    if weighting is not None and weighting.weights is not None:
        raise NoKernel("the average has a schedule of weights")
    if isinstance(problem.rows, SparseRows):
        if sgd.momentum is not None or problem.has_l1:
            raise NoKernel("momentum and l1 touch every weight, but the rows are stored sparse")
        from .sparse import SparseSGD

        return SparseSGD
    if not insist and any(device.platform != "cpu" for device in problem.rows.values.devices()):
        raise NoKernel("the data is on an accelerator")
    from .dense import DenseSGD

    return DenseSGD

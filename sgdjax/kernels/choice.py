"""Picking the fused kernel for a problem and a method, or saying why none fits."""

from typing import Any

from jax.sharding import Mesh

from ..base.guarantees import HypothesesNotMet
from ..methods.averaged import unwrapped
from ..methods.base import Method, declared_recursion
from ..methods.sgd import SGD
from ..problems import learners
from ..problems.base import Problem
from ..problems.linear import Linear
from ..problems.rows import SparseRows
from ..sampling import BUILT_IN_SAMPLERS
from .refusal import NoKernel

# Exact types, because a subclass may override anything that a kernel would ignore.
_ONE_SCORE = (
    learners.LeastSquares,
    learners.Huber,
    learners.Logistic,
    learners.Hinge,
    learners.SquaredHinge,
    learners.Perceptron,
)


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def has_compiled_loss(problem: Problem) -> bool:
    return type(problem) in _ONE_SCORE


def pick_kernel(problem: Problem, method: Method, mesh: Mesh, *, insist: bool) -> Any:
    """What runs this study fused. Unless `insist`, only where it is known to work and to win."""
    sgd, weighting = unwrapped(method)
    if not (isinstance(problem, Linear) and has_compiled_loss(problem)):
        raise NoKernel(f"{type(problem).__name__} is not a built-in linear problem with one score")
    if type(sgd) is not SGD:
        raise NoKernel(f"the method is {type(sgd).__name__}, not SGD or Averaged(SGD)")
    try:
        declared_recursion(problem, method).require_only("momentum", "averaging")
    except HypothesesNotMet as reason:
        raise NoKernel(str(reason)) from None
    if type(sgd.sampler) not in BUILT_IN_SAMPLERS or sgd.sampler.grows:
        raise NoKernel("the sampler is not a built-in one with a fixed batch size")
    if weighting is not None and weighting.weights is not None:
        raise NoKernel("the average has a schedule of weights")
    if isinstance(problem.rows, SparseRows):
        if sgd.momentum is not None or problem.has_l1:
            raise NoKernel("momentum and l1 touch every weight, but the rows are stored sparse")
        from .sparse import SparseSGD

        return SparseSGD
    platform = platform_of(mesh)
    if platform == "gpu":
        from .gpu import gpu_kernel

        return gpu_kernel(problem, method, mesh, insist=insist)
    if platform != "cpu" and not insist:
        raise NoKernel("no kernel is known to work on this accelerator")
    from .dense import DenseSGD

    return DenseSGD

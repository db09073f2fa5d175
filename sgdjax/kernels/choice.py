"""Picking the fused kernel for a problem and a method, or saying why none fits."""

import functools
from typing import Any

import numpy as np
from jax.sharding import Mesh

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
_GPU_WIDTH = 2048


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


class NoKernel(ValueError):
    """No fused kernel fits."""


def has_compiled_loss(problem: Problem) -> bool:
    return type(problem) in _ONE_SCORE


def _gpu_kernel(problem: Linear, sgd: SGD, mesh: Mesh) -> Any:
    if sgd.momentum is not None or problem.has_l1 or problem.dtype != np.float32:
        raise NoKernel("the GPU kernel has no momentum, l1 or float64")
    if problem.rows.shape[1] > _GPU_WIDTH:
        raise NoKernel(f"the GPU kernel holds at most {_GPU_WIDTH:,} weights in registers")
    from .gpu import PallasSGD

    return functools.partial(PallasSGD, mesh=mesh)


def pick_kernel(problem: Problem, method: Method, mesh: Mesh, *, insist: bool) -> Any:
    """What runs this study fused. Unless `insist`, only where it is known to work and to win."""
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
    platform = platform_of(mesh)
    if platform != "cpu" and not insist:
        raise NoKernel("no kernel is known to work on this accelerator")
    if platform == "gpu":
        return _gpu_kernel(problem, sgd, mesh)
    from .dense import DenseSGD

    return DenseSGD

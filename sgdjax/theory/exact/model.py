"""The second-order model of a linear problem at its optimum, which for least squares is exact.

With e = x - x*, example j has the gradient (h_j·a_j'e + d_j)·a_j plus that of the penalty.
"""

import functools
from typing import Any

import numpy as np

from ...base.precision import notes
from ...problems.base import Problem
from ...problems.facts import NoOptimum
from ...problems.host import DENSE_WIDTH, HostLinear, by_row, on_host
from ...problems.linear import Linear
from ...problems.losses import SquaredLoss
from ...problems.optimum import linear_optimum
from ...problems.rows import is_sparse
from ..dynamics import HypothesesNotMet, require

_BLOCK = 8192


class QuadraticModel:
    def __init__(self, host: HostLinear):
        try:
            best = linear_optimum(host)
        except NoOptimum as error:
            raise HypothesesNotMet(str(error).rstrip(".")) from None
        require(best.is_certified, "the optimum could not be certified; set l2 > 0")
        self.host, self.minimiser, self.minimum = host, best.x, best.value
        curvatures = host.loss.curvature(np, host.matrix @ best.x, host.targets)
        self.curvatures = host.weights * curvatures
        self.slopes = host.weights * host.slopes(best.x)
        self.covariance = self.gram(self.curvatures)
        self.hessian = self.covariance + host.l2 * np.diag(host.mask)
        self.mean_slope = host.matrix.T @ self.slopes / host.length

    def _blocks(self) -> Any:
        for start in range(0, self.host.length, _BLOCK):
            yield slice(start, start + _BLOCK), self.host.matrix[start : start + _BLOCK]

    def gram(self, factors: np.ndarray) -> np.ndarray:
        """The plain mean of factor_j·a_j a_j'."""
        weights = self.host.weights
        return self.host.gram(
            np.divide(factors, weights, np.zeros(len(weights)), where=weights > 0)
        )

    def noise(self, second_moment: np.ndarray) -> np.ndarray:
        """The part of one example's gradient covariance that grows with E ee'."""
        scores_sq = np.empty(self.host.length)
        for rows, block in self._blocks():
            product = block @ second_moment
            pairs = block.multiply(product) if is_sparse(block) else block * product
            scores_sq[rows] = np.ravel(pairs.sum(axis=1))
        shared = self.covariance @ second_moment @ self.covariance
        return self.gram(self.curvatures**2 * scores_sq) - shared

    @functools.cached_property
    def noise_at_optimum(self) -> np.ndarray:
        """Γ, the covariance of one example's gradient at x*."""
        return self.gram(self.slopes**2) - np.outer(self.mean_slope, self.mean_slope)

    @functools.cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian's nonzero eigenvalues and their vectors. No step leaves their span."""
        values, vectors = np.linalg.eigh(self.hessian)
        kept = values > len(values) * np.finfo(float).eps * values[-1]
        return values[kept], vectors[:, kept]

    @functools.cached_property
    def variance_terms(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Q, q and σ*² in V(x) = e'Qe + 2q'e + σ*²."""
        host, sizes = self.host, self.curvatures * self.host.row_norms_sq
        square = self.gram(sizes * self.curvatures) - self.covariance @ self.covariance
        linear = host.matrix.T @ (sizes * self.slopes) / host.length
        return square, linear - self.covariance @ self.mean_slope, host.variance(self.minimiser)

    @functools.cached_property
    def growth_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """V as a quadratic in ∇f, diagonalised: its curvatures, and its half slopes."""
        (values, vectors), (square, linear, _) = self.spectrum, self.variance_terms
        inverse = by_row(1 / values, vectors.T)
        curvatures, axes = np.linalg.eigh(inverse @ square @ inverse.T)
        return curvatures, axes.T @ inverse @ linear


def is_least_squares(problem: Problem) -> bool:
    return isinstance(problem, Linear) and isinstance(problem.loss, SquaredLoss)


def local_model(problem: Problem) -> QuadraticModel:
    name = type(problem).__name__
    if not isinstance(problem, Linear) or len(problem.shape) > 1 or not problem.is_smooth:
        extra = " with an l1 penalty" * problem.has_l1
        raise HypothesesNotMet(f"{name}{extra} has no second-order model of one score per example")
    require(
        problem.shape[0] <= DENSE_WIDTH,
        f"the problem has {problem.shape[0]:,} features, and second moments are formed for up to "
        f"{DENSE_WIDTH:,}; use monte_carlo",
    )
    cache = notes(problem)
    if "quadratic" not in cache:
        cache["quadratic"] = QuadraticModel(on_host(problem))
    return cache["quadratic"]


def exact_model(problem: Problem) -> QuadraticModel:
    require(
        is_least_squares(problem) and not problem.has_l1,
        f"exact results need LeastSquares without l1, and the problem is {problem!r}",
    )
    return local_model(problem)

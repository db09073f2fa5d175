"""A linear problem in float64 NumPy, from the data as the user gave it."""

import dataclasses
import functools
from typing import Any

import numpy as np

from .losses import Loss
from .rows import is_sparse

# Up to this many features, d × d matrices are formed; beyond it, only products with them.
DENSE_WIDTH = 1024


def by_row(factors: Any, values: np.ndarray) -> np.ndarray:
    """Multiply along the first axis."""
    return (values.T * factors).T


@dataclasses.dataclass(eq=False)
class HostLinear:
    matrix: Any
    targets: np.ndarray
    weights: np.ndarray
    loss: Loss
    l2: float
    l1: float
    intercept: bool
    # The shape of one example's score: () or (classes,).
    outputs: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.length, self.width = self.matrix.shape
        self.shape, self.shares = (self.width, *self.outputs), self.weights / self.length
        self.mask = np.ones(self.width)
        self.mask[self.width - self.intercept :] = 0

    def compact(self) -> tuple["HostLinear", Any]:
        """This problem and the columns that it keeps: only the used ones, if most are empty."""
        if not is_sparse(self.matrix) or 2 * self.matrix.nnz >= self.width:
            return self, slice(None)
        from scipy.sparse import csr_array

        kept = np.union1d(self.matrix.indices, [self.width - 1])
        parts = (self.matrix.data, np.searchsorted(kept, self.matrix.indices), self.matrix.indptr)
        matrix = csr_array(parts, shape=(self.length, len(kept)))
        return dataclasses.replace(self, matrix=matrix), kept

    def pull_back(self, slopes: np.ndarray) -> np.ndarray:
        """The weighted mean of slope_j·a_j."""
        return self.matrix.T @ by_row(self.shares, slopes)

    def penalty(self, x: np.ndarray) -> float:
        x = by_row(self.mask, x)
        return float(self.l2 / 2 * np.sum(x**2) + self.l1 * np.sum(np.abs(x)))

    def value(self, x: np.ndarray) -> float:
        losses = self.loss.value(np, self.matrix @ x, self.targets)
        return float(np.sum(self.shares * losses)) + self.penalty(x)

    def slopes(self, x: np.ndarray) -> np.ndarray:
        return self.loss.slope(np, self.matrix @ x, self.targets)

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return self.pull_back(self.slopes(x)) + self.l2 * by_row(self.mask, x)

    def variance(self, x: np.ndarray, row_weights: np.ndarray | float = 1.0) -> float:
        """V(x), the variance of one example's gradient, as a sampler weights it."""
        slopes = self.slopes(x)
        sizes = (slopes**2).reshape(self.length, -1).sum(axis=1)
        second_moment = np.sum(self.shares * self.weights * row_weights * sizes * self.row_norms_sq)
        return max(float(second_moment - np.sum(self.pull_back(slopes) ** 2)), 0.0)

    def gram(self, factors: Any = 1.0) -> np.ndarray:
        """The weighted mean of factor_j·a_j a_j'."""
        factors = self.shares * factors
        if is_sparse(self.matrix):
            return (self.matrix.T @ self.matrix.multiply(factors[:, None]).tocsr()).toarray()
        total = np.zeros((self.width, self.width))
        for start in range(0, self.length, 8192):
            block = self.matrix[start : start + 8192]
            total += block.T @ by_row(factors[start : start + 8192], block)
        return total

    def top_eigenvalue(self, scale: float, ridge: float) -> float:
        """The largest eigenvalue of scale·covariance plus `ridge` on the penalised entries."""
        if self.width <= DENSE_WIDTH:
            envelope = scale * self.covariance + ridge * np.diag(self.mask)
            return float(np.linalg.eigvalsh(envelope)[-1])
        if not self.row_norms_sq.any():
            return ridge

        from scipy.sparse.linalg import LinearOperator, eigsh

        def product(vector: np.ndarray) -> np.ndarray:
            return scale * self.pull_back(self.matrix @ vector) + ridge * self.mask * vector

        operator = LinearOperator((self.width, self.width), product, dtype=float)
        start = np.random.default_rng(0).standard_normal(self.width)
        return float(eigsh(operator, 1, v0=start, tol=1e-10, return_eigenvectors=False)[0])

    def squares_times(self, vector: np.ndarray, *, by_column: bool) -> np.ndarray:
        """The product of the entrywise square of the matrix (or of its transpose) and a vector."""
        if not is_sparse(self.matrix):
            pattern = "ij,ij,i->j" if by_column else "ij,ij,j->i"
            return np.einsum(pattern, self.matrix, self.matrix, vector)
        # In blocks, so that a large matrix is never held twice.
        blocks = [slice(start, start + 65536) for start in range(0, self.length, 65536)]
        if by_column:
            parts = (self.matrix[block].power(2).T @ vector[block] for block in blocks)
            return sum(parts, np.zeros(self.width))
        return np.concatenate([self.matrix[block].power(2) @ vector for block in blocks])

    @functools.cached_property
    def row_norms_sq(self) -> np.ndarray:
        return self.squares_times(np.ones(self.width), by_column=False)

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        return self.gram()

    @functools.cached_property
    def quadratic_hessian(self) -> np.ndarray:
        """The Hessian that least squares has on this data."""
        return self.covariance + self.l2 * np.diag(self.mask)

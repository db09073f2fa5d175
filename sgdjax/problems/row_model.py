"""The second-order model of a linear problem at its optimum, which for least squares is exact.

With e = x - x*, example j has the gradient (h_j·a_j'e + d_j)·a_j plus that of the penalty.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from ..base.guarantees import HypothesesNotMet, require
from ..base.precision import kept
from ..base.trees import Array
from .facts import NoOptimum
from .host import DENSE_WIDTH, HostLinear
from .quadratic_model import TENSOR_WIDTH, QuadraticModel
from .rows import is_sparse
from .solver import linear_optimum

_BLOCK = 8192
MAX_ENTRIES = 2**27


class _ByRows(eqx.Module):
    """The covariance from `rows` and `slopes`, or from the `tensor` that sums over them once."""

    mean_gradient: Array
    rows: Any = None
    slopes: Any = None
    tensor: Any = None

    def __call__(self, moment: Any) -> Any:
        if self.tensor is not None:
            second = (self.tensor @ moment.ravel()).reshape(moment.shape)
        else:
            slopes_sq = ((self.slopes @ moment) * self.slopes).sum(axis=1)
            second = self.rows.T @ (slopes_sq[:, None] * self.rows)
        return second - self.mean_gradient @ moment @ self.mean_gradient.T


class RowModel(QuadraticModel):
    def __init__(self, host: HostLinear, row_weights: np.ndarray | None = None):
        require(
            host.width <= DENSE_WIDTH,
            f"the problem has {host.width:,} features, and second moments are formed for up to "
            f"{DENSE_WIDTH:,}; use monte_carlo",
        )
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
        # A weighted draw keeps its mean, and has w_j times the second moment.
        self.row_weights = np.ones(host.length) if row_weights is None else row_weights
        self.mean_slope = host.matrix.T @ self.slopes / host.length

    def drawn_with(self, row_weights: np.ndarray | None) -> "RowModel":
        if row_weights is None:
            return self
        name, host = hashlib.sha256(row_weights.tobytes()).digest(), self.host
        return kept(self, name, lambda: RowModel(host, row_weights))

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
        scores_sq = np.empty(self.host.length)
        for rows, block in self._blocks():
            product = block @ second_moment
            pairs = block.multiply(product) if is_sparse(block) else block * product
            scores_sq[rows] = np.ravel(pairs.sum(axis=1))
        shared = self.covariance @ second_moment @ self.covariance
        return self.gram(self.row_weights * self.curvatures**2 * scores_sq) - shared

    @functools.cached_property
    def noise_at_optimum(self) -> np.ndarray:
        return self.gram(self.row_weights * self.slopes**2) - np.outer(
            self.mean_slope, self.mean_slope
        )

    @functools.cached_property
    def variance_terms(self) -> tuple[np.ndarray, np.ndarray, float]:
        host, sizes = self.host, self.row_weights * self.curvatures * self.host.row_norms_sq
        square = self.gram(sizes * self.curvatures) - self.covariance @ self.covariance
        linear = host.matrix.T @ (sizes * self.slopes) / host.length
        return (
            square,
            linear - self.covariance @ self.mean_slope,
            host.variance(self.minimiser, self.row_weights),
        )

    def _prefers_tensor(self, uses: float) -> bool:
        width = self.host.width + 1
        is_worth_it = 2 * width**2 <= self.host.length and width**2 <= 4 * uses
        return width <= TENSOR_WIDTH + 1 and is_worth_it

    def covariance_work(self) -> float:
        length, width = self.host.length, self.host.width + 1
        if length * width > MAX_ENTRIES:
            return np.inf
        return 4 * width**4 if self._prefers_tensor(np.inf) else 2 * length * width**2

    def covariance_map(self, uses: int) -> Callable[[Array], Array]:
        matrix, length = self.host.matrix, self.host.length
        require(
            length * self.host.width <= MAX_ENTRIES,
            f"the data has {length * self.host.width:,} entries when dense, above the limit of "
            f"{MAX_ENTRIES:,}; use monte_carlo",
        )
        matrix = matrix.toarray() if is_sparse(matrix) else matrix
        rows = np.pad(matrix, ((0, 0), (0, 1))) / length**0.5
        slopes = np.column_stack([matrix * self.curvatures[:, None], self.slopes])
        mean_gradient = rows.T @ slopes / length**0.5
        slopes *= np.sqrt(self.row_weights)[:, None]
        if not self._prefers_tensor(uses):
            return _ByRows(mean_gradient, rows, slopes)

        def squares(block: np.ndarray) -> np.ndarray:
            return np.einsum("ji,jk->jik", block, block).reshape(len(block), -1)

        blocks = (slice(start, start + 2048) for start in range(0, length, 2048))
        fourth = sum(squares(rows[block]).T @ squares(slopes[block]) for block in blocks)
        return _ByRows(mean_gradient, tensor=fourth)

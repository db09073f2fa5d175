"""The second-order model of a problem at its optimum, in terms of e = x - x*.

A moment is E zz' for z = (e, 1), so that one matrix holds both E ee' and E e.
"""

import abc
import functools
from collections.abc import Callable

import numpy as np

from ..base.guarantees import require
from ..base.trees import Array
from .host import by_row

# Up to this width the draws' fourth moments fit in cache, and replace the pass over the data.
TENSOR_WIDTH = 32


class QuadraticModel(abc.ABC):
    """f = minimum + e'He/2, where one draw's gradient is He plus noise that is affine in e."""

    hessian: np.ndarray
    minimiser: np.ndarray
    minimum: float

    @property
    @abc.abstractmethod
    def noise_at_optimum(self) -> np.ndarray:
        """Γ, the covariance of one draw's gradient at x*."""

    @abc.abstractmethod
    def noise(self, second_moment: np.ndarray) -> np.ndarray:
        """The part of that covariance that grows with E ee'."""

    @property
    @abc.abstractmethod
    def variance_terms(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Q, q and σ*² in V(x) = e'Qe + 2q'e + σ*²."""

    @abc.abstractmethod
    def covariance_map(self, uses: int) -> Callable[[Array], Array]:
        """Moment -> the whole covariance, in the moment's shape: a pytree that JAX can call."""

    def drawn_with(self, row_weights: np.ndarray | None) -> "QuadraticModel":
        """The model when row j is drawn with probability 1/(m·w_j), and weighted by w_j."""
        require(row_weights is None, "the problem's model does not cover row weights")
        return self

    def covariance_work(self) -> float:
        """The multiplications in one call of that map."""
        return 0

    @functools.cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The Hessian's nonzero eigenvalues and their vectors. No step leaves their span."""
        values, vectors = np.linalg.eigh(self.hessian)
        kept = values > len(values) * np.finfo(float).eps * values[-1]
        return values[kept], vectors[:, kept]

    @functools.cached_property
    def growth_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """V as a quadratic in ∇f, diagonalised: its curvatures, and its half slopes."""
        (values, vectors), (square, linear, _) = self.spectrum, self.variance_terms
        inverse = by_row(1 / values, vectors.T)
        curvatures, axes = np.linalg.eigh(inverse @ square @ inverse.T)
        return curvatures, axes.T @ inverse @ linear

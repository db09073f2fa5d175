"""Populations with Gaussian features, whose expected risk needs no sampling."""

import abc
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..base import hashing
from ..base.precision import Precise, to_host
from ..base.settings import count, number
from ..base.trees import PyTree
from ..problems.base import Problem
from ..problems.learners import LeastSquares, Logistic
from ..problems.linear import Linear
from ..problems.rows import as_numbers
from .populations import Stream

_NODES, _SHARES = np.polynomial.legendre.leggauss(48)
# Below this variance, a series replaces a quadrature whose square root has no derivative at 0.
_SMALL_VARIANCE = 1e-4


def _half_line(xp: ModuleType, deviation: Any) -> tuple[Any, Any]:
    """Points |s| and their weights, for the mean of a function that falls like exp(-|s|)."""
    end = xp.minimum(9, 36 / deviation)
    points = end * xp.asarray((_NODES + 1) / 2, end.dtype)
    density = xp.exp(-(points**2) / 2) / (2 * np.pi) ** 0.5
    return deviation * points, end * xp.asarray(_SHARES, end.dtype) * density


def _mean_softplus(xp: ModuleType, variance: Any) -> Any:
    """E log(1 + exp(s)) for a centred Gaussian s."""
    is_small = variance < _SMALL_VARIANCE
    deviation = xp.sqrt(xp.where(is_small, 1, variance))
    points, shares = _half_line(xp, deviation)
    mean = deviation / (2 * np.pi) ** 0.5 + xp.sum(shares * xp.log1p(xp.exp(-points)))
    return xp.where(is_small, float(np.log(2)) + variance / 8 - variance**2 / 64, mean)


def _mean_curvature(variance: float) -> float:
    """E σ'(s) for a centred Gaussian s."""
    points, shares = _half_line(np, np.sqrt(max(variance, 1e-300)))
    return float(shares @ (0.25 / np.cosh(points / 2) ** 2))


def _normal(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """The same draws whatever the x64 flag. Unrolled, it compiles faster than JAX's own."""
    key_bits = hashing.bits_of_key(key)
    bits = hashing.threefry((key_bits[0], key_bits[1]), *jnp.indices(shape, jnp.uint32))[0]
    return 2**0.5 * jax.lax.erf_inv(((bits >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1)


def _covariance_root(covariance: ArrayLike | None, size: int) -> np.ndarray:
    """The Cholesky factor, or its diagonal alone."""
    matrix = np.ones(size) if covariance is None else as_numbers("covariance", covariance)
    matrix = np.asarray(matrix, np.float64)
    if matrix.shape not in ((size,), (size, size)):
        raise ValueError(
            f"covariance has shape {matrix.shape}, but truth has {size} entries; pass {size} "
            f"variances or a {size} × {size} matrix."
        )
    least = matrix.min() if matrix.ndim == 1 else np.linalg.eigvalsh(matrix)[0]
    if least <= 0 or not np.allclose(matrix, matrix.T, atol=1e-6 * np.abs(matrix).max()):
        raise ValueError(
            f"covariance is not symmetric and positive definite (its least eigenvalue is "
            f"{least:.3g}); correct it, or drop the features that depend on others."
        )
    return np.sqrt(matrix) if matrix.ndim == 1 else np.linalg.cholesky(matrix)


class Gaussian(Stream):
    """Features are root·z for a standard z. The root is triangular, so the first `width` of them
    depend on the first `width` entries of z alone."""

    template: Linear
    stored_root: Precise
    # The true score is signal·z.
    stored_signal: Precise

    def _set_up(
        self,
        learner: type[Linear],
        truth: ArrayLike,
        covariance: ArrayLike | None,
        width: int | None,
        l2: float,
    ) -> None:
        truth = np.asarray(as_numbers("truth", truth), np.float64)
        if truth.ndim != 1 or not truth.size:
            raise ValueError(f"truth has shape {truth.shape}; pass one weight for each feature.")
        width = len(truth) if width is None else count("width", width, maximum=len(truth))
        root = _covariance_root(covariance, len(truth))
        self.stored_signal = Precise(truth * root if root.ndim == 1 else truth @ root)
        self.stored_root = Precise(root[:width] if root.ndim == 1 else root[:width, :width])
        self._set_template(learner(np.zeros((2, width)), np.array([-1, 1]), l2=l2))

    @property
    def root(self) -> jax.Array:
        return self.stored_root.rounded

    @property
    def signal(self) -> jax.Array:
        return self.stored_signal.rounded

    def __repr__(self) -> str:
        seen, size = len(self.root), len(self.signal)
        return f"{type(self).__name__}({f'{seen} of ' * (seen < size)}{size} features)"

    @abc.abstractmethod
    def _targets(self, scores: jax.Array, noise: jax.Array) -> jax.Array:
        """Targets from the true scores and a standard normal for each."""

    def _fresh(self, key: jax.Array, examples: int) -> Problem:
        normal = _normal(key, (examples, len(self.signal) + 1)).astype(self.template.dtype)
        seen = normal[:, : len(self.root)]
        is_diagonal = self.root.ndim == 1
        features = (
            seen * self.root if is_diagonal else jnp.dot(seen, self.root.T, precision="highest")
        )
        scores = jnp.sum(normal[:, :-1] * self.signal, axis=1)
        return self.template.with_data(features, self._targets(scores, normal[:, -1]))

    def _whitened(self, x: PyTree) -> jax.Array:
        """The v such that x scores an example v·z."""
        x = self.template.checked(x)
        seen = x * self.root if self.root.ndim == 1 else jnp.dot(x, self.root, precision="highest")
        return jnp.pad(seen, (0, len(self.signal) - len(seen)))

    @abc.abstractmethod
    def _least_risk(self, x0: PyTree | None) -> float: ...

    def _variances(self) -> tuple[float, float]:
        """Of the part of the true score that the learner can see, and of the rest."""
        squares = to_host(self.stored_signal) ** 2
        return float(squares[: len(self.root)].sum()), float(squares[len(self.root) :].sum())


class GaussianLeastSquares(Gaussian):
    """Least squares on features a ~ N(0, covariance), with targets a·truth + noise·N(0, 1).

    As a problem, it gives SGD fresh examples at every step. Its excess risk is exactly
    (x - truth)'·covariance·(x - truth)/2, and its `bayes_risk` is noise²/2.

    Args:
        truth: the weights that make the targets.
        covariance: a matrix, or a vector of variances; the identity by default.
        noise: the standard deviation of the noise.
        width: the learner sees only this many leading features, which makes a smaller family.
        l2: the ridge penalty of its training sets.
    """

    noise: Any

    def __init__(
        self,
        truth: ArrayLike,
        *,
        covariance: ArrayLike | None = None,
        noise: float = 1.0,
        width: int | None = None,
        l2: float = 0,
    ):
        self._set_up(LeastSquares, truth, covariance, width, l2)
        self.noise = number("noise", noise)
        self.bayes_risk = float(self.noise) ** 2 / 2

    def _targets(self, scores: jax.Array, noise: jax.Array) -> jax.Array:
        return scores + self.noise * noise

    def _least_risk(self, x0: PyTree | None) -> float:
        return (float(self.noise) ** 2 + self._variances()[1]) / 2

    def excess_risk(self, x: PyTree) -> jax.Array:
        """`expected_risk` above `bayes_risk`, to full relative precision however small it is."""
        return jnp.sum((self._whitened(x) - self.signal) ** 2) / 2

    def expected_risk(self, x: PyTree) -> jax.Array:
        """The mean loss of x on the whole population, without penalties."""
        return self.excess_risk(x) + self.noise**2 / 2


class GaussianLogistic(Gaussian):
    """Logistic regression on features a ~ N(0, covariance), with P(y = +1) = σ(a·truth).

    As a problem, it gives SGD fresh examples at every step. By Stein's lemma its expected risk
    is E log(1 + exp(a·x)) - Cov(a·x, a·truth)·E σ'(a·truth), in which both means are
    one-dimensional integrals; they are computed to rounding error.

    Args:
        truth: the weights that make the labels.
        covariance: a matrix, or a vector of variances; the identity by default.
        width: the learner sees only this many leading features, which makes a smaller family.
        l2: the ridge penalty of its training sets. Small sets are separable, and need one.
    """

    curvature: Any

    def __init__(
        self,
        truth: ArrayLike,
        *,
        covariance: ArrayLike | None = None,
        width: int | None = None,
        l2: float = 0,
    ):
        self._set_up(Logistic, truth, covariance, width, l2)
        variance = sum(self._variances())
        self.curvature = np.array(_mean_curvature(variance))
        self.bayes_risk = float(_mean_softplus(np, variance) - variance * self.curvature)

    def _targets(self, scores: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.where(jax.scipy.special.ndtr(noise) < jax.nn.sigmoid(scores), 1.0, -1.0)

    def _least_risk(self, x0: PyTree | None) -> float:
        from scipy.optimize import brentq

        # The best x scores a multiple of the part of the true score that it can see.
        seen, hidden = self._variances()
        if seen + hidden == seen or seen == 0:
            return float(_mean_softplus(np, seen) - seen * self.curvature)
        scale = brentq(lambda t: t * _mean_curvature(t * t * seen) - self.curvature, 0, 1 + 1e-9)
        return float(_mean_softplus(np, scale**2 * seen) - scale * seen * self.curvature)

    def expected_risk(self, x: PyTree) -> jax.Array:
        """The mean loss of x on the whole population, without penalties."""
        whitened = self._whitened(x)
        variance, overlap = jnp.sum(whitened * jnp.stack([whitened, self.signal]), axis=1)
        return _mean_softplus(jnp, variance) - overlap * self.curvature

"""A linear problem's smoothness, strong convexity and gradient noise, from its data."""

import numpy as np

from .facts import Constants, NoOptimum
from .host import DENSE_WIDTH, HostLinear
from .rows import is_sparse
from .solver import linear_optimum


def _smoothness(host: HostLinear) -> float:
    bound = host.loss.curvature_bound
    return bound if bound == np.inf else host.top_eigenvalue(bound, host.l2)


def _example_smoothness(host: HostLinear, row_weights: np.ndarray) -> np.ndarray:
    bound = host.loss.curvature_bound
    if bound == np.inf:
        return np.full(host.length, bound)
    return bound * (row_weights * host.weights * host.row_norms_sq) + host.l2


def _strong_convexity(host: HostLinear) -> float:
    from_ridge = 0.0 if host.intercept else host.l2
    if not host.loss.is_quadratic or host.width > DENSE_WIDTH:
        return from_ridge
    spectrum = np.linalg.eigvalsh(host.quadratic_hessian)
    is_singular = spectrum[0] <= host.width * np.finfo(float).eps * spectrum[-1]
    return from_ridge if is_singular else max(spectrum[0], from_ridge)


def _shares_one_hessian(host: HostLinear) -> bool:
    """Is weight_j·a_j a_j' the same for all j? Then least squares has a constant variance."""
    sizes = host.weights * host.row_norms_sq
    first = host.matrix[[0]].toarray()[0] if is_sparse(host.matrix) else host.matrix[0]
    overlaps = host.weights * host.weights[0] * (host.matrix @ first) ** 2
    return bool(
        np.allclose(sizes, sizes[0], rtol=1e-14, atol=0)
        and np.allclose(overlaps, sizes[0] ** 2, rtol=1e-14, atol=0)
    )


def _variance_at_optimum(host: HostLinear, row_weights: np.ndarray) -> float | None:
    try:
        found = linear_optimum(host)
    except NoOptimum:
        return None
    return host.variance(found.x, row_weights) if found.is_certified else None


def _variance_bound(host: HostLinear, row_weights: np.ndarray) -> float | None:
    if host.loss.slope_bound is not None:
        return host.loss.slope_bound**2 * np.mean(row_weights * host.weights**2 * host.row_norms_sq)
    if host.loss.is_quadratic and (row_weights == 1).all() and _shares_one_hessian(host):
        return _variance_at_optimum(host, row_weights)
    return None


def linear_constants(host: HostLinear, row_weights: np.ndarray) -> Constants:
    return Constants(
        smoothness=lambda: max(_smoothness(host.compact()[0]), host.l2),
        max_smoothness=lambda: _example_smoothness(host, row_weights).max(),
        example_smoothness=lambda: _example_smoothness(host, row_weights),
        strong_convexity=lambda: _strong_convexity(host),
        variance_bound=lambda: _variance_bound(host, row_weights),
        variance_at_optimum=lambda: _variance_at_optimum(host, row_weights),
        lower_bound=0.0,
        convex=True,
        convex_losses=True,
    )

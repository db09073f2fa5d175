"""Minimising a linear problem to float64 accuracy, with a duality gap as the certificate.

One Newton solver does all the work. Kinks (the hinge, the l1 penalty) are rounded off by the
method of multipliers, whose rounds converge to the solution of the unrounded problem.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from ..base.precision import notes
from .facts import NoOptimum, Optimum
from .host import DENSE_WIDTH, HostLinear, by_row
from .losses import HingeLoss, LogisticLoss, SoftmaxLoss, soft_threshold

_EPS = np.finfo(np.float64).eps
_DAMPING = 1e-13
_NEWTON_STEPS = 100
_ROUNDS = 40
_MAX_GRAM_WORK = 2e10


@dataclasses.dataclass
class _Rounded:
    """The problem with its kinks rounded around the current multipliers."""

    host: HostLinear
    column_scales: np.ndarray
    loss_multipliers: np.ndarray
    l1_multipliers: np.ndarray
    sharpness: float = 1.0

    def slopes(self, scores: np.ndarray) -> np.ndarray:
        loss, targets = self.host.loss, self.host.targets
        if isinstance(loss, HingeLoss):
            pushed = self.loss_multipliers + self.sharpness * (scores - loss.margin * targets)
            return loss.dual(pushed, targets)[0]
        return loss.slope(np, scores, targets)

    def curvatures(self, scores: np.ndarray) -> np.ndarray:
        """Second derivatives; for softmax, the probabilities that they are made of."""
        loss = self.host.loss
        if isinstance(loss, HingeLoss):
            support = np.abs(self.slopes(scores))
            return self.sharpness * ((support > 0) & (support < 1))
        if isinstance(loss, SoftmaxLoss):
            return np.exp(loss.log_probabilities(np, scores))
        return loss.curvature(np, scores, self.host.targets)

    def l1_slopes(self, x: np.ndarray) -> np.ndarray:
        pushed = self.l1_multipliers + by_row(self.sharpness * self.column_scales, x)
        return by_row(self.host.mask, np.clip(pushed, -self.host.l1, self.host.l1))

    def penalty_slopes(self, x: np.ndarray) -> np.ndarray:
        return self.host.l2 * by_row(self.host.mask, x) + self.l1_slopes(x)

    def at_zero(self, x: np.ndarray) -> np.ndarray:
        return by_row(self.host.mask, np.abs(self.l1_slopes(x)) < self.host.l1) > 0

    def penalty_curvatures(self, x: np.ndarray) -> np.ndarray:
        ridge = by_row(self.host.l2 * self.host.mask, np.ones_like(x))
        return ridge + by_row(self.sharpness * self.column_scales, self.at_zero(x))


def _bend(curvatures: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """How the slopes move when the scores move by `changes`."""
    if curvatures.ndim == 1:
        return curvatures * changes
    return curvatures * (changes - np.sum(curvatures * changes, axis=1, keepdims=True))


def _solve_hessian(
    model: _Rounded, curvatures: np.ndarray, diagonal: np.ndarray, side: np.ndarray, accuracy: float
) -> np.ndarray:
    host = model.host
    diagonal = diagonal + by_row(_DAMPING * model.column_scales, np.ones_like(side))
    small = host.width <= DENSE_WIDTH and host.matrix.size * host.width <= _MAX_GRAM_WORK
    if side.ndim == 1 and small:
        hessian = host.gram(curvatures) + np.diag(diagonal)
        scales = np.sqrt(np.diag(hessian))
        return np.linalg.solve(hessian / np.outer(scales, scales), side / scales) / scales

    from scipy.sparse.linalg import LinearOperator, cg

    def product(flat: np.ndarray) -> np.ndarray:
        direction = flat.reshape(side.shape)
        bent = host.pull_back(_bend(curvatures, host.matrix @ direction))
        return (bent + diagonal * direction).ravel()

    typical = curvatures if side.ndim == 1 else np.mean(curvatures * (1 - curvatures), axis=1)
    jacobi = (diagonal.T + host.squares_times(host.shares * typical, by_column=True)).T.ravel()
    shape = (side.size, side.size)
    solution, _ = cg(
        LinearOperator(shape, product, dtype=float),
        side.ravel(),
        rtol=accuracy,
        maxiter=2000,
        M=LinearOperator(shape, lambda flat: flat / jacobi, dtype=float),
    )
    return solution.reshape(side.shape)


def _line_search(derivative: Callable[[float], float], initial: float) -> float:
    """Nearly minimise along a line. Derivatives stay informative where values no longer differ."""
    low, high, length = 0.0, np.inf, 1.0
    for _ in range(120):
        slope = derivative(length)
        if abs(slope) <= 0.02 * abs(initial) or (length == 1 and 0.5 * initial < slope < 0):
            return length
        low, high = (length, high) if slope < 0 else (low, length)
        length = 2 * length if high == np.inf else (low + high) / 2
    return low


def _newton(model: _Rounded, x: np.ndarray, tolerance: float) -> np.ndarray:
    host = model.host
    first_size = None
    for _ in range(_NEWTON_STEPS):
        scores = host.matrix @ x
        gradient = host.pull_back(model.slopes(scores)) + model.penalty_slopes(x)
        size = np.linalg.norm(gradient)
        if size == 0:
            break
        first_size = first_size or size
        accuracy = np.clip(np.sqrt(size / first_size), 1e-4, 0.1)
        direction = -_solve_hessian(
            model, model.curvatures(scores), model.penalty_curvatures(x), gradient, accuracy
        )
        decrement = -np.sum(gradient * direction)
        if decrement <= tolerance:
            return x + direction
        change = host.matrix @ direction

        def derivative(length: float, x=x, scores=scores, direction=direction, change=change):  # type: ignore[no-untyped-def]
            slopes = by_row(host.shares, model.slopes(scores + length * change))
            penalty = model.penalty_slopes(x + length * direction)
            return np.sum(slopes * change) + np.sum(penalty * direction)

        x = x + _line_search(derivative, -decrement) * direction
    return x


def _duality_gap(model: _Rounded, x: np.ndarray, scores: np.ndarray) -> float:
    """f(x) minus the dual value at the slopes of `scores`, made feasible: a bound on f(x) - f*."""
    host = model.host
    slopes = model.slopes(scores)
    free = np.ones(host.width, bool) if host.l2 == host.l1 == 0 else host.mask == 0
    if free.any():
        # Feasible slopes pull back to zero on unpenalised coordinates: one Newton step there.
        curvatures = model.curvatures(scores)
        pinned = by_row(1e30 * ~free, np.ones_like(x))
        side = by_row(free, host.pull_back(slopes))
        step = _solve_hessian(model, curvatures, pinned, side, 1e-6)
        slopes = slopes - _bend(curvatures, host.matrix @ step)
    slopes = host.loss.dual(slopes, host.targets)[0]
    pulled = host.pull_back(slopes)
    if host.l2 == 0 and host.l1 > 0:
        shrink = host.l1 / max(np.abs(pulled[~free]).max(), host.l1)
        slopes, pulled = shrink * slopes, shrink * pulled
    typical = np.sqrt(model.column_scales[free]) * max(1.0, np.abs(host.targets).max())
    if np.any(np.abs(pulled[free].T) > 1e-11 * typical):
        return np.inf
    dual = -np.sum(host.shares * host.loss.dual(slopes, host.targets)[1])
    if host.l2 > 0:
        dual -= np.sum(soft_threshold(np, pulled[~free], host.l1) ** 2) / (2 * host.l2)
    value = host.value(x)
    rounding = np.sum(np.abs(pulled[free] * x[free])) + 8 * _EPS * abs(value)
    return float(max(value - dual, 0) + rounding)


def _refuse_separable(host: HostLinear, value: float) -> None:
    # Below this value every example that counts is classified correctly.
    threshold = np.log(2) * host.shares[host.shares > 0].min()
    unpenalised = host.l2 == host.l1 == 0
    if isinstance(host.loss, LogisticLoss | SoftmaxLoss) and unpenalised and value < threshold:
        raise NoOptimum(
            "the classes are separable and l2=0, so the loss approaches 0 without a minimiser; "
            "set l2 > 0."
        )


def _minimise(host: HostLinear) -> Optimum:
    x = np.zeros(host.shape)
    start = host.value(x)
    if start == 0:
        return Optimum(x, 0.0, 0.0)
    scales = host.squares_times(host.shares, by_column=True)
    model = _Rounded(
        host, np.where(scales > 0, scales, 1.0), np.zeros_like(host.matrix @ x), np.zeros_like(x)
    )
    has_kinks = host.l1 > 0 or isinstance(host.loss, HingeLoss)
    best = Optimum(x, start, np.inf)
    for _ in range(_ROUNDS if has_kinks else 1):
        x = _newton(model, x, 1e-20 * start)
        scores = host.matrix @ x
        candidate = np.where(model.at_zero(x), 0.0, x)
        found = Optimum(candidate, host.value(candidate), _duality_gap(model, candidate, scores))
        best = min(best, found, key=lambda optimum: (optimum.certificate, optimum.value))
        if best.certificate <= 1e-12 * start:
            break
        model.loss_multipliers, model.l1_multipliers = model.slopes(scores), model.l1_slopes(x)
        model.sharpness = min(3 * model.sharpness, 1e6)
    _refuse_separable(host, best.value)
    return best


def minimise(host: HostLinear) -> Optimum:
    compact, kept = host.compact()
    best, x = _minimise(compact), np.zeros(host.shape)
    x[kept] = best.x
    if isinstance(host.loss, SoftmaxLoss):
        # Shifting all classes alike changes no loss. Runs from zero keep a sum of zero.
        free = (host.mask == 0) | (host.l2 == host.l1 == 0)
        x[free] -= x[free].mean(axis=1, keepdims=True)
    x.flags.writeable = False
    return dataclasses.replace(best, x=x)


def linear_optimum(host: HostLinear) -> Optimum:
    cache = notes(host)
    if "optimum" not in cache:
        try:
            cache["optimum"] = minimise(host)
        except NoOptimum as error:
            cache["optimum"] = str(error)
    if isinstance(cache["optimum"], str):
        raise NoOptimum(cache["optimum"])
    return cache["optimum"]

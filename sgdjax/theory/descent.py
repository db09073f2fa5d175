"""The two descent lemmas, which bound the expected objective one step ahead."""

from ..base import trees
from ..base.guarantees import require
from ..base.settings import count, number
from ..base.trees import PyTree
from ..core.arguments import ConstantsLike, MethodLike
from ..core.loop import checked_method
from ..problems.base import Problem
from ..problems.evaluation import variance_at
from .given import Given
from .start import Start


def any_descent(
    problem: Problem,
    x: PyTree,
    *,
    mean_move: PyTree,
    move_norm_sq: float,
    constants: ConstantsLike = None,
) -> float:
    """E f(x + D) ≤ f(x) + ∇f(x)·E D + (L/2)·E|D|², for any random move D, biased or not.

    `mean_move` is E D and `move_norm_sq` is E|D|². It needs only a smooth f.

    Source: Bottou, Curtis and Nocedal (2018).

    Examples:
        >>> bowl, x = sj.Quadratic([1.0], noise=1.0), jnp.ones(1)
        >>> sj.bounds.any_descent(bowl, x, mean_move=-x, move_norm_sq=1.0)
        0.0
    """
    require(not problem.has_l1, "the problem has an l1 penalty")
    start, move = Start(problem, x, constants), trees.flat_on_host(mean_move)
    smoothness, gradient = start.constant("smoothness"), start.point.gradient
    if move.shape != gradient.shape:
        raise ValueError(
            f"mean_move has {move.size} entries, but x has {gradient.size}; give it x's shape."
        )
    second_order = smoothness / 2 * number("move_norm_sq", move_norm_sq)
    return float(start.value + gradient @ move + second_order)


def descent(
    problem: Problem,
    method: MethodLike,
    x: PyTree,
    *,
    step: int = 0,
    constants: ConstantsLike = None,
) -> float:
    """E f(next x) ≤ f(x) - α(1 - Lα/2)·|∇f(x)|² + (Lα²/2)·c·V(x), for plain SGD at that step.

    V(x) is computed from every example; a problem without rows needs its bound M.

    Source: Bottou, Curtis and Nocedal (2018).

    Examples:
        >>> sj.bounds.descent(sj.Quadratic([1.0], noise=1.0), sj.SGD(0.5), jnp.ones(1))
        0.25
    """
    step = count("step", step, 0)
    given = Given(Start(problem, x, constants), checked_method(problem, method), step + 1)
    given.require_sgd("row_weights")
    given.require_last_iterate()
    smoothness, step_size = given.smoothness, given.step_size_at(step)
    gradient = given.start.point.gradient
    variance = (
        variance_at(problem, x, given.row_weights)
        if problem.has_rows
        else given.start.constant("variance_bound")
    )
    progress = step_size * (1 - smoothness * step_size / 2) * (gradient @ gradient)
    noise = smoothness * step_size**2 / 2 * given.factors(step + 1, step)[0] * variance
    return float(given.start.value - progress + noise)

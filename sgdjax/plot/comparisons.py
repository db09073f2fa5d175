"""The plot of a comparison."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..tuning.comparison import Comparison
from .axes import HUGE, axis, legend_below, plain
from .colours import colours_of
from .means import draw_mean, fit_height, line_style, starts_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The axis begins at about this share of the budget, unless few recorded steps would be left.
_FIRST_SHARE, _FEWEST_POINTS = 0.01, 8


def _left_end(costs: list[np.ndarray]) -> float:
    cut = _FIRST_SHARE * max(each[-1] for each in costs)
    is_dense = max(np.sum(each >= cut) for each in costs) >= _FEWEST_POINTS
    first = min(each[each > 0][0] for each in costs)
    return max(cut, first) if is_dense else first


def comparison(
    result: Comparison,
    ax: "Axes | None" = None,
    *,
    metric: str | None = None,
    color: Mapping[str, Any] | None = None,
    **line: Any,
) -> "Axes":
    """Each method's mean with its 95% interval, over the last 99% of the budget.

    The bands describe each mean alone. Pairing often separates methods whose bands overlap, so
    read the differences from the table.

    Args:
        metric: any recorded one; by default the one that was compared.
        color: `{name: colour}`. By default a method has the same colour in every plot.
        line: options of `matplotlib`'s `plot` for every line, such as `linewidth`.

    Examples:
        >>> methods = {"SGD": sj.SGD(0.01), "SAGA": sj.SAGA(0.01)}
        >>> ax = sj.plot.comparison(sj.compare(problem, methods, key=key, steps=1000))
    """
    name, unit, studies = metric or result.metric, result._budget.unit, result.studies
    means = {method: studies[method].mean(name) for method in result.ranking}
    if any(mean.ndim != 1 for mean in means.values()):
        raise ValueError(f"metric={name!r} is an array at each step; plot a single number.")
    if not isinstance(color, Mapping | None) or set(color or ()) - set(studies):
        raise ValueError(
            f"color={color!r} does not name methods among {', '.join(studies)}; pass a dict of "
            "their colours."
        )
    costs = {
        method: study.steps if unit == "steps" else study.gradient_counts
        for method, study in studies.items()
    }
    ax, left = axis(ax), _left_end(list(costs.values()))
    seen = {method: mean[costs[method] >= left] for method, mean in means.items()}
    # Without a recorded start, no method is known to have blown up, so each is kept in view.
    lowest = [each.min() for each in seen.values() if each.min() < HUGE]
    references = starts_of(studies.values(), name) or lowest
    ceiling = fit_height(ax, np.concatenate(list(seen.values())), references, name)
    colours = colours_of(studies) | dict(color or {})
    for method, mean in means.items():
        study, paid = studies[method], costs[method] > 0
        lost, is_above = int(study.diverged.sum()), seen[method].min() > ceiling
        remark = f" ({lost:,} diverged)" if lost else " (above the plot)" * bool(is_above)
        dashes = ("-", "--", ":")[list(studies).index(method) // 10 % 3]
        style = {"c": colours[method], "ls": dashes, "marker": "o", "ms": 4, "markevery": [-1]}
        style = line_style(style | {"label": plain(method) + remark}, line)
        band = np.array(study._mean_interval(name))[:, paid]
        draw_mean(ax, costs[method][paid], mean[paid], band, ceiling, style)
    right = max(each[-1] for each in costs.values())
    ax.set_xscale("log")
    ax.set_xlim(left / 1.05, right * 1.1)
    ax.set_xlabel("steps" if unit == "steps" else "single-example gradients")
    legend_below(ax)
    return ax

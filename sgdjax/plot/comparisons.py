"""Plots of sweeps and comparisons."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np

from ..base.guarantees import HypothesesNotMet
from ..base.tables import format_cell
from ..methods.base import declared_recursion
from ..studies.study import Study
from ..theory.exact.stability import max_stable_step
from ..tuning.comparison import Comparison
from ..tuning.grid import in_words, is_number, settings_of, shown
from ..tuning.sweep import Sweep
from .axes import axis, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "gap": "E f(Xᵏ) − f*",
    "objective": "E f(Xᵏ)",
    "grad_norm_sq": "E |∇f(Xᵏ)|²",
    "distance_sq": "E |Xᵏ − x*|²",
}
# A mean this many times above the start has blown up, and would flatten everything else.
_HEADROOM = 1e3
# Larger numbers overflow matplotlib's own arithmetic.
_HUGE = 1e100
_MOST_NAMED_LINES = 10
_SHADE: dict[str, Any] = {"color": "tab:green", "alpha": 0.1, "lw": 0}


def _fit_height(ax: "Axes", means: np.ndarray, starts: list[float], name: str) -> float:
    """Scale and label the vertical axis, and return the highest mean that it shows."""
    ax.set_ylabel(_LABELS.get(name) or f"mean {plain(name)}")
    ax.grid(alpha=0.25)
    finite = means[np.abs(means) < _HUGE]
    if not len(finite):
        ax.set_yticks([])
    if not len(finite) or finite.min() < 0 or finite.max() == 0:
        return _HUGE
    positive = finite[finite > 0]
    ceiling = _HEADROOM * max([positive.min(), *filter(np.isfinite, starts)])
    low, high = positive.min(), positive[positive <= ceiling].max()
    margin = max((high / low) ** 0.08, 1.1)
    ax.set_yscale("log")
    ax.set_ylim(low / margin, high * margin)
    return high


def _starts(studies: Any, name: str) -> list[float]:
    return [study.mean(name)[0] for study in studies if study.steps[0] == 0]


def _draw(
    ax: "Axes", places: Any, mean: np.ndarray, band: Any, ceiling: float, **style: Any
) -> None:
    """A line that may leave at the top, with a band where it is in view."""
    drawn = np.where(np.isfinite(mean), np.minimum(mean, _HUGE), np.nan)
    ax.plot(places, drawn, marker="o", ms=4, **style)
    low, high = np.where((mean <= ceiling) & np.isfinite(band), band, np.nan)
    ax.fill_between(places, low, high, color=style["color"], alpha=0.2, lw=0)


def _stable_limit(studies: list[Study], places: np.ndarray) -> float | None:
    """The exact limit, where only the fixed step of SGD on a quadratic varies, along the axis."""
    setups = [study.required_setup() for study in studies]
    problem, sampler = setups[0].problem, setups[0].method.sampler
    try:
        options = declared_recursion(problem, setups[0].method).options
        for setup, place in zip(setups, places, strict=True):
            recursion = declared_recursion(problem, setup.method)
            recursion.require_only("momentum", "nesterov")
            is_alike = eqx.tree_equal((setup.method.sampler, recursion.options), (sampler, options))
            is_fixed = not any(map(callable, [recursion.step_size, *options.values()]))
            if sampler is None or not (is_alike and is_fixed and recursion.step_size == place):
                return None
        return max_stable_step(problem, sampler, **options)
    except HypothesesNotMet:
        return None


def _places(ax: "Axes", values: tuple[Any, ...]) -> np.ndarray:
    if not all(map(is_number, values)):
        ax.set_xticks(range(len(values)), [plain(format_cell(shown(each))) for each in values])
        return np.arange(len(values))
    if min(values) > 0 and max(values) >= 10 * min(values):
        ax.set_xscale("log")
    return np.array(values, float)


def sweep(result: Sweep, ax: "Axes | None" = None, *, along: str | None = None) -> "Axes":
    """The final mean against one keyword of the grid, with its 95% interval.

    There is a line for each combination of the other keywords. For SGD on a quadratic
    the range of mean-square stable steps is shaded, and it is exact. Otherwise, with a single
    line, the shade covers the settings around the best that ended below their start. Settings
    that diverged or lie far above the start are marked at the top.

    Args:
        along: the keyword on the horizontal axis; by default the first.
    """
    along = next(iter(result.grid)) if along is None else along
    if along not in result.grid:
        raise ValueError(f"along={along!r} is not in the grid; use {' or '.join(result.grid)}.")
    ax, name, means = axis(ax), result.metric, result.mean().ravel()
    indices = np.arange(len(means)).reshape(result.mean().shape)
    places = _places(ax, result.grid[along])
    order = np.argsort(places)
    lines = np.moveaxis(indices, list(result.grid).index(along), -1).reshape(-1, len(places))
    lines, places = lines[:, order], places[order]
    others = settings_of({key: values for key, values in result.grid.items() if key != along})
    bands = np.array([np.array(study._mean_interval(name))[:, -1] for study in result.studies])
    starts = _starts(result.studies, name)
    ceiling = _fit_height(ax, means, starts, name)
    for index, (line, setting) in enumerate(zip(lines, others, strict=True)):
        label = plain(in_words(setting)) if len(lines) <= _MOST_NAMED_LINES else None
        _draw(ax, places, means[line], bands[line].T, ceiling, color=f"C{index}", label=label)
    lost, on_top = np.isinf(means), ax.get_xaxis_transform()
    for marker, label, chosen in (("x", "diverged", lost), ("^", "off the scale", ~lost)):
        rows, columns = np.nonzero((chosen & (means > ceiling))[lines])
        if len(rows):
            style: dict[str, Any] = {
                "c": [f"C{row}" for row in rows],
                "marker": marker,
                "label": label,
            }
            ax.scatter(
                places[columns], np.ones(len(rows)), transform=on_top, clip_on=False, **style
            )
    ax.update_datalim(np.column_stack([places, places]), updatey=False)
    ax.autoscale_view(scaley=False)

    limit = _stable_limit([result.studies[at] for at in lines.ravel()], np.tile(places, len(lines)))
    if limit is not None and np.isfinite(limit):
        ax.axvline(limit, color="tab:green", lw=1)
        left, right = ax.get_xlim()
        ax.axvspan(left, limit, label=f"mean-square stable: below {limit:.3g}", **_SHADE)
        ax.set_xlim(left, right)
    elif len(lines) == 1 and len(starts) == len(means):
        improved = (means < starts)[lines[0]]
        stretches = np.cumsum(~improved)
        around = places[improved & (stretches == stretches[np.argmin(means[lines[0]])])]
        if len(around) > 1:
            ax.axvspan(around[0], around[-1], label="ended below the start", **_SHADE)
    if not lost.all():
        best, label = result._best_index, f"best{', on the edge' * bool(result.on_edge)}"
        place = places[np.nonzero(lines == best)[1]]
        ax.plot(place, means[[best]], "*", color="black", ms=12, label=label)
    ax.set_xlabel(plain(along))
    ax.set_title(f"After {result._budget}")
    ax.legend(fontsize="small")
    return ax


def comparison(
    result: Comparison, ax: "Axes | None" = None, *, metric: str | None = None
) -> "Axes":
    """Each method's mean with its 95% interval, against the gradients or steps of the budget.

    The bands describe each mean alone. Pairing often separates methods whose bands overlap, so
    read the differences from the table.

    Args:
        metric: any recorded one; by default the one that was compared.
    """
    name, unit = metric or result.metric, result._budget.unit
    means = {method: result.studies[method].mean(name) for method in result.ranking}
    if any(mean.ndim != 1 for mean in means.values()):
        raise ValueError(f"metric={name!r} is an array at each step; plot a single number.")
    ax, starts = axis(ax), _starts(result.studies.values(), name)
    ceiling = _fit_height(ax, np.concatenate(list(means.values())), starts, name)
    for method, mean in means.items():
        study, index = result.studies[method], list(result.studies).index(method)
        costs = study.steps if unit == "steps" else study.gradient_counts
        paid, lost = costs > 0, int(study.diverged.sum())
        label = plain(method) + f" ({lost:,} diverged)" * bool(lost)
        style = {"color": f"C{index}", "ls": ("-", "--", ":")[index // 10 % 3], "markevery": [-1]}
        band = np.array(study._mean_interval(name))[:, paid]
        _draw(ax, costs[paid], mean[paid], band, ceiling, label=label, **style)
    ax.set_xscale("log")
    ax.set_xlabel("steps" if unit == "steps" else "single-example gradients")
    ax.legend(fontsize="small")
    return ax

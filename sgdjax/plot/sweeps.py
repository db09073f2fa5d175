"""The plot of a sweep: lines along one setting, or a map of two."""

import contextlib
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np

from ..base.guarantees import HypothesesNotMet
from ..base.tables import format_cell
from ..methods.base import declared_recursion
from ..studies.study import Study
from ..theory.exact.stability import max_stable_step
from ..theory.predictions import is_affordable, plateau
from ..tuning.grid import in_words, is_number, settings_of, shown
from ..tuning.sweep import Sweep
from .axes import HUGE, STUDY_LAYER, axis, legend_below, mean_label, plain
from .means import draw_mean, fit_height, line_style, log_range, starts_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_LINES = 10
_MOST_TICKS = 9
_MOST_FLOORS = 100
_SHADE: dict[str, Any] = {"color": "tab:green", "alpha": 0.1, "lw": 0}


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


def _best_label(result: Sweep) -> str:
    return f"best{', on the edge' * bool(result.on_edge)}"


def _references(result: Sweep) -> list[float]:
    """The starts or, if they were not recorded, a typical end."""
    means = result.mean().ravel()
    return starts_of(result.studies, result.metric) or [np.quantile(means, 0.5, method="lower")]


def _floors(result: Sweep) -> np.ndarray:
    """Where each setting's gap levels off, or NaN."""
    found, first = np.full(len(result.studies), np.nan), result.studies[0]
    is_wanted = first._kind(result.metric) == "gap" and len(found) <= _MOST_FLOORS
    if is_wanted and is_affordable(first.required_setup().problem):
        for index, study in enumerate(result.studies):
            setup = study.required_setup()
            with contextlib.suppress(HypothesesNotMet):
                found[index] = plateau(setup.problem, setup.method)(setup.steps) or np.nan
    return found


def _tick(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else format_cell(shown(value))


def _draw_map(ax: "Axes", result: Sweep) -> None:
    from matplotlib.colors import LogNorm

    orders = [
        np.argsort(values) if all(map(is_number, values)) else np.arange(len(values))
        for values in result.grid.values()
    ]
    indices = np.arange(len(result.studies)).reshape(result.mean().shape)[np.ix_(*orders)].T
    means = result.mean().ravel()[indices]
    span, is_lost = log_range(means.ravel(), _references(result)), np.isinf(means)
    norm = LogNorm(*span) if span and span[1] >= 10 * span[0] else None
    scale: dict[str, Any] = {"norm": norm} if norm else {"vmax": span and span[1]}
    cells = np.where(is_lost, np.nan, means.clip(span[0] if span else -HUGE, HUGE))
    colours = "viridis" if result.maximise else "viridis_r"
    image = ax.imshow(cells, colours, origin="lower", aspect="auto", **scale)
    is_cut = span is not None and np.nanmax(cells) > span[1]
    ax.figure.colorbar(
        image, label=mean_label(result.metric), extend="max" if is_cut else "neither"
    )
    for side, order, (name, values) in zip(
        (ax.xaxis, ax.yaxis), orders, result.grid.items(), strict=True
    ):
        ticks = range(0, len(order), -(-len(order) // _MOST_TICKS))
        side.set_ticks(ticks, [plain(_tick(values[order[at]])) for at in ticks])
        side.set_label_text(plain(name))
    if is_lost.any():
        ax.plot(*np.nonzero(is_lost)[::-1], "x", c="0.4", label="diverged")
    if not is_lost.all():
        where = np.nonzero(indices == result._best_index)[::-1]
        ax.plot(*where, "*", c="black", mec="white", ms=14, label=_best_label(result))


def _draw_lines(ax: "Axes", result: Sweep, along: str, options: dict[str, Any]) -> None:
    name, means, floors = result.metric, result.mean().ravel(), _floors(result)
    indices = np.arange(len(means)).reshape(result.mean().shape)
    places = _places(ax, result.grid[along])
    order = np.argsort(places)
    lines = np.moveaxis(indices, list(result.grid).index(along), -1).reshape(-1, len(places))
    lines, places = lines[:, order], places[order]
    others = settings_of({key: values for key, values in result.grid.items() if key != along})
    bands = np.array([np.array(study._mean_interval(name))[:, -1] for study in result.studies])
    ceiling = fit_height(ax, means, _references(result), name)
    is_exact = result.studies[0].required_setup().problem.is_quadratic
    for index, (line, setting) in enumerate(zip(lines, others, strict=True)):
        label = plain(in_words(setting)) if len(lines) <= _MOST_NAMED_LINES else None
        style = line_style(
            {"c": f"C{index}", "marker": "o", "ms": 4, "label": label, "zorder": STUDY_LAYER},
            options,
        )
        draw_mean(ax, places, means[line], bands[line].T, ceiling, style)
        if np.isfinite(floors[line]).any():
            label = "exact noise floor" if is_exact else "predicted noise floor"
            ax.plot(places, floors[line], ":", marker="_", c=style["color"], label=label)
        is_lost = np.isinf(means[line])
        is_above = ~is_lost & (means[line] > ceiling)
        for marker, label, chosen in (("x", "diverged", is_lost), ("^", "off the scale", is_above)):
            if chosen.any():
                on_top: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
                heights = np.ones(chosen.sum())
                ax.plot(places[chosen], heights, marker, c=style["color"], label=label, **on_top)
    ax.update_datalim(np.column_stack([places, places]), updatey=False)
    ax.autoscale_view(scaley=False)
    _shade(ax, result, lines, places)
    if not np.isinf(means).all():
        place = places[np.nonzero(lines == result._best_index)[1]]
        ax.plot(
            place, means[[result._best_index]], "*", c="black", ms=12, label=_best_label(result)
        )
    ax.set_xlabel(plain(along))


def _shade(ax: "Axes", result: Sweep, lines: np.ndarray, places: np.ndarray) -> None:
    sign, starts = result._goal.sign, starts_of(result.studies, result.metric)
    limit = _stable_limit([result.studies[at] for at in lines.ravel()], np.tile(places, len(lines)))
    if limit is not None and np.isfinite(limit):
        ax.axvline(limit, color="tab:green", lw=1)
        left, right = ax.get_xlim()
        ax.axvspan(left, limit, label=f"mean-square stable: below {limit:.3g}", **_SHADE)
        ax.set_xlim(left, right)
    elif len(lines) == 1 and len(starts) == len(result.studies):
        losses = sign * result.mean().ravel()
        improved = (losses < sign * np.array(starts))[lines[0]]
        stretches = np.cumsum(~improved)
        around = places[improved & (stretches == stretches[np.argmin(losses[lines[0]])])]
        if len(around) > 1:
            label = f"ended {'above' if result.maximise else 'below'} the start"
            ax.axvspan(around[0], around[-1], label=label, **_SHADE)


def sweep(
    result: Sweep, ax: "Axes | None" = None, *, along: str | None = None, **line: Any
) -> "Axes":
    """The final mean against a keyword of the grid, with its 95% interval, or a map of two.

    Along one keyword, there is a line for each combination of the others. Where SGD with a fixed
    step has a noise floor, that is drawn too: exact on a quadratic, and otherwise predicted. On a
    quadratic the mean-square stable steps are shaded; otherwise, with a single line, the settings
    around the best that improved on their start. Those that diverged are marked.

    Args:
        along: the keyword on the horizontal axis; by default the first. Without it or `line`, a
            grid of two keywords is a map.
        line: options of `matplotlib`'s `plot` for every line, such as `color`.

    Examples:
        >>> found = sj.sweep(problem, sj.SGD, grid=[0.001, 0.01, 0.1], key=key, steps=1000)
        >>> ax = sj.plot.sweep(found)
    """
    if along is not None and along not in result.grid:
        raise ValueError(f"along={along!r} is not in the grid; use {' or '.join(result.grid)}.")
    ax, sizes = axis(ax), result.mean().shape
    if along is None and not line and len(sizes) == 2 and min(sizes) > 1:
        _draw_map(ax, result)
    else:
        _draw_lines(ax, result, along or next(iter(result.grid)), line)
    ax.set_title(f"After {result._budget}", fontsize="medium")
    legend_below(ax)
    return ax

"""Plots of the excess error and of the trade-off between methods."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..learning.budgets import Tradeoff
from ..learning.excess import TERMS, Decomposition
from .axes import axis, legend_below, plain
from .colours import colours_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A difference of two risks this small is rounding.
_ZERO = 1e-12
_MOST_TICKS = 8


def _shown(value: object) -> str:
    return f"{value:,.3g}" if isinstance(value, float) else str(value)


def _require(result: object, kind: type) -> None:
    if not isinstance(result, kind):
        raise TypeError(
            f"result is a {type(result).__name__}; pass what "
            f"sj.learning.{kind.__name__.lower()} returns."
        )


def _position(name: str, value: object, choices: list[Any]) -> int:
    if value is not None and value not in choices:
        raise ValueError(f"{name}={value!r} was not measured; choose one of {choices}.")
    return len(choices) - 1 if value is None else choices.index(value)


def _curve(
    ax: "Axes", x: np.ndarray, mean: np.ndarray, interval: np.ndarray, label: str, **style: Any
) -> None:
    line = ax.plot(x, mean, marker="o", markersize=4, label=plain(label), **style)[0]
    ax.fill_between(x, *interval, color=line.get_color(), alpha=0.2, linewidth=0)


def _draw_terms(ax: "Axes", result: Decomposition, x: np.ndarray, cut: tuple[Any, ...]) -> None:
    sizes = []
    for name, colour in zip((*TERMS, "excess"), ("C0", "C1", "C2", "black"), strict=True):
        mean = result.mean(name)[cut]
        size = np.where(np.abs(mean) > _ZERO, np.abs(mean), np.nan)
        ends = np.sort(np.sign(mean) * np.array(result.interval(name))[:, *cut], axis=0)
        missing = ": unknown" if np.isnan(mean).all() else ": 0" * bool(np.isnan(size).all())
        _curve(ax, x, size, np.where(np.isnan(size), np.nan, ends), name + missing, color=colour)
        if (below := mean < -_ZERO).any():
            ax.plot(x[below], size[below], "o", c=colour, mfc="w", ms=7, label=f"{name} below 0")
        sizes += size[np.isfinite(size)].tolist()
    ax.set(yscale="log", ylabel="error")
    if sizes:
        ax.set_ylim(min(sizes) / 3, max(sizes) * 3)


def _draw_risks(ax: "Axes", result: Decomposition, x: np.ndarray, cut: tuple[Any, ...]) -> None:
    risk = result.mean("risk")[cut]
    _curve(ax, x, risk, np.array(result.interval("risk"))[:, *cut], "stopped run", color="black")
    with np.errstate(invalid="ignore"):
        ax.plot(x, risk - result.mean("optimisation")[cut], "C1--", label="exact optimum")
    ax.set_ylabel("test risk (only the optimisation error can be known)")


def decomposition(
    result: Decomposition,
    ax: "Axes | None" = None,
    *,
    along: str | None = None,
    family: object = None,
    examples: int | None = None,
    tolerance: float | None = None,
) -> "Axes":
    """The terms of the excess error, with 95% bands, as one of the three settings varies.

    A negative term is drawn by its size, with a hollow marker. On real data, where the other
    terms are unknown, it draws the risks of the stopped run and of the exact optimum.

    Args:
        along: "family", "examples" or "tolerance"; by default the one with the most values.
        family, examples, tolerance: where the other two are held; by default at the last family,
            the most examples and the tightest tolerance.

    Examples:
        >>> population = sj.learning.GaussianLeastSquares([1.0, 2.0])
        >>> options = {"key": key, "steps": 100, "examples": [50], "tolerances": [0.1, 0.01]}
        >>> ax = sj.plot.decomposition(sj.learning.decomposition(population, sj.GD(0.3), **options))
    """
    _require(result, Decomposition)
    grid = {
        "family": list(result.families),
        "examples": result.examples.tolist(),
        "tolerance": result.tolerances.tolist(),
    }
    along = max(grid, key=lambda name: len(grid[name])) if along is None else along
    if along not in grid:
        raise ValueError(f"along={along!r} is unknown; use 'family', 'examples' or 'tolerance'.")
    asked = zip(grid, (family, examples, tolerance), strict=True)
    held = {name: _position(name, value, grid[name]) for name, value in asked if name != along}
    cut, ax = tuple(held.get(name, slice(None)) for name in grid), axis(ax)
    if along == "family":
        x = np.arange(len(result.families))
        ax.set_xticks(x, [plain(str(label)) for label in result.families])
    else:
        x = np.array(grid[along])
        ax.set_xscale("log")
        if len(x) <= _MOST_TICKS:
            ax.set_xticks(x, [_shown(value) for value in grid[along]])
            ax.set_xticks([], minor=True)
    is_known = not np.isnan(result.mean("estimation")[cut]).all()
    (_draw_terms if is_known else _draw_risks)(ax, result, x, cut)
    if (is_short := ~result.reached[:, *cut].all(axis=0)).any():
        top, label = np.full(is_short.sum(), 0.97), "some seeds never got there"
        ax.plot(x[is_short], top, "rx", transform=ax.get_xaxis_transform(), label=label)
    if len(result.families) == 1:
        held.pop("family", None)
    title = ", ".join(f"{name}: {_shown(grid[name][at])}" for name, at in held.items())
    ax.set(xlabel=along, title=plain(title))
    legend_below(ax)
    return ax


def tradeoff(result: Tradeoff, ax: "Axes | None" = None, *, method: str | None = None) -> "Axes":
    """Each method's least excess error against the budget, with 95% bands.

    The best choice is marked with its number of examples, and small-scale budgets are shaded.
    Where the best possible risk is unknown, the risk itself is drawn.

    Args:
        method: draw this method alone, with a curve for each number of examples.

    Examples:
        >>> population = sj.learning.GaussianLeastSquares([1.0, 2.0])
        >>> options = {"key": key, "examples": [50], "budgets": [50, 100]}
        >>> ax = sj.plot.tradeoff(sj.learning.tradeoff(population, {"GD": sj.GD(0.3)}, **options))
    """
    _require(result, Tradeoff)
    row = None if method is None else _position("method", method, list(result.methods))
    measure = "risk" if result._bayes_risk is None else "excess"
    means, ends = result.mean(measure), np.array(result.interval(measure))
    ax, budgets, every = axis(ax), result.budgets, np.arange(len(result.budgets))
    if row is None:
        colours = colours_of(dict.fromkeys(result.methods))
        for row, name in enumerate(result.methods):
            cut = (row, means[row].argmin(axis=0), every)
            _curve(ax, budgets, means[cut], ends[:, *cut], name, color=colours[name])
        least, before = means.min(axis=(0, 1)), None
        for budget, value, (_, size) in zip(budgets, least, result.best, strict=True):
            if size != before and np.isfinite(value):
                text, at = f"n = {size:,}", (budget, value)
                ax.annotate(text, at, (8, -16), textcoords="offset points", ha="right", size=8)
            before = size
    else:
        for column, size in enumerate(result.examples):
            _curve(ax, budgets, means[row, column], ends[:, row, column], f"{size:,} examples")
        ax.set_title(plain(result.methods[row]))
    if result._optima is not None:
        label = f"exact optimum of {result.examples[-1]:,}"
        ax.axhline(result._optima[1] - (result._bayes_risk or 0), c="k", ls=":", label=label)
    if (turn := result.small_scale_from) is not None and turn < np.inf:
        ax.axvspan(turn, 1.2 * budgets[-1], color="0.92", zorder=0, label="small-scale")
    ax.set(xscale="log", xlabel=f"budget ({result.unit})")
    ax.margins(0.12, 0.08)
    ax.set_ylabel("expected risk" if measure == "risk" else "excess error")
    shown = means[np.isfinite(means)]
    if measure == "excess" and shown.size and shown.min() > 0:
        ax.set_yscale("log")
        ax.set_ylim(bottom=shown.min() / 2)
    legend_below(ax)
    return ax

"""A study's mean or quantiles beside the theory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checks.check import check
from ..checks.claims import EXACT
from ..checks.selection import BoundsLike
from ..checks.verdicts import NOT_MET, VIOLATED, Report, Verdict
from ..core.metrics import TAIL_GAP
from ..studies.study import Study
from .axes import axis, legend_below, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "gap": r"$f(X^k) - f^*$",
    "objective": r"$f(X^k)$",
    "grad_norm_sq": r"$|\nabla f(X^k)|^2$",
    "mean_grad_norm_sq": r"mean of $|\nabla f(X^i)|^2$ over $i < k$",
    "distance_sq": r"$|X^k - x^*|^2$",
    TAIL_GAP: r"mean of $f(X^i) - f^*$ over $k/2 \leq i < k$",
}
_COLOURS = ("tab:orange", "tab:purple", "tab:brown", "tab:pink", "tab:olive", "tab:cyan")
_MOST_BOUNDS = 3
# The share of the axis's decades that the measurements keep, however high a bound lies.
_DATA_SHARE = 0.55


def _draw_mean(ax: "Axes", study: Study, metric: str, label: str | None) -> Any:
    """Returns the line's colour."""
    steps, mean = study.steps, study.mean(metric)
    label = plain(label or f"mean of {study.seeds:,} seeds, 95% interval")
    (line,) = ax.plot(steps, mean, linewidth=2.2, label=label, zorder=3)
    ax.fill_between(steps, *study._mean_interval(metric), color=line.get_color(), alpha=0.3, lw=0)
    marks = {("^", "rare paths carry the mean"): study._rare_paths(metric).in_doubt}
    if metric == "gap" and study.setup is not None:
        marks["x", "below resolution"] = study.below_resolution()
    for (marker, meaning), where in marks.items():
        if where.any():
            ax.plot(steps[where], mean[where], marker, c="0.2", ms=4, label=meaning, zorder=4)
    return line.get_color()


def _draw_quantiles(
    ax: "Axes", study: Study, metric: str, shares: list[float], label: str | None, colour: Any
) -> None:
    """Colours tell studies apart, and line styles the curves of one. `colour` is its mean's."""
    for index, share in enumerate(shares, start=colour is not None):
        name = "median" if share == 0.5 else f"{share:g} quantile"
        name = f"{label}: {name}" if label else f"{name} of {study.seeds:,} seeds"
        values, (low, high) = study.quantile(metric, share), study.interval(metric, quantile=share)
        if (np.isinf(high) & np.isfinite(values)).all():
            name, high = f"{name} (interval open above)", study.quantile(metric, 1)
        style = ("-", "-.", (0, (1, 1)))[index % 3]
        (line,) = ax.plot(
            study.steps, values, c=colour, ls=style, lw=2, label=plain(name), zorder=3
        )
        colour = line.get_color()
        ax.fill_between(study.steps, low, high, color=colour, alpha=0.2, lw=0)


def _draw_seeds(ax: "Axes", study: Study, metric: str, paths: int) -> None:
    for index, path in enumerate(study._samples(metric)[:paths]):
        label = None if index else "single paths"
        ax.plot(study.steps, path, color="0.6", linewidth=0.7, alpha=0.7, zorder=1, label=label)
    if len(lost := np.asarray(study.diverged_at)[np.asarray(study.diverged)]):
        label = f"{len(lost):,} of {study.seeds:,} seeds diverged, the first here"
        ax.axvline(lost.min(), color="tab:red", linestyle=":", label=label)


def _bound_label(verdict: Verdict, metric: str, top: float) -> str:
    name, measured = plain(verdict.name), "the mean"
    if verdict.lower is not None:
        name = "proven band"
    elif verdict.metric != metric:
        name, measured = "tail bound", "the mean since k/2"
    elif verdict.probability is not None:
        name, measured = f"{name}, probability {verdict.probability:g}", "that quantile"
    ratio = float(f"{verdict.ratio or 0:.2g}")
    remarks = [f"ends {ratio:,g}× {measured}"] * (0 < ratio < 1e6)
    remarks += ["vacuous"] * verdict.vacuous + [VIOLATED] * (verdict.status == VIOLATED)
    remarks += ["above the plot"] * bool(verdict.bound[verdict.steps > 0].min(initial=np.inf) > top)
    return f"{name} ({', '.join(remarks)})" if remarks else name


def _draw_bounds(ax: "Axes", bounds: list[Verdict], metric: str) -> None:
    top, floors = ax.get_ylim()[1], list[float]()
    for index, verdict in enumerate(bounds):
        steps, label = verdict.steps, _bound_label(verdict, metric, top)
        colour = _COLOURS[index % len(_COLOURS)]
        if verdict.lower is not None:
            upper = np.minimum(verdict.bound, 10 * abs(top))
            ax.fill_between(steps, verdict.lower, upper, fc=(colour, 0.15), ec=colour, label=label)
            continue
        # A bound may speak only now and then, as at the ends of epochs.
        said = np.isfinite(verdict.bound)
        marker = "." if (said[1:] & ~said[:-1])[1:].any() else None
        ax.plot(steps[said], verdict.bound[said], "--", color=colour, marker=marker, label=label)
        floor = verdict.noise_floor
        if floor and verdict.metric == metric and not np.isclose(floors, floor, 0.01, 0).any():
            floors.append(floor)
            ax.axhline(floor, color=colour, linestyle=":", label=f"its noise floor, {floor:.3g}")


def _draw_expected(ax: "Axes", report: Report, steps: np.ndarray) -> None:
    for exact in (each for each in report.verdicts if each.name == EXACT and each.metric):
        label = "exact expectation" + f" ({VIOLATED})" * (exact.status == VIOLATED)
        ax.plot(exact.steps, exact.bound, color="black", linewidth=1, label=label, zorder=4)
    late = steps[steps >= steps[-1] / 30]
    for prediction in (each for each in report.predictions if each(steps[-1]) > 0):
        label = f"{prediction.name} (a prediction, not a bound)"
        ax.plot(late, prediction(late), "-.", color="tab:green", label=label, zorder=4)


def _worth_drawing(report: Report, metric: str) -> list[Verdict]:
    """All that the user chose. Otherwise the bounds from the data, and the tightest others."""
    tested = [each for each in report.verdicts if each.status != NOT_MET and each.name != EXACT]
    own = [each for each in tested if each.metric == metric]
    tails = [each for each in tested if metric == "gap" and each.metric == TAIL_GAP]
    if report._is_chosen:
        return own + tails
    from_data = [each for each in own if each.lower is not None] + tails
    others = [each for each in own if each.lower is None]
    ranked = [each for each in from_data + others if not each.vacuous] or from_data + others
    return ranked[:_MOST_BOUNDS]


def _limits(values: np.ndarray, ceilings: list[np.ndarray]) -> tuple[float, float]:
    """In decades: room for the bounds, as long as the measurements stay readable."""
    logs = np.log10(values[np.isfinite(values) & (values > 0)])
    low, high = (logs.min(), logs.max()) if len(logs) else (-1.0, 1.0)
    low, high = max(low - 0.5, -290), min(high + 0.3, 290)
    wanted = max((each[np.isfinite(each)].max(initial=1e-300) for each in ceilings), default=1e-300)
    return low, min(max(high, np.log10(wanted) + 0.3), low + (high - low) / _DATA_SHARE, 300)


def _fit_height(ax: "Axes", values: np.ndarray, bounds: list[Verdict]) -> None:
    """Logarithmic, unless this study or an earlier one on the axis has negative values."""
    if (values < 0).any() or (
        ax.has_data() and ax.dataLim.ymin < 0 and ax.get_yscale() == "linear"
    ):
        ax.set_yscale("linear")
        ax.set_autoscaley_on(True)
        return
    low, high = _limits(values, [each.bound for each in bounds])
    if ax.has_data() and ax.get_yscale() == "log":
        low, high = min(low, np.log10(ax.get_ylim()[0])), max(high, np.log10(ax.get_ylim()[1]))
    ax.set_ylim(10**low, 10**high)
    ax.set_yscale("log")


def _report_for(study: Study, report: Any, bounds: BoundsLike | None) -> Report | None:
    if not (report is None or isinstance(report, Report | bool)):
        raise TypeError(f"report={report!r:.60} is not from check; pass a Bound as bounds=.")
    if bounds is not None and report not in (None, True):
        raise ValueError("report and bounds each choose the theory to draw; pass only one.")
    if report is None or report is True:
        return None if study.setup is None and bounds is None else check(study, bounds)
    return report or None


def convergence(
    study: Study,
    ax: "Axes | None" = None,
    *,
    bounds: BoundsLike | None = None,
    metric: str | None = None,
    quantile: float | Sequence[float] | None = None,
    report: Report | bool | None = None,
    paths: int = 5,
    label: str | None = None,
) -> "Axes":
    """The mean with its interval, a few single paths, and the theory, on log axes.

    Args:
        ax: a matplotlib axis to draw on, which is returned.
        bounds: what to test and draw, as for `check`. By default the proven band, the bound on the
            tail, and the tightest others, up to three. One too high to fit is named in the legend.
        metric: what to draw; by default that of the first of `bounds`, or the gap, or else the
            study's first metric.
        quantile: one or several to draw in place of the mean, with 95% intervals. A bound that
            has a probability brings its own.
        report: the result of `check`, which is otherwise run here; False draws no theory.
        paths: how many single seeds to draw.
        label: the study's name in the legend, for several on one axis.

    Example:
        >>> mine = sj.bounds.Bound("gap", lambda k: 2 / (k + 1), name="my theorem")
        >>> ax = sj.plot.convergence(study, bounds=[mine, "strongly_convex"])
    """
    if isinstance(ax, str | list | tuple) or callable(ax):
        # `check` takes its bounds in this position.
        ax, bounds = None, ax
    # Bounds on a mean have no place among quantiles, unless they are asked for.
    is_unasked = quantile is not None and bounds is None and report is None
    found = _report_for(study, False if is_unasked else report, bounds)
    chosen = [each.metric for each in found.verdicts] if found and found._is_chosen else []
    preferred = ["gap"] * ("gap" in chosen) + [*chosen, "gap", *study.values]
    metric = metric or next((name for name in preferred if name in study.values), "gap")
    assert metric is not None
    mean, ax = study.mean(metric), axis(ax)
    if mean.ndim != 1:
        raise ValueError(f"metric={metric!r} is not one number a step; choose one that is.")
    drawn = _worth_drawing(found, metric) if found else []
    probabilities = [each.probability for each in drawn]
    asked = [] if quantile is None else np.atleast_1d(quantile).tolist()
    shares = list(dict.fromkeys([*asked, *filter(None, probabilities)]))
    has_mean = not shares or None in probabilities
    values = [*study.quantile(metric, shares), *[mean] * has_mean]
    if found and metric == "gap":
        values += [[max(each(study.steps[-1]), mean[-1] / 30)] for each in found.predictions]
    right = max(study.steps[-1], 1, ax.get_xlim()[1] * ax.has_data() / 1.05)
    _fit_height(ax, np.concatenate(values), drawn)
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    colour = _draw_mean(ax, study, metric, label) if has_mean else None
    _draw_quantiles(ax, study, metric, shares, label, colour)
    _draw_seeds(ax, study, metric, paths)
    _draw_bounds(ax, drawn, metric)
    if found and metric == "gap" and has_mean:
        _draw_expected(ax, found, study.steps)
    ax.set_xlim(study.steps[0] * 0.9, right * 1.05)
    ax.set(xlabel="step $k$", ylabel=_LABELS.get(metric) or plain(metric))
    ax.grid(alpha=0.25)
    legend_below(ax)
    return ax

"""A study's mean or quantiles beside the theory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checks.check import check
from ..checks.selection import BoundsLike
from ..checks.verdicts import Report, Verdict
from ..storage.fingerprints import described
from ..studies.study import Study
from ..theory.curves import Bound
from . import theory
from .axes import STUDY_LAYER, SYMBOLS, axis, drawable, legend_below, plain
from .colours import free_colour, usual_place
from .means import line_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The share of the axis's decades that the measurements keep, however high a bound lies.
_DATA_SHARE = 0.55


def _own_name(ax: "Axes", study: Study) -> str:
    """For a study without a label among others."""
    method = described(study.setup.method) if study.setup else study.settings.get("method", "study")
    name = plain(method.replace(", sampler=WithReplacement(1)", ""))
    count = sum(str(line.get_label()).startswith(name) for line in ax.lines)
    return f"{name}, {count + 1}" if count else name


def _draw_mean(
    ax: "Axes", study: Study, metric: str, names: tuple[str, str], style: dict[str, Any]
) -> None:
    steps, mean = study.steps, drawable(study.mean(metric))
    theory.name(ax.plot(steps, mean, **style)[0], *names)
    interval = drawable(np.array(study._mean_interval(metric)))
    ax.fill_between(steps, *interval, color=style["color"], alpha=0.3, lw=0)
    marks = {("^", "rare paths carry the mean"): study._rare_paths(metric).in_doubt}
    if study._kind(metric) == "gap" and study.setup is not None:
        marks["x", "below resolution"] = study.below_resolution(metric)
    for (marker, meaning), where in marks.items():
        if where.any():
            ax.plot(steps[where], mean[where], marker, c="0.2", ms=4, label=meaning, zorder=4)


def _draw_quantile(
    ax: "Axes",
    study: Study,
    metric: str,
    share: float,
    names: tuple[str, str],
    style: dict[str, Any],
) -> None:
    values, (low, high) = study.quantile(metric, share), study.interval(metric, quantile=share)
    if (np.isinf(high) & np.isfinite(values)).all():
        high = study.quantile(metric, 1)
        names = f"{names[0]} (interval open above)", f"{names[1]} (interval open above)"
    theory.name(ax.plot(study.steps, drawable(values), **style)[0], *names)
    ax.fill_between(
        study.steps, *drawable(np.array([low, high])), color=style["color"], alpha=0.2, lw=0
    )


def _draw_seeds(ax: "Axes", study: Study, metric: str, paths: int, colour: Any, short: str) -> None:
    for path in study._samples(metric)[:paths]:
        style: dict[str, Any] = {"color": colour, "lw": 0.5, "alpha": 0.35, "zorder": 1}
        ax.plot(study.steps, drawable(path), label="single paths", **style)
    if len(lost := np.asarray(study.diverged_at)[np.asarray(study.diverged)]):
        label = f"{len(lost):,} of {study.seeds:,} seeds diverged, the first here"
        theory.name(ax.axvline(lost.min(), color=colour, linestyle=":"), label, f"{short}: {label}")


def _limits(values: np.ndarray, ceilings: list[np.ndarray]) -> tuple[float, float]:
    """In decades: room for the bounds, as long as the measurements stay readable."""
    logs = np.log10(values[np.isfinite(values) & (values > 0)])
    low, high = (logs.min(), logs.max()) if len(logs) else (-1.0, 1.0)
    low, high = max(low - 0.5, -290), min(high + 0.3, 290)
    wanted = max((each[np.isfinite(each)].max(initial=1e-300) for each in ceilings), default=1e-300)
    return low, min(max(high, np.log10(wanted) + 0.3), low + (high - low) / _DATA_SHARE, 300)


def _fit_height(ax: "Axes", values: np.ndarray, bounds: list[Verdict]) -> None:
    """Logarithmic, unless this study or an earlier one on the axis has negative values."""
    if (values < 0).any() or (theory.has_study(ax) and ax.get_yscale() == "linear"):
        ax.set_yscale("linear")
        ax.set_autoscaley_on(True)
        return
    low, high = _limits(values, [each.bound for each in bounds])
    if ax.has_data() and ax.get_yscale() == "log":
        low, high = min(low, np.log10(ax.get_ylim()[0])), max(high, np.log10(ax.get_ylim()[1]))
    ax.set_ylim(10**low, 10**high)
    ax.set_yscale("log")


def _report_for(study: Study, report: Any, bounds: BoundsLike | None) -> Report | None:
    if isinstance(report, Bound) and bounds is None:
        report, bounds = None, report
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
    **line: Any,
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
        label: the study's name in the legend, for several on one axis. Their bounds then share
            one entry for each theorem.
        line: options of `matplotlib`'s `plot` for the mean, such as `color`, which its bounds
            take too. By default a method has the same colour in every plot.

    Examples:
        >>> mine = sj.bounds.Bound("gap", lambda k: 50 / (k + 50), name="my theorem")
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
    is_shared = theory.has_study(ax)
    if mean.ndim != 1:
        raise ValueError(f"metric={metric!r} is not one number a step; choose one that is.")
    drawn = theory.worth_drawing(found, metric) if found else []
    probabilities = [each.probability for each in drawn]
    asked = [] if quantile is None else np.atleast_1d(quantile).tolist()
    shares = list(dict.fromkeys([*asked, *filter(None, probabilities)]))
    has_mean = not shares or None in probabilities
    values = [*study.quantile(metric, shares), *[mean] * has_mean]
    if found and metric == "gap":
        limits = np.array([each(study.steps[-1]) for each in found.predictions])
        values.append(limits[limits > mean[-1] / 10])
    right = max(study.steps[-1], 1, ax.get_xlim()[1] * ax.has_data() / 1.05)
    _fit_height(ax, np.concatenate(values), drawn)
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    colour = free_colour(usual_place(study, label), [each.get_color() for each in ax.lines])
    style = line_style({"color": colour, "lw": 2.2, "zorder": STUDY_LAYER}, line)
    short, seeds = plain(label) if label else _own_name(ax, study), f"{study.seeds:,} seeds"
    if has_mean:
        names = short if label else f"mean of {seeds}, 95% interval", short
        _draw_mean(ax, study, metric, names, style)
    for index, share in enumerate(shares, start=has_mean):
        kind = "median" if share == 0.5 else f"{share:g} quantile"
        names = f"{short}: {kind}" if label else f"{kind} of {seeds}", f"{short}: {kind}"
        dashes = {"linestyle": ("-.", (0, (1, 1)))[(index - 1) % 2]} if index else {}
        _draw_quantile(ax, study, metric, share, names, style | dashes)
    _draw_seeds(ax, study, metric, paths, style["color"], short)
    theory.draw_bounds(ax, drawn, metric, style["color"])
    if found and metric == "gap" and has_mean:
        theory.draw_expected(ax, found, study.steps)
    if is_shared:
        theory.shorten_names(ax)
    ax.set_xlim(study.steps[0] * 0.9, right * 1.05)
    ax.set(xlabel="step $k$", ylabel=SYMBOLS.get(metric) or plain(metric))
    ax.grid(alpha=0.25)
    legend_below(ax)
    return ax

"""A study's mean beside the theory."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..checks.check import check
from ..checks.claims import EXACT
from ..checks.verdicts import NOT_MET, VIOLATED, Report, Verdict
from ..studies.study import Study
from .axes import axis, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "gap": r"$f(X^k) - f^*$",
    "objective": r"$f(X^k)$",
    "grad_norm_sq": r"$|\nabla f(X^k)|^2$",
    "mean_grad_norm_sq": r"mean of $|\nabla f(X^i)|^2$ over $i < k$",
    "distance_sq": r"$|X^k - x^*|^2$",
}
_MOST_BOUNDS = 3
# The share of the axis's decades that the measurements keep, however high a bound lies.
_DATA_SHARE = 0.55


def _draw_study(ax: "Axes", study: Study, metric: str, paths: int, label: str | None) -> None:
    steps, mean = study.steps, study.mean(metric)
    label = plain(label or f"mean of {study.seeds:,} seeds, with its 95% band")
    lost = np.asarray(study.diverged_at)[np.asarray(study.diverged)]
    (line,) = ax.plot(steps, mean, linewidth=2.2, label=label, zorder=3)
    ax.fill_between(steps, *study.interval(metric), color=line.get_color(), alpha=0.3, linewidth=0)
    for index, path in enumerate(study[metric][:paths]):
        style: dict[str, Any] = {"color": "0.6", "linewidth": 0.7, "alpha": 0.7, "zorder": 1}
        ax.plot(steps, path, label=None if index else "single paths", **style)
    if len(lost):
        label = f"{len(lost):,} of {study.seeds:,} seeds diverged, the first here"
        ax.axvline(lost.min(), color="tab:red", linestyle=":", label=label)
    if metric == "gap" and study.setup is not None and (blurred := study.below_resolution()).any():
        ax.plot(steps[blurred], mean[blurred], "x", color="0.2", label="below resolution", zorder=4)


def _bound_label(verdict: Verdict, top: float) -> str:
    ratio = verdict.ratio or 0
    shown = f"{float(f'{ratio:.2g}'):,g}"
    remarks = [f"ends {shown}× the mean"]
    remarks += ["vacuous"] * verdict.vacuous + [VIOLATED] * (verdict.status == VIOLATED)
    remarks += ["above the plot"] * bool(verdict.bound[verdict.steps > 0].min(initial=np.inf) > top)
    return f"{verdict.name} bound ({', '.join(remarks)})"


def _draw_theory(
    ax: "Axes", report: Report, bounds: list[Verdict], metric: str, steps: Any
) -> None:
    top = ax.get_ylim()[1]
    for verdict, color in zip(bounds, ("tab:orange", "tab:purple", "tab:brown"), strict=False):
        ax.plot(verdict.steps, verdict.bound, "--", color=color, label=_bound_label(verdict, top))
        if verdict is bounds[0] and verdict.noise_floor:
            label = f"its noise floor, {verdict.noise_floor:.3g}"
            ax.axhline(verdict.noise_floor, color=color, linestyle=":", label=label)
    if metric != "gap":
        return
    if (exact := report[EXACT]).status != NOT_MET:
        label = "exact expectation" + f" ({VIOLATED})" * (exact.status == VIOLATED)
        ax.plot(exact.steps, exact.bound, color="black", linewidth=1, label=label, zorder=4)
    late = steps[steps >= steps[-1] / 30]
    for prediction in report.predictions:
        label = f"{prediction.name} (a prediction, not a bound)"
        ax.plot(late, prediction(late), "-.", color="tab:green", label=label, zorder=4)


def _limits(values: np.ndarray, ceilings: list[np.ndarray]) -> tuple[float, float]:
    """In decades: room for the bounds, as long as the measurements stay readable."""
    logs = np.log10(values[np.isfinite(values) & (values > 0)])
    low, high = (logs.min(), logs.max()) if len(logs) else (-1.0, 1.0)
    low, high = max(low - 0.5, -290), min(high + 0.3, 290)
    wanted = max((each[np.isfinite(each)].max(initial=1e-300) for each in ceilings), default=1e-300)
    return low, min(max(high, np.log10(wanted) + 0.3), low + (high - low) / _DATA_SHARE, 300)


def convergence(
    study: Study,
    ax: "Axes | None" = None,
    *,
    metric: str | None = None,
    report: Report | bool | None = None,
    paths: int = 5,
    label: str | None = None,
) -> "Axes":
    """The mean with its band, a few single paths, and the theory, on log axes. Returns the axis.

    Args:
        metric: what to draw; by default the gap, or else the study's first metric.
        report: the result of `check`, which is otherwise run here; False draws no theory. The
            three tightest bounds are drawn, and one too high to fit is named in the legend.
        paths: how many single seeds to draw.
        label: the mean's name in the legend, for several studies on one axis.
    """
    metric = metric or ("gap" if "gap" in study.values else next(iter(study.values), "gap"))
    mean = study.mean(metric)
    if mean.ndim != 1:
        raise ValueError(f"metric={metric!r} is not one number a step; choose one that is.")
    if report is None or report is True:
        report = study.setup is not None and check(study)
    verdicts = report.verdicts if isinstance(report, Report) else ()
    bounds = [each for each in verdicts if each.metric == metric and each.name != EXACT]
    bounds, ax = bounds[:_MOST_BOUNDS], axis(ax)
    has_earlier = ax.has_data()
    earlier = np.log10(ax.get_ylim()) if has_earlier and ax.get_yscale() == "log" else None
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.set_autoscaley_on(False)
    if not (mean < 0).any():
        predicted = report.predictions if isinstance(report, Report) and metric == "gap" else ()
        ends = [max(each(study.steps[-1]), mean[-1] / 30) for each in predicted]
        low, high = _limits(np.append(mean, ends), [each.bound for each in bounds])
        if earlier is not None:
            low, high = min(low, earlier[0]), max(high, earlier[1])
        ax.set_ylim(10**low, 10**high)
        ax.set_yscale("log")
    else:
        ax.set_autoscaley_on(True)
    _draw_study(ax, study, metric, paths, label)
    if isinstance(report, Report):
        _draw_theory(ax, report, bounds, metric, study.steps)
    ax.set_xlim(
        study.steps[0] * 0.9, max(study.steps[-1], 1, ax.get_xlim()[1] * has_earlier / 2) * 1.05
    )
    ax.set(xlabel="step $k$", ylabel=_LABELS.get(metric) or plain(metric))
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small", loc="lower left" if mean[-1] < mean[0] / 10 else "best")
    return ax

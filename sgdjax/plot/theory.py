"""Bounds and exact curves in the colour of their study, and their names in the legend."""

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checks.claims import EXACT
from ..checks.verdicts import NOT_MET, VIOLATED, Report, Verdict
from ..core.metrics import TAIL_GAP
from .axes import drawable, plain

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_TITLES = {
    "band": "proven band",
    "tail_mean": "bound on the tail's mean",
    "nonconvex": "nonconvex bound",
    "strongly_convex": "strongly convex bound",
    "decreasing_step": "decreasing-step bound",
    "master_recursion": "step-by-step bound",
    "distance": "distance bound",
    "gap_from_distance": "bound from the distance",
    "convex_average": "convex bound for the average",
    "nonconvex_growth": "nonconvex bound with growing noise",
    "momentum": "momentum bound",
    "growing_batch": "growing-batch bound",
    "nonsmooth": "nonsmooth bound",
    "nonsmooth_strongly_convex": "nonsmooth strongly convex bound",
    "proximal": "proximal bound",
    "variance_reduced": "variance-reduction bound",
    "reshuffling": "reshuffling bound",
}
_DASHES = ("--", (0, (6, 2, 1, 2)), (0, (2, 1.5)), (0, (6, 2, 1, 2, 1, 2)), (0, (10, 3)))
_MOST_BOUNDS = 3
# What each line is called once its axis holds several studies, which then share one entry.
_SHORT: "weakref.WeakKeyDictionary[Artist, str]" = weakref.WeakKeyDictionary()


def name(artist: "Artist", label: str, short: str) -> None:
    artist.set_label(label)
    _SHORT[artist] = short


def has_study(ax: "Axes") -> bool:
    return any(line in _SHORT for line in ax.lines)


def shorten_names(ax: "Axes") -> None:
    for artist in filter(_SHORT.__contains__, ax.get_children()):
        artist.set_label(_SHORT[artist])


def worth_drawing(report: Report, metric: str) -> list[Verdict]:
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


def _names(verdict: Verdict, top: float) -> tuple[str, str]:
    """With all remarks, and with only those that must not be missed."""
    title, measured = _TITLES.get(verdict.name) or plain(verdict.name), "the mean"
    if verdict.probability is not None:
        title, measured = f"{title}, probability {verdict.probability:g}", "that quantile"
    ratio = float(f"{verdict.ratio or 0:.2g}")
    is_above = verdict.bound[verdict.steps > 0].min(initial=np.inf) > top
    urgent = [VIOLATED] * (verdict.status == VIOLATED) + ["above the plot"] * bool(is_above)
    remarks = [f"ends {ratio:,g}× {measured}"] * (0 < ratio < 1e6) + ["vacuous"] * verdict.vacuous
    long, short = (
        f"{title} ({', '.join(each)})" if each else title for each in (remarks + urgent, urgent)
    )
    return long, short


def _dashes(ax: "Axes", verdict: Verdict) -> Any:
    """A theorem has one pattern on an axis, whichever study it bounds."""
    drawn = list(
        dict.fromkeys([*filter(None, (line.get_gid() for line in ax.lines)), verdict.name])
    )
    return _DASHES[drawn.index(verdict.name) % len(_DASHES)]


def draw_bounds(ax: "Axes", bounds: list[Verdict], metric: str, colour: Any) -> None:
    from matplotlib.colors import to_rgba

    top, floors = ax.get_ylim()[1], list[float]()
    for verdict in bounds:
        steps, bound = verdict.steps, drawable(verdict.bound)
        if verdict.lower is not None:
            upper, shade = np.minimum(verdict.bound, 10 * abs(top)), to_rgba(colour, 0.12)
            band = ax.fill_between(steps, verdict.lower, upper, fc=shade, ec=colour, lw=0.6)
            name(band, *_names(verdict, top))
            continue
        # A bound may speak only now and then, as at the ends of epochs.
        said = np.isfinite(bound)
        style = {"marker": "." if (said[1:] & ~said[:-1])[1:].any() else None, "lw": 1.3}
        style |= {"ls": _dashes(ax, verdict), "color": colour, "gid": verdict.name}
        name(ax.plot(steps[said], bound[said], **style)[0], *_names(verdict, top))  # type: ignore[arg-type]
        floor = verdict.noise_floor
        is_in_view = floor is not None and 0 < floor < top and verdict.metric == metric
        if floor and is_in_view and not np.isclose(floors, floor, 0.01, 0).any():
            floors.append(floor)
            line = ax.axhline(floor, color=colour, linestyle=":", lw=1)
            name(line, f"its noise floor, {floor:.3g}", "its noise floor")


def draw_expected(ax: "Axes", report: Report, steps: np.ndarray) -> None:
    for exact in (each for each in report.verdicts if each.name == EXACT and each.metric):
        label = "exact expectation" + f" ({VIOLATED})" * (exact.status == VIOLATED)
        ax.plot(exact.steps, drawable(exact.bound), c="black", lw=0.9, label=label, zorder=4)
        if exact.steps[-1] == steps[-1]:
            return
    late = steps[steps >= steps[-1] / 30]
    for prediction in (each for each in report.predictions if each(steps[-1]) > ax.get_ylim()[0]):
        label = f"predicted {'rate of the average' if prediction.scale else 'plateau'}"
        ax.plot(late, prediction(late), "-.", color="0.25", lw=1, label=label, zorder=4)

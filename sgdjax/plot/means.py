"""Means on one vertical axis, of which some may have blown up."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..studies.study import Study
from .axes import HUGE, drawable, mean_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A mean this many times above the start has blown up, and would flatten everything else.
_HEADROOM = 1e3


def starts_of(studies: Iterable[Study], name: str) -> list[float]:
    return [study.mean(name)[0] for study in studies if study.steps[0] == 0]


def log_range(means: np.ndarray, references: Iterable[float]) -> tuple[float, float] | None:
    """The means to show on a log scale, leaving out those far above every reference.

    None if a linear scale suits them better.
    """
    finite = means[np.abs(means) < HUGE]
    if not len(finite) or finite.min() < 0 or finite.max() == 0:
        return None
    positive = finite[finite > 0]
    ceiling = _HEADROOM * max([positive.min(), *filter(np.isfinite, references)])
    return positive.min(), positive[positive <= ceiling].max()


def fit_height(ax: "Axes", means: np.ndarray, references: Iterable[float], name: str) -> float:
    """Scale and label the vertical axis, and return the highest mean that it shows."""
    ax.set_ylabel(mean_label(name))
    ax.grid(alpha=0.25)
    if not (np.abs(means) < HUGE).any():
        ax.set_yticks([])
    if (span := log_range(means, references)) is None:
        return HUGE
    low, high = span
    if high < 10 * low:
        margin = 0.08 * (high - low) or 0.1 * high
        ax.set_ylim(low - margin, high + margin)
    else:
        ax.set_yscale("log")
        ax.set_ylim(low / (high / low) ** 0.08, high * (high / low) ** 0.08)
    return high


def draw_mean(
    ax: "Axes", places: Any, mean: np.ndarray, band: Any, ceiling: float, style: dict[str, Any]
) -> None:
    """A line that may leave at the top, with a band where it is in view."""
    (line,) = ax.plot(places, drawable(mean), **style)
    low, high = np.where((mean <= ceiling) & np.isfinite(band), band, np.nan)
    ax.fill_between(places, low, high, color=line.get_color(), alpha=0.2, lw=0)


def line_style(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The user's options win, also where they spell `lw` as `linewidth`."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.lines import Line2D

    return normalize_kwargs(defaults, Line2D) | normalize_kwargs(given, Line2D)

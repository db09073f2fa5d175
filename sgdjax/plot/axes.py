"""What all plots share."""

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HUGE = 1e100
STUDY_LAYER = 3
SYMBOLS = {
    "gap": r"gap $f(X^k) - f^*$",
    "objective": r"objective $f(X^k)$",
    "grad_norm_sq": r"$|\nabla f(X^k)|^2$",
    "mean_grad_norm_sq": r"$|\nabla f(X^i)|^2$ over $i < k$",
    "distance_sq": r"$|X^k - x^*|^2$",
    "tail_gap": r"gap over steps $k/2$ to $k$",
}


def axis(ax: "Axes | None" = None) -> "Axes":
    """The given matplotlib axis, or a new one."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(7, 4.8), layout="constrained")[1]


def plain(text: str) -> str:
    """Text that matplotlib shows as it is: no mathematics, and no label hidden by an underscore."""
    shown = printable(str(text)).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" * shown.startswith("_") + shown


def legend_below(ax: "Axes") -> None:
    """Put the legend under the axis's label, where it covers nothing, and make room for it."""
    from matplotlib import rcParams
    from matplotlib.font_manager import FontProperties

    figure, alike = ax.get_figure(root=True), dict[str, list[Any]]()
    assert figure is not None
    if figure.get_layout_engine() is None and ax.get_subplotspec() is not None:
        # The constrained one fails on a figure that already has a colour bar.
        figure.set_layout_engine("tight")
    for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
        alike.setdefault(label, []).append(handle)
    if not alike:
        return
    # The studies' own lines lie above the rest, and come first.
    labels = sorted(alike, key=lambda label: alike[label][0].get_zorder() != STUDY_LAYER)
    size = FontProperties(size="small").get_size_in_points()
    # A layout will widen the axis by about this much.
    room = 1.08 * ax.get_position().width * figure.get_figwidth()
    # A letter is about half as wide as the font's size, and a handle takes the room of 8.
    letters = max(int(72 * room / (0.5 * size)) - 8, 20)
    texts = [label if "$" in label else textwrap.fill(label, letters) for label in labels]
    below = sum(
        FontProperties(size=rcParams[name]).get_size_in_points()
        for name in ("xtick.labelsize", "axes.labelsize")
    )
    looks: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
    looks |= {"borderaxespad": (1.2 * below + 12) / size, "columnspacing": 1.2, "handlelength": 2.6}
    for columns in range(min(len(texts), 4), 0, -1):
        handles = [alike[label][0] for label in labels]
        legend = ax.legend(handles, texts, ncols=columns, fontsize=size, **looks)
        if legend.get_window_extent().width <= room * figure.dpi:
            break
    for label, sample in zip(labels, legend.legend_handles, strict=True):
        if len({str(_colour(each)) for each in alike[label]}) > 1:
            is_line = hasattr(sample, "get_color")
            sample.set(color="0.3") if is_line else sample.set(fc="0.88", ec="0.3")  # type: ignore[union-attr]


def _colour(artist: Any) -> object:
    return artist.get_color() if hasattr(artist, "get_color") else artist.get_facecolor()


def drawable(values: np.ndarray) -> np.ndarray:
    """Larger numbers overflow matplotlib's own arithmetic."""
    return np.where(np.isfinite(values), np.clip(values, -HUGE, HUGE), np.nan)


def mean_label(name: str) -> str:
    return f"mean {SYMBOLS.get(name) or plain(name)}"

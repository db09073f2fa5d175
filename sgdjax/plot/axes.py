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


def _width(lengths: list[int], columns: int) -> int:
    return sum(max(column) for column in np.array_split(lengths, columns))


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
    # A letter is about half as wide as the font's size, and a handle takes the room of 8.
    room = int(72 * ax.get_position().width * figure.get_figwidth() / (0.47 * size))
    texts = [
        textwrap.fill(label, max(room - 12, 20)) if "$" not in label else label for label in labels
    ]
    columns = max(
        count
        for count in range(1, min(len(texts), 4) + 1)
        if count == 1 or _width([len(text) + 8 for text in texts], count) <= room
    )
    below = sum(
        FontProperties(size=rcParams[name]).get_size_in_points()
        for name in ("xtick.labelsize", "axes.labelsize")
    )
    legend = ax.legend(
        [alike[label][0] for label in labels],
        texts,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=(1.2 * below + 12) / size,
        ncols=columns,
        columnspacing=1.2,
        handlelength=2.6,
        fontsize=size,
        frameon=False,
    )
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

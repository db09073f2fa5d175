"""What all plots share."""

from typing import TYPE_CHECKING

from ..base.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axis(ax: "Axes | None" = None) -> "Axes":
    """The given matplotlib axis, or a new one."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(8, 5), layout="constrained")[1]


def plain(text: str) -> str:
    """Text that matplotlib shows as it is: no mathematics, and no label hidden by an underscore."""
    shown = printable(str(text)).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" * shown.startswith("_") + shown


def legend_below(ax: "Axes") -> None:
    """Put the legend under the axis's label, where it covers nothing, and make room for it."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    if figure.get_layout_engine() is None and ax.get_subplotspec() is not None:
        figure.set_layout_engine("constrained")
    labels = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    # About 16 letters of the small font fit in an inch, and a handle takes the room of 8.
    room = 16 * ax.get_position().width * figure.get_figwidth()
    columns = int(min(max(room // (max(map(len, labels), default=0) + 8), 1), 4))
    ax.legend(
        labels.values(),
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4.2,
        ncols=columns,
        fontsize="small",
        frameon=False,
    )

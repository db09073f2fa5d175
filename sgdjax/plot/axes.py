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

"""A study's means as a short table."""

import numpy as np

from ..base.tables import Table
from .statistics import hall_interval

_ROWS = 10


def _shown_columns(steps: np.ndarray) -> np.ndarray:
    """The first and the last, and those nearest to an even spread on a log scale."""
    if len(steps) <= _ROWS:
        return np.arange(len(steps))
    scale = np.log1p(steps)
    wanted = np.linspace(scale[0], scale[-1], _ROWS)
    return np.unique(np.abs(scale - wanted[:, None]).argmin(axis=1))


def means_table(
    title: str,
    steps: np.ndarray,
    values: dict[str, np.ndarray],
    diverged_at: np.ndarray,
    remarks: list[str],
) -> Table:
    shown, seeds = _shown_columns(steps), len(diverged_at)
    names = [name for name, value in values.items() if value.ndim == 2]
    names.sort(key=lambda name: name != "gap")
    columns, notes = [("step", steps)], []
    for name in names:
        with np.errstate(over="ignore"):
            columns.append((name, values[name].mean(axis=0)))
        if name == names[0] and seeds > 1:
            columns += zip(("95% low", "95% high"), hall_interval(values[name]), strict=True)
            notes.append(f"Means over the seeds, with a confidence interval for the mean {name}.")
    if len(shown) < len(steps):
        notes.append(f"{len(shown)} of the {len(steps):,} recorded steps are shown.")
    lost = diverged_at[diverged_at >= 0]
    if len(lost):
        columns.append(("diverged", np.searchsorted(np.sort(lost), steps, side="right")))
        notes.append(
            f"{len(lost):,} of {seeds:,} seeds diverged, the first by step {lost.min():,}; "
            "they count as infinite in every mean."
        )
    rows = [[column[index] for _, column in columns] for index in shown]
    return Table([name for name, _ in columns], rows, title, notes + remarks)

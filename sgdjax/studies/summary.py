"""A study's means as a short table."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from ..base.tables import Table
from .statistics import Interval, quantile_interval, quantile_of

_ROWS = 10
# Of each array, in a study that has nothing else to show.
_ENTRIES = 4


def _shown_columns(steps: np.ndarray) -> np.ndarray:
    """The first and the last, and those nearest to an even spread on a log scale."""
    if len(steps) <= _ROWS:
        return np.arange(len(steps))
    scale = np.log1p(steps)
    wanted = np.linspace(scale[0], scale[-1], _ROWS)
    return np.unique(np.abs(scale - wanted[:, None]).argmin(axis=1))


def single_numbers(values: dict[str, np.ndarray]) -> list[str]:
    """The metrics that are one number a step, the gap first."""
    names = [name for name, value in values.items() if value.ndim == 2]
    return sorted(names, key=lambda name: name != "gap")


def means_table(
    title: str,
    steps: np.ndarray,
    values: dict[str, np.ndarray],
    diverged_at: np.ndarray,
    remarks: list[str],
    interval: Callable[[str], Interval],
    shares: list[float],
) -> Table:
    shown, seeds = _shown_columns(steps), len(diverged_at)
    names = single_numbers(values)
    columns, notes = [("step", steps)], []
    for name in names:
        with np.errstate(over="ignore"):
            columns.append((name, values[name].mean(axis=0)))
        if name == names[0] and seeds > 1:
            columns += zip(("95% low", "95% high"), interval(name), strict=True)
            notes.append(f"Means over the seeds, with a confidence interval for the mean {name}.")
    for name in (name for name in values if name not in names):
        shape = values[name].shape[2:]
        for at in islice(np.ndindex(shape), 0 if names else _ENTRIES):
            with np.errstate(over="ignore", invalid="ignore"):
                columns.append((f"{name}{list(at)}", values[name][:, :, *at].mean(axis=0)))
        notes.append(f"{name} has shape {shape}; study.mean({name!r}) gives each entry's mean.")
    for share in shares if names else ():
        first = values[names[0]]
        found = (quantile_of(first, share), *quantile_interval(first, share))
        columns += zip((f"{names[0]} q{share:g}", "low", "high"), found, strict=True)
    if shares and names:
        notes.append("Each quantile has a 95% interval that holds for any distribution.")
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

"""The table that a study fills, one recorded step at a time."""

from typing import Any

import numpy as np

from ..core.metrics import BUILT_IN, Metrics, Renamed, from_probes, kind_of


def with_divergence(
    xp: Any, values: dict[str, Any], finite: Any, at: np.ndarray, steps: int, renamed: Renamed
) -> Any:
    """Mark diverged seeds. `finite` has a column for each recorded step, then one for the end."""
    lost = ~finite[:, :-1]
    for name, value in values.items():
        if kind_of(name, renamed) in ("objective", "gap"):
            lost = lost | xp.isinf(value) | xp.isnan(value)
    lost = xp.cumsum(xp.concatenate([lost, ~finite[:, -1:]], axis=1), axis=1) > 0
    diverged_at = xp.where(lost[:, -1], xp.asarray([*at, steps])[xp.argmax(lost, axis=1)], -1)
    for name, value in values.items():
        is_lost = lost[:, :-1].reshape(*value.shape[:2], *[1] * (value.ndim - 2))
        is_lost = is_lost | (xp.isnan(value) & (kind_of(name, renamed) in BUILT_IN))
        values[name] = xp.where(is_lost, xp.inf, value)
    return values, diverged_at


class Records:
    """`at` are the steps measured. A resumed study may show only some of them."""

    def __init__(self, seeds: int, at: np.ndarray, shown: np.ndarray | None = None):
        self.at, self.filled, self.is_closed = at, 0, False
        self.shown = at if shown is None else shown
        self.values: dict[str, np.ndarray] = {}
        self.finite = np.ones((seeds, len(at)), bool)

    def add(self, found: dict[str, np.ndarray], finite: np.ndarray) -> None:
        for name, value in found.items():
            if name not in self.values:
                self.values[name] = np.empty((len(value), len(self.at), *value.shape[1:]))
            self.values[name][:, self.filled] = value
        self.finite[:, self.filled] = finite
        self.filled += 1

    def close(self) -> None:
        """Let the next `outcome` take the table over, so that it is never held twice."""
        self.is_closed = True

    def outcome(
        self, metrics: Metrics, key_bits: np.ndarray, finite_now: np.ndarray, step: int
    ) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """The metrics so far, where each seed diverged, and the steps of the columns."""
        at = self.at[: self.filled]
        kept = np.isin(at, self.shown if self.is_closed else at)
        values = {}
        for name in metrics.names if self.filled else ():
            value = self.values.pop(name) if self.is_closed else self.values[name]
            value = value[:, : self.filled]
            if name in metrics.probed:
                value = from_probes(np, metrics.kind(name), value, at, key_bits)
            values[name] = np.ascontiguousarray(value[:, kept])
        finite = np.column_stack([self.finite[:, : self.filled][:, kept], finite_now])
        values, diverged_at = with_divergence(np, values, finite, at[kept], step, metrics.renamed)
        return values, diverged_at, at[kept]

"""A study as a short table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.precision import is_traced
from ..base.tables import Table
from ..storage.fingerprints import described
from ..theory.exact import stability

if TYPE_CHECKING:
    from .study import Study

_ROWS = 10


def _title(study: "Study") -> str:
    size = f"{study.seeds:,} seed{'s' * (study.seeds != 1)}, {study.backend} path"
    if study.setup is not None:
        return f"{described(study.setup.method)} on {described(study.setup.problem)}: {size}"
    saved = study.saved.settings if study.saved else {}
    return f"{saved['method']} on {saved['problem']}: {size}" if "method" in saved else size


def _shown_columns(steps: np.ndarray) -> np.ndarray:
    """The first and the last, and those nearest to an even spread on a log scale."""
    if len(steps) <= _ROWS:
        return np.arange(len(steps))
    scale = np.log1p(steps)
    wanted = np.linspace(scale[0], scale[-1], _ROWS)
    return np.unique(np.abs(scale - wanted[:, None]).argmin(axis=1))


def stability_warnings(study: "Study") -> list[str]:
    """Why the study's mean cannot be trusted, if it ran above the largest stable step."""
    setup = study.setup
    return [] if setup is None else stability.warnings(setup.problem, setup.method, setup.steps)


def study_table(study: "Study") -> Table:
    if is_traced((study.values, study.diverged_at)) or np.ndim(study.diverged_at) != 1:
        return Table((), (), f"A traced or batched study of {', '.join(study.values) or 'x'}")
    shown = _shown_columns(study.steps)
    names = [name for name, value in study.values.items() if value.ndim == 2]
    names.sort(key=lambda name: name != "gap")
    columns: list[tuple[str, Any]] = [("step", study.steps)]
    notes = []
    for name in names:
        columns.append((name, study.mean(name)))
        if name == names[0] and study.seeds > 1:
            columns += zip(("95% low", "95% high"), study.interval(name), strict=True)
            notes.append(f"Means over the seeds, with a confidence interval for the mean {name}.")
    if len(shown) < len(study.steps):
        notes.append(f"{len(shown)} of the {len(study.steps):,} recorded steps are shown.")
    if "gap" in names and study.setup is not None and study.below_resolution().any():
        first = study.steps[study.below_resolution()][0]
        notes.append(f"At step {first:,} the gap falls below what this precision resolves.")
    lost = np.asarray(study.diverged_at)[np.asarray(study.diverged)]
    if len(lost):
        columns.append(("diverged", np.searchsorted(np.sort(lost), study.steps, side="right")))
        notes.append(
            f"{len(lost):,} of {study.seeds:,} seeds diverged, the first by step {lost.min():,}; "
            "they count as infinite in every mean."
        )
    notes += stability_warnings(study)
    if study.resumed_from:
        notes.append(f"Resumed from a checkpoint at step {study.resumed_from:,}.")
    rows = [[values[index] for _, values in columns] for index in shown]
    return Table([name for name, _ in columns], rows, _title(study), notes)

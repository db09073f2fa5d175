"""What `check` hands back."""

import dataclasses
import statistics
from typing import Any

import numpy as np

from ..base.errors import named
from ..base.immutable import Immutable
from ..base.tables import Table, Tabular, format_cell, plain_values
from ..theory.curves import Prediction

VIOLATED, CONSISTENT, NOT_MET = "violated", "consistent", "hypotheses not met"


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict(Immutable):
    """One theorem, or the exact curve, set beside a study.

    Attributes:
        name: the theorem's name in `sgdjax.bounds`, or "exact", or the name of your own `Bound`.
        status: "violated", "consistent" or "hypotheses not met". Consistent is no proof.
        reason: why the hypotheses are not met, or where the violation is clearest.
        metric: what was compared.
        steps, bound, measured: the bound and the sample mean at each step compared, or with a
            `probability` that quantile of the seeds.
        p_value: valid for any tails and any number of seeds; it is not yet corrected for the
            number of tests.
        vacuous: the bound never falls below the start, and ends above ten times the measurement.
        noise_floor: the bound's limit, if it has a known one.
        basis: where the bound on the gradient noise came from.
        lower: a band's lower edge at each step compared.
        probability: that of a bound on single paths, or None for a bound on the mean.
    """

    name: str
    status: str
    reason: str = ""
    metric: str | None = None
    steps: Any = dataclasses.field(default=None, repr=False)
    bound: Any = dataclasses.field(default=None, repr=False)
    measured: Any = dataclasses.field(default=None, repr=False)
    p_value: float | None = None
    vacuous: bool = False
    noise_floor: float | None = None
    basis: str = ""
    lower: Any = dataclasses.field(default=None, repr=False)
    probability: float | None = None

    @property
    def _last(self) -> int:
        """The last column after step 0 at which the bound says something, or else the last."""
        return int(np.append(-1, np.flatnonzero(np.isfinite(self.bound) & (self.steps > 0)))[-1])

    @property
    def ratio(self) -> float | None:
        """Bound over measured at the last step where the bound is finite: 1 is tight."""
        if self.bound is None:
            return None
        with np.errstate(all="ignore"):
            bound, measured = self.bound[self._last], self.measured[self._last]
            if bound == measured:
                return 1.0 if np.isfinite(bound) else np.inf
            return float(bound / measured)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report(Tabular):
    """Every theorem's verdict on a study; `report[name]` picks one.

    Attributes:
        verdicts: violations first, then the tightest, then those that do not apply.
        predictions: asymptotes that apply to the study. They are never tested.
        notes: what else a reader must know, such as diverged seeds.
        level: the chance of any false "violated" in the whole report is at most this.
    """

    verdicts: tuple[Verdict, ...]
    predictions: tuple[Prediction, ...]
    notes: tuple[str, ...]
    level: float
    _title: str
    _is_sound: bool
    # Whether the user listed the bounds, and so wants to see each.
    _is_chosen: bool = False

    def __getitem__(self, name: str) -> Verdict:
        by_name = {verdict.name: verdict for verdict in self.verdicts}
        if name not in by_name:
            raise KeyError(f"{name!r} has no verdict; choose among {', '.join(by_name)}.")
        return by_name[name]

    def _with(self, status: str) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.status == status]

    @property
    def violated(self) -> bool:
        return bool(self._with(VIOLATED))

    @property
    def ok(self) -> bool:
        """Something was tested, nothing was violated, no seed diverged, and nothing explodes."""
        return bool(self._with(CONSISTENT)) and self._is_sound and not self.violated

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None in place of infinity."""
        verdicts = [vars(each) | {"ratio": each.ratio} for each in self.verdicts]
        summary = {"ok": self.ok, "violated": self.violated, "level": self.level}
        return plain_values(summary | {"verdicts": verdicts, "notes": self.notes})

    def _left_out(self, vacuous: list[Verdict], refused: list[Verdict]) -> list[str]:
        """One line for all that the short table does not show."""
        parts = []
        if vacuous:
            names = ", ".join(each.name for each in vacuous)
            parts.append(f"Consistent, but vacuous here: {names}.")
        if refused and len(refused) == len(self.verdicts):
            reason = statistics.mode(each.reason for each in refused)
            parts.append(f"No result applies, most often because {reason}.")
        elif refused:
            parts.append(f"Hypotheses not met: {len(refused)} more.")
        return (
            [" ".join([*parts, f"The table lists them with {named('full', True)}."])]
            if parts
            else []
        )

    def table(self, full: bool | None = None) -> Table:
        """A row for each informative verdict.

        Args:
            full: also show each vacuous bound, and why each of the other results does not apply.
                That is the default only if `check` was given `bounds`.
        """
        full, rows = self._is_chosen if full is None else full, []
        notes = [f"{each.name} is violated {each.reason}." for each in self._with(VIOLATED)]
        notes += self.notes
        vacuous, refused = [each for each in self.verdicts if each.vacuous], self._with(NOT_MET)
        for each in self._with(VIOLATED) + self._with(CONSISTENT):
            status = each.status + ", vacuous" * each.vacuous
            metric = (
                each.metric if each.probability is None else f"{each.metric} q{each.probability:g}"
            )
            last = [column[each._last] for column in (each.steps, each.bound, each.measured)]
            rows += [[each.name, status, metric, *last, each.ratio]] * (full or not each.vacuous)
        if not full:
            notes += self._left_out(vacuous, refused)
        if full and vacuous:
            notes.append(
                "Vacuous: the bound never falls below the starting value, and ends above ten "
                "times the measurement, so agreeing with it shows little."
            )
        if full and refused:
            notes.append("Hypotheses not met:")
            for reason in dict.fromkeys(each.reason for each in refused):
                names = ", ".join(each.name for each in refused if each.reason == reason)
                notes.append(f"- {names}: {reason}.")
        columns = ["theorem", "verdict", "metric", "step", "bound", "measured", "bound/measured"]
        return Table(columns, rows, f"{self._title}, at level {format_cell(self.level)}", notes)

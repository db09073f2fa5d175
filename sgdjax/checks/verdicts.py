"""What `check` hands back."""

import dataclasses
from typing import Any

import numpy as np

from ..base.immutable import Immutable
from ..base.tables import Table, Tabular, format_cell, plain_values
from ..theory.curves import Prediction

VIOLATED, CONSISTENT, NOT_MET = "violated", "consistent", "hypotheses not met"


@dataclasses.dataclass(frozen=True, eq=False)
class Verdict(Immutable):
    """One theorem, or the exact curve, set beside a study.

    Attributes:
        name: the theorem's name in `sgdjax.bounds`, or "exact".
        status: "violated", "consistent" or "hypotheses not met". Consistent is no proof.
        reason: why the hypotheses are not met, or where the violation is clearest.
        metric: what was compared.
        steps, bound, measured: the bound and the sample mean at each step compared.
        p_value: valid for any tails and any number of seeds; it is not yet corrected for the
            number of tests.
        vacuous: the bound never falls below the start, and ends above ten times the measurement.
        noise_floor: the bound's limit, if it has a known one.
        basis: where the bound on the gradient noise came from.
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

    @property
    def ratio(self) -> float | None:
        """Bound over measured at the last step compared: 1 is tight."""
        if self.bound is None:
            return None
        with np.errstate(all="ignore"):
            bound, measured = self.bound[-1], self.measured[-1]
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

    def __getitem__(self, name: str) -> Verdict:
        by_name = {verdict.name: verdict for verdict in self.verdicts}
        if name not in by_name:
            raise KeyError(f"{name!r} has no verdict; choose among {', '.join(by_name)}.")
        return by_name[name]

    @property
    def violated(self) -> bool:
        return any(verdict.status == VIOLATED for verdict in self.verdicts)

    @property
    def ok(self) -> bool:
        """Something was tested, nothing was violated, and the run was stable in every seed."""
        is_tested = any(each.status == CONSISTENT for each in self.verdicts)
        return is_tested and self._is_sound and not self.violated

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None in place of infinity."""
        verdicts = [vars(each) | {"ratio": each.ratio} for each in self.verdicts]
        summary = {"ok": self.ok, "violated": self.violated, "level": self.level}
        return plain_values(summary | {"verdicts": verdicts, "notes": self.notes})

    def table(self) -> Table:
        rows, notes = [], list(self.notes)
        refusals: dict[str, list[str]] = {}
        for each in self.verdicts:
            if each.status == NOT_MET:
                refusals.setdefault(each.reason, []).append(each.name)
                continue
            status = each.status + ", vacuous" * each.vacuous
            last = (each.steps[-1], each.bound[-1], each.measured[-1], each.ratio)
            rows.append([each.name, status, each.metric, *last])
            if each.status == VIOLATED:
                notes.insert(0, f"{each.name} is violated {each.reason}.")
        if any(each.vacuous for each in self.verdicts):
            notes.append(
                "Vacuous: the bound never falls below the starting value, and ends above ten "
                "times the measurement, so agreeing with it shows little."
            )
        if refusals:
            notes.append("Hypotheses not met:")
            notes += [f"- {', '.join(names)}: {reason}." for reason, names in refusals.items()]
        columns = ["theorem", "verdict", "metric", "step", "bound", "measured", "bound/measured"]
        return Table(columns, rows, f"{self._title}, at level {format_cell(self.level)}", notes)

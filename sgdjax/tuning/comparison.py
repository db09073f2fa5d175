"""The outcome of `compare`: paired differences between methods."""

import dataclasses
import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.tables import Table, Tabular, Worded, format_cell, plain_values
from ..studies.frames import labelled_frame
from ..studies.statistics import paired_test
from ..studies.study import Study
from ..studies.summary import single_numbers
from .budget import Budget
from .conditions import LAST, Goal, Score, score_of
from .grid import in_words, shown
from .sweep import Sweep

if TYPE_CHECKING:
    from pandas import DataFrame

# Smaller p-values rest on tails that the seeds cannot vouch for.
SMALLEST_P = 1e-4
_ONE_SIDED = 0.9


@dataclasses.dataclass(frozen=True)
class Difference:
    """One method's final metric minus another's. If either diverged, there is no test: NaN.

    Attributes:
        mean: the mean of the seeds' differences.
        low, high: its interval, widened for the number of comparisons.
        ratio: the mean of `method` over that of `other`; NaN unless both are positive.
        effect_size: `mean` over the standard deviation of the differences (Cohen's d_z).
        p_value: two-sided, multiplied by the number of comparisons (Bonferroni).
        share_lower: the share of seeds on which `method` ended strictly lower.
        verdict: "better", "worse", "unclear", "diverged", or "below resolution" where both
            gaps may reflect rounding. If rare paths carry a mean, the exact one takes its place;
            where there is none, that method is never called the better one.
    """

    method: str
    other: str
    mean: float
    low: float
    high: float
    ratio: float
    effect_size: float
    p_value: float
    share_lower: float
    verdict: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tabular):
    """Methods run on the same seeds, from `compare`.

    Attributes:
        studies: each method's study, by name.
        sweeps: the tuning of each method that was given as a factory, by name.
        metric: the metric that is compared at the end.
        maximise: whether higher is better.
        baseline: the method that the others are set against, or None for all pairs.
        confidence: the chance that all the intervals hold together.
    """

    studies: dict[str, Study]
    sweeps: dict[str, Sweep]
    metric: str
    maximise: bool
    baseline: str | None
    confidence: float
    _budget: Budget

    @property
    def _goal(self) -> Goal:
        return Goal(self.metric, self.maximise)

    @functools.cached_property
    def _scores(self) -> dict[str, Score]:
        """If one method needs its exact mean, it is set against the others' exact ones."""
        needed = any(score_of(study, self._goal).is_exact for study in self.studies.values())
        return {
            name: score_of(study, self._goal, prefers_exact=needed)
            for name, study in self.studies.items()
        }

    @property
    def ranking(self) -> list[str]:
        """The names, from the best final mean to the worst."""
        return sorted(self.studies, key=lambda name: self._goal.sign * self._scores[name].mean)

    def _pairs(self) -> list[tuple[str, str]]:
        if self.baseline is None:
            return [(worse, better) for better, worse in itertools.combinations(self.ranking, 2)]
        return [(name, self.baseline) for name in self.ranking if name != self.baseline]

    @property
    def differences(self) -> list[Difference]:
        """Every comparison that the correction counts."""
        return [self.difference(*pair) for pair in self._pairs()]

    def difference(self, method: str, other: str) -> Difference:
        """`method` minus `other`, seed by seed."""
        pairs = self._pairs()
        if (method, other) not in pairs and (other, method) not in pairs:
            way_out = f"name two of {', '.join(self.studies)}"
            way_out += "" if self.baseline is None else f", one being {self.baseline}"
            raise ValueError(f"{method!r} was not compared with {other!r}; {way_out}.")
        first, second = self._scores[method], self._scores[other]
        own, theirs = first.mean, second.mean
        ratio = own / theirs if own > 0 and theirs > 0 else math.nan
        low = high = effect_size = p_value = math.nan
        if math.isinf(own) or math.isinf(theirs):
            verdict = "diverged"
        else:
            each_confidence = 1 - (1 - self.confidence) / len(pairs)
            low, high, p_value, effect_size = paired_test(
                first.values - second.values, each_confidence
            )
            p_value = min(p_value * len(pairs), 1.0)
            above, below = ("better", "worse") if self.maximise else ("worse", "better")
            verdict = above if low > 0 else below if high < 0 else "unclear"
            if (second if own > theirs else first).is_doubtful:
                verdict = "unclear"
            if first.is_unresolved and second.is_unresolved:
                verdict = "below resolution"
        figures = (own - theirs, low, high, ratio, effect_size, p_value)
        share_lower = float(np.mean(first.seeds < second.seeds))
        return Difference(method, other, *figures, share_lower, verdict)

    def _cells(self, name: str, reference: str) -> list[Any]:
        if name == reference:
            return [None] * 5 + [
                "baseline" if self.baseline else "highest" if self.maximise else "lowest"
            ]
        found = self.difference(name, reference)
        if found.verdict == "diverged":
            is_lost = math.isinf(self._scores[name].mean)
            return [None] * 5 + ["diverged" if is_lost else "not tested"]
        interval = f"[{format_cell(found.low)}, {format_cell(found.high)}]"
        p_text = f"<{SMALLEST_P}" if found.p_value < SMALLEST_P else f"{found.p_value:.2g}"
        effect = Worded(found.effect_size, f"{found.effect_size:.2f}")
        ratio = None if math.isnan(found.ratio) else found.ratio
        if self._scores[name].is_exact and self._scores[reference].is_exact:
            return [ratio, found.mean, None, None, None, found.verdict]
        return [ratio, found.mean, interval, effect, Worded(found.p_value, p_text), found.verdict]

    def _notes(self, reference: str) -> list[str]:
        tests = len(self._pairs())
        notes = [
            f"Differences from {reference}, paired by seed. The effect is their mean over their "
            "standard deviation: beyond 1 in size, most single runs show it. p is the chance of "
            "so large a difference between equally good methods."
        ]
        notes += ["The gap is f(x) - f*: how far the objective is above its least value."] * (
            self.metric == "gap"
        )
        if tests > 1:
            family = "comparisons" if self.baseline else "pairs"
            notes.append(f"Intervals and p-values are corrected for all {tests} {family}.")
        if exact := [name for name, score in self._scores.items() if score.is_exact]:
            notes.append(
                f"Rare paths carry a mean, so the exact one is used for {', '.join(exact)}."
            )
        counts = [study.gradient_counts[-1] for study in self.studies.values()]
        if self._budget.unit == "steps" and max(counts) > 1.1 * min(counts):
            notes.append(
                f"The methods used from {min(counts):,.0f} to {max(counts):,.0f} gradients, so "
                "equal steps are not equal work."
            )
        for name in self.ranking:
            study, tuning = self.studies[name], self.sweeps.get(name)
            own = study._warnings(self.metric, LAST)
            if tuning is not None:
                apart = tuning.best_study.seeds
                by = f" by {tuning.metric}" * (tuning.metric != self.metric)
                tuned = f"Tuned to {in_words(tuning.best)}{by} on {apart:,} other seeds."
                own = [tuned, *tuning._edge_notes(), *own]
            found = None if name == reference else self.difference(name, reference)
            is_unclear = found is not None and found.verdict == "unclear" and found.mean != 0
            if found and is_unclear and abs(found.share_lower - 0.5) >= _ONE_SIDED - 0.5:
                own.append(
                    f"Lower on {found.share_lower:.0%} of the seeds, but a few seeds dominate the "
                    "mean difference; more seeds may settle it."
                )
            if study.diverged.any():
                own.append(f"{study.diverged.sum():,} of {study.seeds:,} seeds diverged.")
            if self._scores[name].is_unresolved:
                own.append(f"Its {self.metric} is below what this precision resolves.")
            notes += [f"{name}: {' '.join(own)}"] if own else []
        return notes

    def table(self) -> Table:
        """The methods in order, each against the baseline or else against the best."""
        reference = self.ranking[0] if self.baseline is None else self.baseline
        rows, recorded = [], single_numbers(self.studies[reference].values)
        others = [each for each in recorded if each != self.metric]
        for name in self.ranking:
            study = self.studies[name]
            own = [name, study.steps[-1], *(study.mean(each)[-1] for each in others)]
            rows.append([*own, self._scores[name].mean, *self._cells(name, reference)])
        tested = ["ratio", "difference", f"{100 * self.confidence:g}% interval", "effect", "p", ""]
        title = f"Mean {self.metric} after {self._budget}, {study.seeds:,} seeds"
        columns = ["method", "steps", *others, self.metric, *tested]
        return Table(columns, rows, title, self._notes(reference))

    def to_dataframe(self) -> "DataFrame":
        """Every study's DataFrame in one, after a column `method`."""
        frames = [study.to_dataframe() for study in self.studies.values()]
        return labelled_frame([{"method": name} for name in self.studies], frames)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as values that JSON can hold, with None for any that is not finite."""

        def described(name: str) -> dict[str, Any]:
            tuning = self.sweeps.get(name)
            tuned = tuning and {
                "best": {keyword: shown(value) for keyword, value in tuning.best.items()},
                "on_edge": tuning.on_edge,
            }
            return {"name": name, "tuning": tuned, "study": self.studies[name].to_dict()}

        found = {
            "metric": self.metric,
            "maximise": self.maximise,
            "budget": {self._budget.unit: self._budget.amount},
            "baseline": self.baseline,
            "confidence": self.confidence,
            "methods": [described(name) for name in self.ranking],
            "differences": [dataclasses.asdict(each) for each in self.differences],
        }
        return plain_values(found)

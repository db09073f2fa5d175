"""A study and its verdicts in a few plain sentences."""

import numpy as np

from ..checks.claims import EXACT
from ..checks.verdicts import CONSISTENT, VIOLATED, Report, Verdict
from ..core.metrics import TAIL_GAP
from ..studies.study import Study

_CLASSICAL = "strongly_convex"
_MOST_TELLING = (EXACT, "band", "tail_mean", _CLASSICAL)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _short(number: float) -> str:
    return f"{float(f'{number:.3g}'):,g}"


def _outcome(study: Study) -> str:
    if lost := int(study.diverged.sum()):
        return f"{lost:,} of {_counted(study.seeds, 'seed')} diverged; try a smaller --step-size."
    metric = "gap" if "gap" in study.values else "objective"
    (first, *_, last), (low, high) = study.mean(metric), study._mean_interval(metric)
    subject = "gap to the optimum" if metric == "gap" else metric
    verb = "fell" if last < first else "went"
    told = f"The mean {subject} {verb} from {_short(first)} to {_short(last)}"
    if metric == "gap" and study.below_resolution()[-1]:
        return f"{told}, which is within rounding of 0."
    if study._rare_paths(metric).in_doubt[-1]:
        return f"{told}, but rare paths carry that mean, so it is in doubt."
    interval = f" (95% interval: {_short(low[-1])} to {_short(high[-1])})"
    return f"{told}{interval * bool(low[-1] < high[-1] < np.inf)}."


def _claim(verdict: Verdict, last_step: int) -> str:
    """What one result says of the gap at the last step that it reached."""
    step, bound = verdict.steps[-1], _short(verdict.bound[-1])
    when = "at the end" if step == last_step else f"at step {step:,}"
    if verdict.name == EXACT:
        return f"The exact mean gap {when} is {bound}."
    if verdict.lower is not None:
        return f"The proven band {when} runs from {_short(verdict.lower[-1])} to {bound}."
    ratio = verdict.ratio or 0
    times = f", {ratio:,.{ratio < 100:d}f} times the measurement" * bool(1.1 <= ratio < 1e6)
    if verdict.metric == TAIL_GAP:
        span = f"steps {step // 2:,} to {step:,}"
        return f"The bound on the mean gap over {span} is {bound}{times}."
    kind = "classical bound" if verdict.name == _CLASSICAL else "bound"
    floor = f"; its noise floor is {_short(verdict.noise_floor)}" if verdict.noise_floor else ""
    return f"The {kind} ({verdict.name}) {when} is {bound}{times}{floor}."


def _theory(report: Report, last_step: int) -> list[str]:
    if violated := [each.name for each in report.verdicts if each.status == VIOLATED]:
        return [f"The run violates the theory: {', '.join(violated)}."]
    tested = [each for each in report.verdicts if each.status == CONSISTENT]
    if not tested:
        return ["No theorem covers this run, so nothing was checked."]
    told = f"The theory has {_counted(len(tested), 'result')} for this run, and none is violated"
    if not report.ok:
        return [f"{told}, but the run is unstable; see the notes under the verdicts."]
    useful = [each for each in tested if not each.vacuous and np.isfinite(each.bound[-1])]
    if not useful:
        return [f"{told}, but no bound is tight enough to say much."]
    # The report lists the tightest first.
    on_gap = [each for each in useful if each.metric in ("gap", TAIL_GAP)]
    on_gap.sort(key=lambda each: each.name not in _MOST_TELLING)
    return [f"{told}.", *(_claim(each, last_step) for each in on_gap[:2])]


def summary(method: str, subject: str, study: Study, report: Report) -> list[str]:
    """What ran, where it got to, and what the theory says."""
    steps = int(study.steps[-1])
    ran = (
        f"Ran {method} on {subject}: {_counted(study.seeds, 'seed')} of {_counted(steps, 'step')}."
    )
    return [ran, _outcome(study), *_theory(report, steps)]

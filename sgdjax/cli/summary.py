"""What a study or a comparison found, in a few plain sentences."""

import numpy as np

from ..checks.claims import EXACT
from ..checks.verdicts import CONSISTENT, VIOLATED, Report, Verdict
from ..core.metrics import TAIL_GAP
from ..studies.study import Study
from ..tuning.comparison import SMALLEST_P, Comparison
from .methods import SCHEDULES, Choice
from .problems import TEST_ERROR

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


def study_summary(method: str, subject: str, study: Study, report: Report) -> list[str]:
    """What ran, where it got to, and what the theory says."""
    steps = int(study.steps[-1])
    ran = (
        f"Ran {method} on {subject}: {_counted(study.seeds, 'seed')} of {_counted(steps, 'step')}."
    )
    told = [ran, _outcome(study)]
    if TEST_ERROR in study.values and not study.diverged.any():
        told.append(f"The mean test error is {_short(study.mean(TEST_ERROR)[-1])}.")
    return [*told, *_theory(report, steps)]


def _against(comparison: Comparison, best: str, other: str) -> str:
    """By how much the best method leads another, and how surely."""
    found = comparison.difference(other, best)
    if found.verdict == "diverged":
        return f"{other} diverged."
    if found.verdict == "below resolution":
        return f"It and {other} are both within rounding of 0; --x64 may tell them apart."
    if comparison._scores[best].is_unresolved:
        lead = _short(comparison._scores[other].mean)
    elif found.ratio >= 2:
        lead = f"{_short(found.ratio)} times as high"
    elif found.ratio >= 1:
        lead = f"{float(f'{100 * (found.ratio - 1):.2g}'):g}% higher"
    else:
        lead = f"higher by {_short(found.mean)}"
    p_value = f"p < {SMALLEST_P}" if found.p_value < SMALLEST_P else f"p = {found.p_value:.2g}"
    seeds = _counted(comparison.studies[best].seeds, "paired seed")
    told = f"That of {other} is {lead}" if found.mean else f"That of {other} is the same"
    if found.verdict == "worse":
        return f"{told}, a clear difference ({p_value} on {seeds})."
    return f"{told}, and {seeds} cannot tell the two apart ({p_value})."


def recommendation(comparison: Comparison, choices: dict[str, Choice], subject: str) -> list[str]:
    """Which method, step and schedule; by how much; and how surely."""
    (best, second, *_), metric = comparison.ranking, comparison.metric
    choice, score = choices[best], comparison._scores[best]
    if not np.isfinite(score.mean):
        return [f"Every method diverged on {subject}; try smaller steps, or --standardize."]
    setting = ""
    if choice.step_size is not None:
        setting = f" with step size {choice.step_size:g} and {SCHEDULES[choice.schedule]}"
    measure = "gap to the optimum" if metric == "gap" else metric
    other = second if comparison.baseline in (None, best) else str(comparison.baseline)
    value = "within rounding of 0" if score.is_unresolved else _short(score.mean)
    told = [
        f"Use {choice.name}{setting}: on {subject}, its mean {measure} after "
        f"{comparison._budget} is {value}, the lowest of {len(choices)} methods.",
        _against(comparison, best, other),
    ]
    rest = [name for name in comparison.ranking[1:] if name != other]
    if comparison.baseline in (None, best):
        verdicts = {name: comparison.difference(name, best).verdict for name in rest}
        if close := [name for name in rest if verdicts[name] not in ("worse", "diverged")]:
            told.append(f"{best} is not shown to be better than {', '.join(close)}.")
    if score.is_doubtful:
        told.append(f"Rare paths carry the mean of {best}, which may be far higher.")
    if edged := [label for label, each in comparison.sweeps.items() if each.on_edge]:
        told.append(
            f"The best step of {', '.join(edged)} is the smallest or largest one tried, so a "
            "wider --tune may change this."
        )
    if TEST_ERROR in comparison.studies[best].values:
        told.append(
            "How sure this is covers the choice of seeds, not that of the test rows."
            if metric == TEST_ERROR
            else f"The mean test error of {best} is "
            f"{_short(comparison.studies[best].mean(TEST_ERROR)[-1])}; --judge can rank by it."
        )
    return told

"""`check`: every theorem that applies to a study, with its verdict and its tightness."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.guarantees import HypothesesNotMet
from ..base.precision import is_traced
from ..base.tables import format_cell
from ..core.arguments import ConstantsLike, MethodLike
from ..problems.base import linear_model
from ..studies.statistics import hall_interval
from ..studies.study import Study
from ..theory import predictions
from ..theory.curves import Prediction
from .claims import EXACT, Claim, Sampled, checked_level
from .subject import Subject, samples_for
from .verdicts import CONSISTENT, NOT_MET, VIOLATED, Report, Verdict

# A prediction multiplies the data by a square matrix some dozens of times.
_PREDICTION_WORK = 10**8


def verdict_on(subject: Sampled, claim: Claim, samples: dict[str, Any], level: float) -> Verdict:
    ceiling, (p_value, worst) = claim.ceilings[0], claim.test(samples)
    bound, steps = ceiling.values, subject.steps[: len(ceiling.values)]
    with np.errstate(over="ignore"):
        measured = np.asarray(samples[ceiling.metric], np.float64)[:, : len(bound)].mean(axis=0)
    reason, later, vacuous = "", steps > 0, False
    if p_value <= level:
        first, last = worst[0], worst[-1]
        where = (
            f"step {steps[last]:,}" if first == last else f"steps {steps[first]:,}-{steps[last]:,}"
        )
        reason = (
            f"most clearly at {where} (p = {p_value:.1e}): at step {steps[last]:,} the mean "
            f"{ceiling.metric} is {format_cell(measured[last])} against {format_cell(bound[last])}"
        )
    elif claim.bound is not None and later.any():
        start = measured[0] if steps[0] == 0 else subject.start_value(ceiling.metric)
        # A bound that sets out from the start cannot be ten times too high at once.
        ends_high = bound[-1] > 10 * measured[-1] or np.isinf(ceiling.allowed[-1])
        vacuous = bool(bound[later].min() >= start and ends_high)
    floor, basis = (claim.bound.noise_floor, claim.bound.basis) if claim.bound else (None, "")
    status = VIOLATED if reason else CONSISTENT
    compared = (ceiling.metric, steps, bound, measured)
    return Verdict(claim.name, status, reason, *compared, p_value, vacuous, floor, basis)


def _predictions(subject: Subject) -> list[Prediction]:
    problem, found = subject.setup.problem, []
    host = linear_model(problem)
    if host is None or (host.matrix.size + host.width**2) * host.width <= _PREDICTION_WORK:
        for predict in (predictions.plateau, predictions.averaging):
            with contextlib.suppress(HypothesesNotMet):
                found.append(predict(problem, subject.method))
    return found


def _notes(subject: Subject, claims: list[Claim], samples: dict[str, Any]) -> Iterator[str]:
    study, steps = subject.study, subject.steps
    if subject.instability:
        yield str(subject.instability)
    lost = np.asarray(study.diverged_at)[np.asarray(study.diverged)]
    if len(lost):
        yield f"{len(lost):,} of {study.seeds:,} seeds diverged, the first by step {lost.min():,}."
    for claim in claims:
        ceiling = claim.ceilings[0]
        if ceiling.below_resolution.any():
            first = steps[ceiling.below_resolution.argmax()]
            yield (
                f"At step {first:,}, {claim.name} falls below what this precision resolves, and "
                "is tested only up to rounding; x64 goes further."
            )
        if claim.name != EXACT:
            continue
        known = len(ceiling.values)
        if known < len(steps):
            yield (
                f"The exact curve stops at step {steps[known - 1]:,} to save time; "
                "assert_matches_exact goes to the end."
            )
        highest = hall_interval(np.asarray(samples["gap"])[:, :known])[1]
        hidden = (ceiling.values > 3 * highest) & ~ceiling.below_resolution & (steps[:known] > 0)
        if hidden.any() and not subject.instability:
            yield (
                f"The mean cannot be trusted: at step {steps[hidden.argmax()]:,} it is far below "
                "the exact one. Paths too rare to sample carry that, or the run has less noise "
                "than claimed."
            )


def _rank(verdict: Verdict) -> tuple[Any, ...]:
    order = (VIOLATED, CONSISTENT, NOT_MET).index(verdict.status)
    return order, verdict.name != EXACT, verdict.ratio or 0


def check(
    study: Study,
    *,
    claim: MethodLike | None = None,
    constants: ConstantsLike = None,
    level: float = 0.01,
) -> Report:
    """Test a study against every theorem whose hypotheses hold, and the exact curve if it has one.

    If a theorem needs a metric that the study lacks, the same seeds run again to record it.

    Args:
        claim: the method that the study is said to have run, such as the `SGD` that an optax
            optimiser stands for. `audit` tests such a claim far more sharply.
        constants: overrides any of the problem's constants.
        level: the most that the chance of a false "violated" may be, over the whole report.
    """
    level, subject = checked_level(level), Subject(study, claim, constants)
    if is_traced(study):
        raise TypeError("study is traced; call check outside jit, or use assert_within_bounds.")
    claims, reasons = subject.theorem_claims()
    try:
        claims.append(subject.exact_claim())
    except HypothesesNotMet as error:
        reasons[EXACT] = str(error)
    samples = samples_for(study, claims)
    verdicts = [verdict_on(subject, each, samples, level / len(claims)) for each in claims]
    verdicts = sorted(verdicts, key=_rank) + [
        Verdict(name, NOT_MET, why) for name, why in reasons.items()
    ]
    notes, predicted, last = (
        list(_notes(subject, claims, samples)),
        _predictions(subject),
        study.steps[-1],
    )
    for each in predicted:
        gap = format_cell(each(last))
        where = "levels off near" if each.name == "plateau" else f"at step {last:,} is near"
        notes.append(f"Prediction, not a bound ({each.name}): the gap {where} {gap}.")
    title = f"The theory against {study.seeds:,} seed{'s' * (study.seeds != 1)}"
    is_sound = subject.is_stable and not np.any(study.diverged)
    return Report(tuple(verdicts), tuple(predicted), tuple(notes), level, title, is_sound)

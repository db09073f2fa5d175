"""Whether a run's expectation explodes, which no agreement with a bound excuses."""

import contextlib

import numpy as np

from ..base.guarantees import HypothesesNotMet
from ..base.precision import is_traced
from ..base.tables import format_cell
from ..theory.exact.moments import EXACT_OPTIONS
from ..theory.given import Given
from .subject import Subject

# An expectation this many times above what the start and the noise account for has exploded.
_EXPLODED = 1000


def _is_decided(given: Given) -> bool:
    """Is the stability of these settings known exactly?"""
    try:
        given.require_sgd(*EXACT_OPTIONS)
        _ = given.exact_model
    except HypothesesNotMet:
        return False
    return True


def _noise_level(given: Given) -> float | None:
    """About the gap that the noise of one long but stable step leaves."""
    with contextlib.suppress(HypothesesNotMet):
        model = given.exact_model
        values, vectors = model.spectrum
        return float(np.sum(np.diag(vectors.T @ model.noise_at_optimum @ vectors) / values))
    known = given.start.known
    variance = known.variance_at_optimum if known.variance_bound is None else known.variance_bound
    return None if variance is None or not known.smoothness else variance / known.smoothness


def _heights(subject: Subject) -> np.ndarray:
    """The expected gap at each step: exact as far as that is known, and otherwise sampled."""
    study, heights = subject.study, np.zeros(len(subject.steps))
    if not is_traced(study.values):
        if "gap" in study.values:
            heights = study.mean("gap")
        elif "objective" in study.values:
            heights = study.mean("objective") - subject.given.start.value
    exact = subject.exact
    if exact is None and subject.instability:
        with contextlib.suppress(HypothesesNotMet):
            exact = subject.given.exact[0]
    return heights if exact is None else np.append(exact.mean("gap"), heights[len(exact.steps) :])


def _blow_up(subject: Subject) -> str:
    start, heights = subject.given.start, _heights(subject)
    lowest = start.known.lower_bound
    level = start.height if lowest is None else start.value - lowest
    if not heights.max() > _EXPLODED * level:
        return ""
    noise = _noise_level(subject.given)
    if heights.max() <= _EXPLODED * (
        level + (heights[subject.steps > 0][0] if noise is None else noise)
    ):
        return ""
    return (
        f"The expectation explodes: by step {subject.steps[heights.argmax()]:,} the mean objective "
        f"has risen by {format_cell(heights.max())}."
    )


def _may_explode(given: Given) -> str:
    """Past 2/L_c, noise that grows with x can carry the mean off on paths too rare to sample."""
    given.require_sgd("row_weights", l1=True)
    known, factor = given.start.known, given.smallest_factor
    if known.variance_bound is not None or known.second_moment_bound is not None:
        return ""
    steepest = factor * given.start.constant("max_smoothness") + (1 - factor) * given.smoothness
    step_size = given.step_size_at(given.horizon - 1)
    return (step_size * steepest > 2) * (
        f"The expectation may explode unseen: step_size={step_size:.4g} is above "
        f"2/L_c={2 / steepest:.4g}, and no bound on the gradient noise is known."
    )


def explosion(subject: Subject, *, needs_proof: bool) -> str:
    """Why the expectation explodes or, with `needs_proof`, why it may; empty if it does not."""
    given, unstable = subject.given, subject.instability
    if unstable and unstable.lasts:
        return str(unstable)
    is_decided, found = _is_decided(given), ""
    if (is_decided and given.is_steady) or not subject.steps[-1]:
        return ""
    with contextlib.suppress(HypothesesNotMet):
        found = _blow_up(subject)
    with contextlib.suppress(HypothesesNotMet):
        found = found or (_may_explode(given) if needs_proof and not is_decided else "")
    return found

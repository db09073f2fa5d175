"""The checks as chex assertions, which work eagerly and under `chex.chexify`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..base.guarantees import HypothesesNotMet
from ..base.precision import is_traced
from ..core.arguments import ConstantsLike, MethodLike
from ..studies.study import Study
from ..theory.exact.moments import expectations
from .check import verdict_on
from .claims import Claim, Sampled, checked_level
from .subject import Subject, samples_for


def assert_true(condition: Any, message: str) -> None:
    import chex

    if is_traced(condition):
        chex.assert_trees_all_equal(condition, np.array(True), custom_message=message)
    else:
        chex.assert_equal(
            bool(condition), True, custom_message=message, include_default_message=False
        )


def assert_on_host(holds: Callable[[Any], bool], traced: Any, message: str) -> None:
    """Assert, from inside a trace, what `holds` finds in float64 NumPy."""
    answer = jax.ShapeDtypeStruct((), bool)
    traced = jax.lax.stop_gradient(traced)
    assert_true(
        jax.pure_callback(
            lambda values: np.bool_(holds(values)), answer, traced, vmap_method="sequential"
        ),
        message,
    )


def _assert_claims(subject: Sampled, claims: list[Claim], level: float) -> None:
    samples, share = samples_for(subject.study, claims), level / len(claims)
    for claim in claims:
        message = f"{claim.name} is violated"
        if is_traced(samples):
            holds = lambda values, claim=claim: claim.test(values).p_value > share  # noqa: E731
            assert_on_host(holds, samples, f"{message}; check(study) outside jit says where.")
        else:
            with jax.core.eval_context():
                reason = verdict_on(subject, claim, samples, share).reason
            assert_true(not reason, f"{message} {reason}.")


def assert_within_bounds(
    study: Study,
    bound: Callable[[int], float] | None = None,
    *,
    claim: MethodLike | None = None,
    constants: ConstantsLike = None,
    level: float = 0.01,
) -> None:
    """Fail if the study's expectation is above a bound, or if no theorem applies to it.

    If the bounds hold, it fails with a probability of at most `level`, whatever the tails. Under
    `chex.chexify`, the theorems need the problem, the method and `x0` built outside the trace.

    Args:
        bound: a `Bound`, or your own `k -> value` on the gap. By default, every theorem whose
            hypotheses hold; a diverged seed or an unstable step then fails too.
        claim, constants: as for `check`.
    """
    level = checked_level(level)
    if bound is not None:
        with jax.core.eval_context():
            is_bare = isinstance(study, Study) and study.setup is None
            sampled = Sampled(study) if is_bare else Subject(study, claim, constants)
            given = sampled.bound_claim(bound)
        is_tested = np.isfinite(given.ceilings[0].values).any()
        assert_true(is_tested, "The bound is infinite at every recorded step.")
        return _assert_claims(sampled, [given], level)
    with jax.core.eval_context():
        subject = Subject(study, claim, constants)
        claims, reasons = subject.theorem_claims()
    if not claims:
        causes = "; ".join(list(dict.fromkeys(reasons.values()))[:3])
        return assert_true(False, f"No theorem applies (hypotheses not met): {causes}.")
    _assert_claims(subject, claims, level)
    # A bound that grows without limit holds for an unstable run too, and must not pass it.
    assert_true(subject.is_stable, str(subject.instability))
    lost = study.diverged_at if is_traced(study.diverged_at) else np.asarray(study.diverged_at)
    return assert_true((lost < 0).all(), "Some seeds diverged.")


def assert_matches_exact(
    study: Study, *, claim: MethodLike | None = None, level: float = 0.01
) -> None:
    """Fail if a least-squares study departs from `exact`, or if `exact` cannot judge it.

    It bets against both the exact gap and the exact spread about E X^k, so it sees a run that is
    too fast as well as one that is too slow. A right study fails with a probability of at most
    `level`, whatever the tails. The seeds run again to record their iterates.
    """
    with jax.core.eval_context():
        level, subject = checked_level(level), Subject(study, claim)
        try:
            exact = expectations(
                subject.setup.problem, subject.method, subject.setup.x0, study.steps
            )[0]
            claims, cause = [subject.exact_claim(exact)], ""
        except HypothesesNotMet as error:
            claims, cause = [], str(error)
    if not claims:
        return assert_true(False, f"The exact curve cannot judge this study: {cause}.")
    return _assert_claims(subject, claims, level)

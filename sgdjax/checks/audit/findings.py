"""Putting the audit's comparison of steps into words."""

from collections.abc import Iterator

import numpy as np

from .steps import Moves


def _multiple(value: float) -> str:
    return f"{value:.2f}" if 0.005 < abs(value - 1) < 9 else f"{value:.6g}"


def _mean_finding(moves: Moves) -> str:
    if moves.claimed_mean == 0:
        return "the method moves where the claimed mean step is zero"
    if abs(moves.along_claim) > 0.9999:
        scale = 0.0 if abs(moves.scale) < 1e-4 else moves.scale
        uphill = ", so it goes uphill" * bool(scale < 0)
        return f"the mean step is {_multiple(scale)} times the claimed one{uphill}"
    share = 100 * moves.mean_error / moves.claimed_mean
    text = f"the mean step is off by {share:.2g}% of the claimed one"
    # After one step from zero, x is the previous move, and the cause cannot be told.
    is_penalty, is_momentum = abs(moves.along_x) > 0.999, abs(moves.along_previous) > 0.999
    if is_penalty and not is_momentum:
        change = "dropped" if moves.along_x > 0 else "added"
        return f"{text}, along x, as when a penalty is {change}"
    if is_momentum and not is_penalty:
        return f"{text}, along the previous move, as with momentum"
    return text


def step_findings(found: Moves, draws: int, is_complete: bool, level: float) -> Iterator[str]:
    from scipy.special import stdtrit

    all_ = Moves(*(np.asarray(each, np.float64) for each in found))
    is_usable = np.isfinite(all_.rounding)
    with np.errstate(all="ignore"):
        is_biased = all_.mean_error > all_.rounding
        is_misscaled = np.abs(all_.real_spread - all_.claimed_spread) > all_.rounding
        # A method that matches the claim on most draws is paired with it, and then any draw that
        # differs is proof. Otherwise a sample of draws needs a test.
        is_paired = is_complete | (all_.differing_share < 0.5)
        limit = -stdtrit(max(draws // 2 - 1, 1), level / (4 * is_usable.size))
        is_biased &= is_paired | (np.abs(all_.mean_score) > limit)
        is_misscaled &= is_paired | (np.abs(all_.variance_score) > limit)
        is_broken = ~np.isfinite(all_.mean_error)
        is_rare = (not is_complete) & is_paired & (all_.differing_share > 0) & ~is_biased
        is_comparable = (all_.differing_share == 0) | is_biased | is_misscaled
        overshoots = is_comparable & (all_.rise > all_.allowed_rise)
        is_resolved = all_.rounding < 0.05 * (all_.claimed_mean + all_.claimed_spread)

    def variance(moves: Moves) -> str:
        if moves.claimed_spread <= moves.rounding:
            return "the step varies where the claimed one does not"
        ratio = (moves.real_spread / moves.claimed_spread) ** 2
        return f"the variance of the step is {_multiple(ratio)} times the claimed one"

    def descent(moves: Moves) -> str:
        return (
            f"the objective changes by {moves.rise:+.3g} on average, where the descent lemma "
            f"allows {moves.allowed_rise:+.3g}"
        )

    kinds = (
        (is_broken, lambda _: "the step is not finite where the claimed one is"),
        (is_biased, _mean_finding),
        (is_misscaled, variance),
        (
            is_rare,
            lambda moves: f"{moves.differing_share:.1%} of the steps are not the claimed ones",
        ),
        (overshoots, descent),
    )
    for is_found, describe in kinds:
        states = Moves(*(each[is_found & is_usable] for each in all_))
        if len(states.step):
            ends = (states.step.argmin(), states.step.argmax())
            first, last = (Moves(*(each[end] for each in states)) for end in ends)
            text = f"At step {first.step:,.0f}, {describe(first)}."
            if describe is _mean_finding and describe(last) != describe(first):
                text += f" At step {last.step:,.0f}, {describe(last)}."
            yield text
    if not (is_usable & (is_resolved | (all_.rounding == 0))).any():
        yield "The claimed steps are too short, or too long, for this precision to show; use x64."

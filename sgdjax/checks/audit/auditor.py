"""`audit`: is a method really the one that it is claimed to be?"""

import dataclasses
from typing import Any

import jax
import numpy as np

from ...base import hashing
from ...base.guarantees import HypothesesNotMet
from ...base.precision import is_traced, is_tracing
from ...base.settings import count
from ...base.tables import Table, Tabular
from ...base.trees import PyTree
from ...core.arguments import MethodLike
from ...core.loop import checked_method, checked_start, initial_state
from ...methods.base import Method, declared_recursion
from ...methods.optax_method import Optax, as_method
from ...problems.base import Problem, constants
from ...sampling import Sampler
from ..assertions import assert_on_host, assert_true
from ..claims import checked_level
from ..lockstep import convention_note, follow, trail_findings
from .findings import step_findings
from .rows import draw_many, row_findings
from .steps import AUDITED_OPTIONS, compare_moves, draw_count

_STATES = 12
# A growing batch is followed until it has this many rows.
_LARGEST_BATCH = 1024


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(Tabular):
    """`findings` says in words how the method departs from the claim; `notes`, what was tried."""

    findings: tuple[str, ...]
    notes: tuple[str, ...]
    _failure: str

    @property
    def ok(self) -> bool:
        return not self.findings

    def table(self) -> Table:
        title = self._failure if self.findings else "No departure from the claim."
        return Table((), (), title, [*(f"- {each}" for each in self.findings), *self.notes])


def _checked_claim(problem: Problem, claim: Any, sampler: Sampler | None) -> Method:
    try:
        checked = as_method(claim)
    except TypeError:
        raise TypeError(
            f"claim={claim!r:.60} is not a method; pass one such as SGD(0.1) or optax.adam(1e-3)."
        ) from None
    # A bare transformation claims nothing about the rows.
    return checked_method(problem, checked if checked is claim else Optax(claim, sampler=sampler))


def _has_equation(problem: Problem, claim: Method) -> bool:
    """Is its step known here, so that its own code need not be trusted?"""
    try:
        declared_recursion(problem, claim).require_only(*AUDITED_OPTIONS)
    except HypothesesNotMet:
        return False
    return claim.sampler is not None


class _Auditor:
    """Gathers evidence in JAX, which may be traced, and judges it in NumPy."""

    def __init__(
        self, problem: Problem, method: MethodLike, x0: PyTree, claim: Any, steps: int, level: float
    ):
        self.problem, self.method = problem, checked_method(problem, method)
        self.x0, self.start, self.level = x0, checked_start(x0), checked_level(level)
        steps, length, sampler = count("steps", steps, 0), problem.num_examples, self.method.sampler
        self.claim = claim = _checked_claim(problem, claim, sampler)
        self.by_equation, self.steps, self.mismatch = _has_equation(problem, claim), steps, ""
        self.failure = f"The method is not the claimed {'SGD' if self.by_equation else 'one'}."
        if sampler is None or claim.sampler is None:
            if sampler is not claim.sampler:
                whole, other = ("method", "claim") if sampler is None else ("claim", "method")
                self.mismatch = (
                    f"The {whole} uses every example at every step, and the {other} samples."
                )
            return
        claimed = claim.sampler.sizes(steps + 1, length)
        sizes = sampler.sizes(steps + 1, length)
        if (sizes != claimed).any():
            step = int((sizes != claimed).argmax())
            self.mismatch = (
                f"At step {step:,} the batch size is {sizes[step]:,}, and the claimed one is "
                f"{claimed[step]:,}."
            )
        if sampler.grows and sizes.max() > _LARGEST_BATCH:
            self.steps = steps = int((sizes > _LARGEST_BATCH).argmax())
        if not self.by_equation:
            return
        spaced = np.rint(np.geomspace(1, max(steps, 1), _STATES - 1))
        self.at = np.union1d([0], spaced[spaced <= steps]).astype(np.int32)
        known = constants(problem) if problem.is_smooth else None
        self.smoothness = known and (known.smoothness or known.max_smoothness)
        state = jax.eval_shape(
            initial_state, problem, self.method, self.start, np.zeros(2, np.uint32)
        )
        size = sum(leaf.size for leaf in jax.tree.leaves(state.parameters))
        self.draws, self.is_complete = draw_count(problem, sampler, size)

    def gather(self, key: jax.Array) -> Any:
        if self.mismatch:
            return None
        first, second, third = jax.random.split(hashing.as_key(hashing.bits_of_key(key)), 3)
        length, claimed = self.problem.num_examples, self.claim.sampler
        methods = (self.problem, self.method, self.claim)
        if self.by_equation:
            moves = compare_moves(*methods, self.start, first, self.at, self.smoothness)
        else:
            moves = follow(*methods, self.start, first, self.steps)
        if not self.problem.has_rows or claimed is None:
            return (moves,)
        with jax.core.eval_context():
            is_order = claimed.variance_factors(1, length) is None
        rows = [draw_many(self.method.sampler, each, length) for each in (second, third)]
        return moves, *rows, draw_many(claimed, second, length) if is_order else None

    def judge(self, evidence: Any) -> Audit:
        if self.mismatch:
            return Audit((self.mismatch,), (), self.failure)
        moves, *rows = evidence
        length, level = self.problem.num_examples, self.level / 2
        is_usable = np.isfinite(moves.rounding)
        if self.by_equation:
            findings = list(step_findings(moves, self.draws, self.is_complete, level))
            tried = (
                f"all {length:,} examples" if self.is_complete else f"{self.draws} random batches"
            )
            done = (
                f"Took the real step on {tried} from {is_usable.sum()} states up to step "
                f"{moves.step.max():,.0f}"
            )
            steps = moves.step
        else:
            findings, steps = trail_findings(moves), np.indices(is_usable.shape)[1]
            done = f"Set {is_usable.sum():,} steps beside the claim's, on the same rows and keys"
        if rows:
            findings += row_findings(rows[0], rows[1], rows[2], length, self.claim.sampler, level)
        notes = [f"{done}{f', and tested {rows[0].size:,} drawn rows' if rows else ''}."]
        if not is_usable.all():
            notes.append(f"A path diverged by step {steps[~is_usable].min():,.0f}.")
        if not self.by_equation and (left_out := int(moves.left_out.max())):
            notes.append(f"Left out {left_out} of x's arrays, which the claim moves by rounding.")
        if self.by_equation and self.smoothness is None:
            notes.append("The descent lemma was left out, since no smoothness constant is known.")
        return Audit(tuple(findings), tuple(notes), self.failure)

    def explained(self, evidence: Any) -> Audit:
        found = self.judge(jax.device_get(evidence))
        methods = (self.problem, self.method, self.claim)
        cause = "" if found.ok else convention_note(*methods, self.x0, self.steps)
        return Audit((*found.findings, cause), found.notes, self.failure) if cause else found


def audit(
    problem: Problem,
    method: MethodLike,
    x0: PyTree | None = None,
    *,
    claim: MethodLike,
    key: jax.Array,
    steps: int = 1000,
    level: float = 1e-6,
) -> Audit:
    """Is `method` really the one that `claim` describes? The result has `.ok` and `.findings`.

    A claimed SGD is known by its equation. At states along the method's own paths, the real step
    is taken on every example (or on random batches), and its mean and variance are compared with
    the claim's, and the next objective with the descent lemma. Any other claim is run beside the
    method, from the same points with the same rows and keys, and each step must match up to
    rounding. Either way, the sampler's rows are tested against the claim's.

    Args:
        claim: any method. A bare optax optimiser takes the method's sampler.
        steps: how far to follow the paths. A departure that begins later is not seen.
        level: roughly the chance that a statistical test fails a right method.

    Returns:
        An `Audit`.

    Examples:
        >>> forgetful = optax.rmsprop(0.01, decay=0.999, eps_in_sqrt=False)
        >>> found = sj.audit(problem, forgetful, claim=optax.adam(0.01, b1=0.0), key=key)
        >>> found.findings[0][:49]
        'At step 0, the step is 31.6 times the claimed one'
    """
    if is_tracing():
        raise TypeError("audit is traced; call it outside jit, or use assert_passes_audit.")
    auditor = _Auditor(problem, method, x0, claim, steps, level)
    return auditor.explained(auditor.gather(key))


def assert_passes_audit(
    problem: Problem,
    method: MethodLike,
    x0: PyTree | None = None,
    *,
    claim: MethodLike,
    key: jax.Array,
    steps: int = 1000,
    level: float = 1e-6,
) -> None:
    """`audit` as a chex assertion. Under `chex.chexify`, the key and `x0` may be traced.

    Examples:
        >>> sj.assert_passes_audit(problem, optax.sgd(0.01), claim=sj.SGD(0.01), key=key)
    """
    with jax.core.eval_context():
        auditor = _Auditor(problem, method, x0, claim, steps, level)
    evidence = auditor.gather(key)
    if is_traced(evidence):
        holds = lambda values: auditor.judge(jax.tree.map(np.asarray, values)).ok  # noqa: E731
        return assert_on_host(holds, evidence, f"{auditor.failure} audit() outside jit says how.")
    result = auditor.explained(evidence)
    return assert_true(result.ok, " ".join([*result.findings, auditor.failure]))

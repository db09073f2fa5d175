"""`audit`: is a method really the SGD that it is claimed to be?"""

import dataclasses
from typing import Any

import jax
import numpy as np

from ...base import hashing
from ...base.precision import is_traced, is_tracing
from ...base.settings import count
from ...base.tables import Table, Tabular
from ...base.trees import PyTree
from ...core.arguments import MethodLike
from ...core.loop import checked_method, checked_start, initial_state
from ...methods.base import Method, declared_recursion
from ...problems.base import Problem, constants
from ..assertions import assert_on_host, assert_true
from ..claims import checked_level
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

    @property
    def ok(self) -> bool:
        return not self.findings

    def table(self) -> Table:
        title = (
            "The method is not the claimed SGD."
            if self.findings
            else "No departure from the claim."
        )
        return Table((), (), title, [*(f"- {each}" for each in self.findings), *self.notes])


class _Auditor:
    """Gathers evidence in JAX, which may be traced, and judges it in NumPy."""

    def __init__(
        self, problem: Problem, method: MethodLike, x0: PyTree, claim: Any, steps: int, level: float
    ):
        self.problem, self.method = problem, checked_method(problem, method)
        is_sampled = isinstance(claim, Method) and claim.sampler is not None
        if not is_sampled or claim.recursion(problem) is None:
            raise TypeError(f"claim={claim!r} is not an SGD; pass one such as SGD(0.1).")
        declared_recursion(problem, claim).require_only(*AUDITED_OPTIONS)
        self.start, self.level = checked_start(x0), checked_level(level)
        steps, length, sampler = count("steps", steps, 0), problem.num_examples, self.method.sampler
        self.claim = claim = checked_method(problem, claim)
        claimed = claim.sampler.sizes(steps + 1, length)
        self.mismatch = ""
        if sampler is None:
            self.mismatch = "The method uses every example at every step, and the claim samples."
            return
        sizes = sampler.sizes(steps + 1, length)
        if (sizes != claimed).any():
            step = int((sizes != claimed).argmax())
            self.mismatch = (
                f"At step {step:,} the batch size is {sizes[step]:,}, and the claimed one is "
                f"{claimed[step]:,}."
            )
        if sampler.grows and sizes.max() > _LARGEST_BATCH:
            steps = int((sizes > _LARGEST_BATCH).argmax())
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
        moves = compare_moves(*methods, self.start, first, self.at, self.smoothness)
        if not self.problem.has_rows:
            return (moves,)
        with jax.core.eval_context():
            is_order = claimed.variance_factors(1, length) is None
        rows = [draw_many(self.method.sampler, each, length) for each in (second, third)]
        return moves, *rows, draw_many(claimed, second, length) if is_order else None

    def judge(self, evidence: Any) -> Audit:
        if self.mismatch:
            return Audit((self.mismatch,), ())
        moves, *rows = evidence
        length, level = self.problem.num_examples, self.level / 2
        findings = (
            *step_findings(moves, self.draws, self.is_complete, level),
            *(
                row_findings(rows[0], rows[1], rows[2], length, self.claim.sampler, level)
                if rows
                else ()
            ),
        )
        is_usable = np.isfinite(moves.rounding)
        tried = f"all {length:,} examples" if self.is_complete else f"{self.draws} random batches"
        notes = [
            f"Took the real step on {tried} from {is_usable.sum()} states up to step "
            f"{moves.step.max():,.0f}{f', and tested {rows[0].size:,} drawn rows' if rows else ''}."
        ]
        if not is_usable.all():
            notes.append(f"A path diverged by step {moves.step[~is_usable].min():,.0f}.")
        if self.smoothness is None:
            notes.append("The descent lemma was left out, since no smoothness constant is known.")
        return Audit(findings, tuple(notes))


def audit(
    problem: Problem,
    method: MethodLike,
    x0: PyTree | None = None,
    *,
    claim: Method,
    key: jax.Array,
    steps: int = 1000,
    level: float = 1e-6,
) -> Audit:
    """Is `method` really the SGD that `claim` describes? The result has `.ok` and `.findings`.

    At states along the method's own paths, its real step is taken on every example (or on random
    batches), and its mean and variance are compared with the claim's, and the next objective
    with the descent lemma. The sampler's rows are tested for uniformity and independence.

    Args:
        steps: how far to follow the paths. A departure that begins later is not seen.
        level: roughly the chance that a statistical test fails a right method.
    """
    if is_tracing():
        raise TypeError("audit is traced; call it outside jit, or use assert_passes_audit.")
    auditor = _Auditor(problem, method, x0, claim, steps, level)
    return auditor.judge(jax.device_get(auditor.gather(key)))


def assert_passes_audit(
    problem: Problem,
    method: MethodLike,
    x0: PyTree | None = None,
    *,
    claim: Method,
    key: jax.Array,
    steps: int = 1000,
    level: float = 1e-6,
) -> None:
    """`audit` as a chex assertion. Under `chex.chexify`, the key and `x0` may be traced."""
    with jax.core.eval_context():
        auditor = _Auditor(problem, method, x0, claim, steps, level)
    evidence, message = auditor.gather(key), "The method is not the claimed SGD."
    if is_traced(evidence):
        holds = lambda values: auditor.judge(jax.tree.map(np.asarray, values)).ok  # noqa: E731
        return assert_on_host(holds, evidence, f"{message} audit() outside jit says how.")
    result = auditor.judge(jax.device_get(evidence))
    return assert_true(result.ok, " ".join([message, *result.findings]))

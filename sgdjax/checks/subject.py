"""What theory claims about a study, and the samples that those claims need."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..base.guarantees import HypothesesNotMet, require
from ..core.arguments import ConstantsLike, MethodLike
from ..core.loop import checked_method, example_start, is_initialiser
from ..problems.base import exact_model, linear_model
from ..studies.replay import replay
from ..studies.study import Study
from ..theory.catalogue import CATALOGUE
from ..theory.exact.moments import EXACT_OPTIONS
from ..theory.exact.stability import instability
from ..theory.given import Given
from ..theory.resolution import resolution
from ..theory.start import Start
from .claims import EXACT, Claim, Sampled

_POSITION = "x"


def _position(x: Any) -> Any:
    return x


class Subject(Sampled):
    """A study, with what theory is told about it. Build and use it outside any trace."""

    def __init__(
        self, study: Study, claim: MethodLike | None = None, constants: ConstantsLike = None
    ):
        super().__init__(study)
        self.setup, last = study.required_setup(), int(self.steps[-1])
        problem, x0 = self.setup.problem, self.setup.x0
        self.method = self.setup.method if claim is None else checked_method(problem, claim)
        self.given = Given(Start(problem, x0, constants), self.method, last, self.steps)
        self.instability = instability(problem, self.method, last)
        self.is_stable = not (self.instability and self.instability.lasts)
        self._resolution = resolution(
            problem, self.method, example_start(x0), self.steps, self.dtype
        )

    def start_value(self, metric: str) -> float:
        return self.given.start.measure(metric)

    def _is_certain(self, metric: str) -> np.ndarray:
        if is_initialiser(self.setup.x0):
            return np.zeros(len(self.steps), bool)
        try:
            self.given.require_sgd(*EXACT_OPTIONS, l1=True)
            is_full_batch = self.given.largest_factor == 0
        except HypothesesNotMet:
            is_full_batch = False
        # The running mean is estimated from random probes even when the path is certain.
        return (self.steps == 0) | (is_full_batch and not metric.startswith("mean_"))

    def _subtraction_error(self, metric: str) -> float:
        """Under `jit`, a `FiniteSum`'s gap is a difference of two values in working precision."""
        recorded = self.study.values.get(metric)
        if metric != "gap" or recorded is None or linear_model(self.setup.problem):
            return 0.0
        try:
            return 4 * float(jnp.finfo(recorded.dtype).eps) * abs(self.given.start.best.value)
        except HypothesesNotMet:
            return 0.0

    def _rounding(self, metric: str, values: np.ndarray) -> Any:
        return self._resolution.allowance(metric, values) + self._subtraction_error(metric)

    def theorem_claims(self) -> tuple[list[Claim], dict[str, str]]:
        """The theorems that apply, and why each of the others does not."""
        claims, reasons = [], {}
        for name, theorem in CATALOGUE.items():
            try:
                claims.append(self.bound_claim(theorem.prove(self.given)))
            except HypothesesNotMet as error:
                reasons[name] = str(error)
        return claims, reasons

    def exact_claim(self, exact: Any = None) -> Claim:
        """The gap, and the spread about E X^k, which also grows when the gap is too low."""
        hessian = exact_model(self.setup.problem).hessian
        self.given.require_sgd(*EXACT_OPTIONS)
        require(self.is_stable, "the step is above the largest mean-square stable one")
        exact = exact or self.given.exact[0]
        gaps, centres = exact.mean("gap"), exact.mean("x")

        def energy(errors: np.ndarray) -> np.ndarray:
            return np.sum((errors @ hessian) * errors, axis=-1) / 2

        with np.errstate(all="ignore"):
            spreads = gaps - energy(centres - self.given.start.best.x)
        spreads = np.where(np.isfinite(spreads), np.maximum(spreads, 0), np.inf)
        spread = dataclasses.replace(
            self.ceiling("gap", spreads, extra=self._relative * gaps),
            metric=_POSITION,
            transform=lambda positions: energy(positions - centres),
        )
        return Claim(EXACT, (self.ceiling("gap", gaps), spread))


def samples_for(study: Study, claims: list[Claim]) -> dict[str, Any]:
    """What the claims need. Whatever the study lacks is recorded by running its seeds again."""
    needed = dict.fromkeys(ceiling.metric for claim in claims for ceiling in claim.ceilings)
    missing = [name for name in needed if name not in study.values or name == _POSITION]
    recorded = study.values
    if missing:
        metrics = [{name: _position} if name == _POSITION else name for name in missing]
        backend = "general" if study.backend == "general" else "auto"
        recorded = recorded | replay(study, metrics, backend=backend).values
    return {name: recorded[name] for name in needed}

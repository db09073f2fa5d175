"""The power of the step at which a mean falls, with an interval from resampling the seeds."""

import dataclasses

import numpy as np

from .statistics import tail_of

_RESAMPLES = 1000
# More seeds than this are resampled in groups, so that the cost stays bounded.
_GROUPS = 2048


@dataclasses.dataclass(frozen=True)
class Rate:
    """The mean goes like k^slope over `steps`, from `study.rate`.

    Attributes:
        slope: the least-squares slope of log mean against log step.
        low, high: an approximate interval for the slope that unlimited seeds would give.
        steps: the recorded steps that were fitted.
    """

    slope: float
    low: float
    high: float
    steps: tuple[int, ...] = dataclasses.field(repr=False)


def fitted_rate(samples: np.ndarray, steps: np.ndarray, confidence: float) -> Rate:
    """Whole seeds are resampled, which keeps the dependence between their steps."""
    from scipy.special import stdtrit

    centred = np.log(steps) - np.log(steps).mean()
    weights, groups = centred / (centred @ centred), min(len(samples), _GROUPS)
    edges = np.linspace(0, len(samples), groups, endpoint=False).astype(int)
    sums = np.add.reduceat(samples, edges, axis=0)
    counts = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), _RESAMPLES)
    slope = float(np.log(sums.sum(axis=0)) @ weights)
    with np.errstate(all="ignore"):
        error = np.std(np.log(counts @ sums) @ weights) * np.sqrt(groups / np.float64(groups - 1))
    margin = float(stdtrit(groups - 1, 1 - tail_of(confidence)) * error)
    margin = np.inf if np.isnan(margin) else margin
    return Rate(slope, slope - margin, slope + margin, tuple(steps.tolist()))

"""Confidence intervals and tests for the mean of skewed samples."""

import numpy as np


def _moments(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, standard deviation and skewness along axis 0."""
    samples, size = np.asarray(samples, np.float64), len(samples)
    mean = samples.mean(axis=0)
    # Scaled first, so that the cubes of huge gaps do not overflow.
    scale = np.where(np.ptp(samples, axis=0) == 0, 0, np.abs(samples - mean).max(axis=0))
    centred = (samples - mean) / np.where(scale > 0, scale, 1)
    variance = np.mean(centred**2, axis=0)
    skew = np.mean(centred**3, axis=0) / np.where(variance > 0, variance, 1) ** 1.5
    return mean, scale * np.sqrt(variance * size / max(size - 1, 1)), skew


def hall_interval(samples: np.ndarray, confidence: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """Student's interval for the mean along axis 0, with Hall's (1992) skew correction.

    It is approximate, and says nothing (-inf, inf) with one sample or an infinite one.
    """
    from scipy.special import stdtrit

    if not 0 < confidence < 1:
        raise ValueError(f"confidence={confidence} is not between 0 and 1; try 0.95.")
    size = len(samples)
    quantile = stdtrit(size - 1, (1 + confidence) / 2) / np.sqrt(size)
    with np.errstate(all="ignore"):
        mean, deviation, skew = _moments(samples)

        def endpoint(shift: float, unknown: float) -> np.ndarray:
            shifted = shift - skew / (6 * size)
            # 3(root - 1)/skew, in a form that survives skew = 0.
            root = np.cbrt(1 + skew * shifted)
            value = mean - deviation * 3 * shifted / (root**2 + root + 1)
            return np.where(np.isnan(value), unknown, value)

        return endpoint(quantile, -np.inf), endpoint(-quantile, np.inf)


def paired_test(differences: np.ndarray, confidence: float) -> tuple[float, float, float, float]:
    """(low, high, p-value, standardised mean), each end the wider of Student's and Hall's.

    Student's test alone raises false alarms on skewed differences, and Hall's alone on
    symmetric ones with heavy tails, which two equally good methods give.
    """
    from scipy.special import stdtr, stdtrit

    size, (mean, deviation, skew) = len(differences), _moments(differences)
    margin = stdtrit(size - 1, (1 + confidence) / 2) * deviation / np.sqrt(size)
    low, high = hall_interval(differences, confidence)
    if deviation == 0:
        effect = corrected = np.copysign(np.inf, mean) if mean else 0.0
    else:
        effect = mean / deviation
        corrected = effect + skew * effect**2 / 3 + skew**2 * effect**3 / 27 + skew / (6 * size)
    statistics = np.sqrt(size) * np.array([effect, corrected])
    # The intervals leave out zero together only if they lie on the same side of it.
    p_value = min(2 * stdtr(size - 1, -np.sign(effect) * statistics).max(), 1)
    low, high = np.minimum(low, mean - margin), np.maximum(high, mean + margin)
    return float(low), float(high), float(p_value), float(effect)

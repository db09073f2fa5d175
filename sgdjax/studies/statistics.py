"""Confidence intervals for the mean of skewed samples."""

import numpy as np


def hall_interval(samples: np.ndarray, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """Student's interval for the mean along axis 0, with Hall's (1992) skew correction.

    It is approximate, and says nothing (-inf, inf) with one sample or an infinite one.
    """
    from scipy.special import stdtrit

    if not 0 < level < 1:
        raise ValueError(f"level={level} is not between 0 and 1; try 0.95.")
    samples, size = np.asarray(samples, np.float64), len(samples)
    quantile = stdtrit(size - 1, (1 + level) / 2) / np.sqrt(size)
    with np.errstate(all="ignore"):
        mean = samples.mean(axis=0)
        # Scaled first, so that the cubes of huge gaps do not overflow.
        scale = np.abs(samples - mean).max(axis=0)
        centred = (samples - mean) / np.where(scale > 0, scale, 1)
        variance = np.mean(centred**2, axis=0)
        skew = np.mean(centred**3, axis=0) / np.where(variance > 0, variance, 1) ** 1.5
        deviation = scale * np.sqrt(variance * size / max(size - 1, 1))

        def endpoint(shift: float, unknown: float) -> np.ndarray:
            shifted = shift - skew / (6 * size)
            # 3(root - 1)/skew, in a form that survives skew = 0.
            root = np.cbrt(1 + skew * shifted)
            value = mean - deviation * 3 * shifted / (root**2 + root + 1)
            return np.where(np.isnan(value), unknown, value)

        return endpoint(quantile, -np.inf), endpoint(-quantile, np.inf)

"""The longest steps that theorems allow, each with its formula. Default steps read them too."""

from .given import Given


def descent_cap(given: Given) -> tuple[float, str]:
    return 1 / given.smoothness, "1/L"


def _over_batch_smoothness(given: Given, times: int) -> tuple[float, str]:
    symbol = "L_max" if given.largest_factor == 1 else "L_c"
    return 1 / (times * given.batch_smoothness), f"1/({times} {symbol})"


def distance_cap(given: Given) -> tuple[float, str]:
    return _over_batch_smoothness(given, 2)


def average_cap(given: Given) -> tuple[float, str]:
    return _over_batch_smoothness(given, 4)


def variance_reduced_cap(given: Given) -> tuple[float, str]:
    return 1 / (6 * given.start.constant("max_smoothness")), "1/(6 L_max)"

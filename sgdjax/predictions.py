"""Asymptotic predictions of the gap, from the problem's second-order model at its optimum.

They are often close where bounds are far off, but they are not bounds, and nothing asserts them.
Each raises `HypothesesNotMet` where it does not apply.
"""

from .theory.curves import Prediction
from .theory.predictions import averaging, plateau

__all__ = ["Prediction", "averaging", "plateau"]

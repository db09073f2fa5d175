"""Bounds from the rows themselves, about the path of gradient descent. Proofs: docs/band.md."""

from .theorems import Band, Spread, band, spread, tail_mean

__all__ = ["Band", "Spread", "band", "spread", "tail_mean"]

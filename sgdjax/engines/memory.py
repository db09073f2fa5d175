"""Refusing what cannot fit, before anything is allocated for it."""

import os
from typing import Any

import jax

_DEFAULT_GB = 16


def bytes_of(outline: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(outline))


def require_memory(needed: float, subject: str, way_out: str) -> None:
    setting = os.environ.get("SGDJAX_MEMORY_GB") or _DEFAULT_GB
    try:
        allowed = float(setting)
    except ValueError:
        raise ValueError(f"SGDJAX_MEMORY_GB={setting!r} is not a number; try 64.") from None
    if needed > allowed * 1e9:
        raise ValueError(
            f"{subject} would need about {needed / 1e9:,.0f} GB, above the limit of {allowed:g} "
            f"GB; {way_out}, or raise SGDJAX_MEMORY_GB."
        )

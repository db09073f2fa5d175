"""What a method declares itself to be."""

import numbers
from typing import Any

from ..base.guarantees import require
from ..base.settings import Setting, is_zero


def _is_off(value: object) -> bool:
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    return value is None or (is_number and is_zero(value))


class Recursion:
    """X ← X - α_k·G, with G the mean gradient of the method's batch, as changed by `options`.

    Return one from `Method.recursion`, and the method gets the theorems, `exact` and the audit of
    that recursion. It is a claim: `audit(problem, method, claim=method, key=key)` tests it.

    Args:
        step_size: α, a number or a schedule. With an l1 penalty, a proximal step follows.
        options: `momentum` and `preconditioner` as for `SGD`, or any of your own. None, False and
            0 mean absent. Whatever reads a recursion refuses the options that it does not know.

    Examples:
        >>> sj.Recursion(0.1, momentum=0.9, preconditioner=None).options
        {'momentum': 0.9}
    """

    def __init__(self, step_size: Setting, **options: Any):
        self.step_size = step_size
        self.options = {name: value for name, value in options.items() if not _is_off(value)}

    def require_only(self, *known: str) -> None:
        for name in self.options:
            require(name in known, f"the method's {name.replace('_', ' ')} is not covered")

"""Reading what an object declares, and refusing what it does not."""

from collections.abc import Iterable


class HypothesesNotMet(ValueError):
    """A result does not cover this problem or method. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise HypothesesNotMet(reason)


def outdated(subclass: type, declaration: str, behaviour: Iterable[str]) -> str:
    """Why an inherited declaration does not count, if a subclass changed what it spoke of."""
    for kind in subclass.__mro__:
        if declaration in vars(kind):
            break
        for name in behaviour:
            if name in vars(kind):
                return f"{kind.__name__} defines its own {name} and declares no {declaration}"
    return ""

"""A colour for each method that is the same in every plot."""

import zlib
from collections.abc import Collection, Mapping

from ..methods.averaged import Averaged
from ..methods.base import known_recursion
from ..methods.optax_method import Optax
from ..studies.study import Study

# In the order of matplotlib's cycle, so that a user's style still sets the colours.
_USUAL = ("sgd", "asgd", "saga", "svrg", "adam", "adagrad", "momentum", "gd", "rmsprop", "adamw")


def _family(study: Study | None) -> str:
    if study is None or study.setup is None:
        return ""
    method = study.setup.method
    if isinstance(method, Optax):
        return getattr(method.optimiser, "__name__", "")
    if isinstance(method, Averaged):
        return "asgd"
    recursion = known_recursion(study.setup.problem, method)
    has_momentum = recursion is not None and "momentum" in recursion.options
    return "momentum" if has_momentum else type(method).__name__.lower()


def usual_place(study: Study | None, label: str | None) -> int:
    names = [str(label).lower(), _family(study)]
    known = [_USUAL.index(name) for name in names if name in _USUAL]
    return known[0] if known else zlib.crc32(names[label is None].encode()) % len(_USUAL)


def free_colour(place: int, taken: Collection[object]) -> str:
    """That of this place in the cycle, or the next one if the axis has it already."""
    from matplotlib.colors import to_hex

    used = {to_hex(each) for each in taken}  # type: ignore[arg-type]
    cycle = [f"C{(place + shift) % len(_USUAL)}" for shift in range(len(_USUAL))]
    return next((each for each in cycle if to_hex(each) not in used), cycle[0])


def colours_of(studies: Mapping[str, Study | None]) -> dict[str, str]:
    """Every method that can have its usual colour gets it, whatever their order."""
    places = {
        name: usual_place(studies[name], name)
        for name in sorted(studies, key=lambda name: (name.lower() not in _USUAL, name))
    }
    owners = {place: name for name, place in reversed(places.items())}
    found = {name: f"C{place}" for place, name in owners.items()}
    for name, place in places.items():
        found[name] = found.get(name) or free_colour(place, found.values())
    return found

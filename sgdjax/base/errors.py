"""How a message names an argument: as a keyword, or as the flag that the user typed."""

from collections.abc import Mapping
from contextvars import ContextVar

# The command line sets this while it runs: for each keyword, what stands in its place.
FLAGS: ContextVar[Mapping[str, str] | None] = ContextVar("flags", default=None)


def named(keyword: str, value: object = "") -> str:
    """`keyword=value`, or `--flag value` on the command line. `...` stands for any list."""
    flag = (FLAGS.get() or {}).get(keyword)
    if flag is None:
        return f"{keyword}={'[...]' if value is ... else value}"
    if value is False:
        return f"--no-{flag.removeprefix('--')}"
    return flag if value is True or value is ... else f"{flag} {value}".strip()

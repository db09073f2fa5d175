"""The whole command that runs a result again."""

import argparse
import csv
import io
import shlex

from .methods import METHOD_FLAGS, Choice, entry
from .parser import build_parser

# These change what is shown or where it goes, and no number.
_NOT_REPEATED = ("command", "file", "plot", "html", "json", "save", "checkpoint", "full", "slack")
_OF_COMPARE = ("methods", "tune", "tuning_seeds", "baseline", "judge")


def _as_typed(flag: str, value: object) -> str:
    if isinstance(value, list):
        line = io.StringIO()
        csv.writer(line).writerow(_as_typed(flag, each) for each in value)
        return line.getvalue().rstrip("\r\n")
    if isinstance(value, tuple):
        return value[0] if flag == "methods" else f"{value[0]}={value[1]!r}"
    if flag in ("target", "columns") and isinstance(value, str):
        return "name:" * value.strip().lstrip("-").removeprefix("name:").isdigit() + value
    return "tab" if value == "\t" else str(value)


def command_line(command: str, values: dict[str, object]) -> str:
    defaults, file = vars(build_parser().parse_args([command])), str(values["file"])
    words = ["sgdjax", command, "./" * file.startswith("-") + file]
    for flag, value in values.items():
        if flag in _NOT_REPEATED or value is None or (value == defaults[flag] and flag != "method"):
            continue
        name, text = flag.replace("_", "-"), _as_typed(flag, value)
        if isinstance(value, bool):
            words.append(f"--{'no-' * (not value)}{name}")
        else:
            words += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return shlex.join(words)


def study_command(options: argparse.Namespace, choice: Choice, steps: int) -> str:
    """Step size and schedule are always spelt out, since the default of one follows the other."""
    unread = set(METHOD_FLAGS) - set(entry(choice.name).flags)
    own = {"method": choice.name, "step_size": choice.step_size, "schedule": choice.schedule}
    values = own | vars(options) | own | {"epochs": None, "steps": steps}
    left_out = (*unread, *_OF_COMPARE)
    return command_line("study", {flag: values[flag] for flag in values if flag not in left_out})

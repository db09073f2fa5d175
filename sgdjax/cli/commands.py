"""`sgdjax study` and `sgdjax compare`."""

import argparse
import dataclasses
import functools
import math
import sys
from pathlib import Path
from typing import Any

import jax

from .. import plot
from ..base.guarantees import HypothesesNotMet
from ..base.settings import count
from ..base.tables import Table
from ..checks.check import check
from ..checks.sampled import ITERATES, position
from ..checks.slack import slack
from ..core.arguments import MetricsLike
from ..core.metrics import RUNNING_GRADIENT, TAIL_GAP, resolve_metrics
from ..engines.memory import require_memory
from ..methods.base import Method
from ..storage.fingerprints import state_outline
from ..studies.monte_carlo import MAX_SEEDS, monte_carlo
from ..studies.study import Study
from ..tuning.budget import Budget, checked_budget
from ..tuning.compare import compare
from ..tuning.conditions import ranking_metric
from ..tuning.default_steps import MakeMethod, tuning_grid
from . import methods, quadratic
from .outputs import Outputs
from .page import Command, Part, Pictures
from .parser import COMPARED, EPOCHS, LEAST_GRADIENTS
from .problems import Task, data_task
from .repeat import command_line, study_command
from .summary import recommendation, study_summary

# At about 50 recorded steps, this many entries of x over all seeds take 200 MB in float64.
_ITERATE_ENTRIES = 500_000


def _run_options(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "key": jax.random.key(options.key),
        "seeds": count("seeds", options.seeds, maximum=MAX_SEEDS),
        "backend": options.backend,
        "progress": sys.stderr.isatty(),
    }


def _task(options: argparse.Namespace, names: list[str]) -> tuple[Task, Budget]:
    is_quadratic = quadratic.is_asked_for(options)
    task = quadratic.quadratic_task(options, names) if is_quadratic else data_task(options)
    budget = _budget(options, task)
    _require_room(options, task, names, budget)
    stated = dict(vars(options).get("constants") or ())
    notes = [f"Taken from --constants, not from the problem: {', '.join(stated)}."] * bool(stated)
    return dataclasses.replace(task, stated=stated, notes=task.notes + notes), budget


def _budget(options: argparse.Namespace, task: Task) -> Budget:
    if options.steps is not None:
        return checked_budget(options.steps, None)
    if not task.problem.has_rows:
        return checked_budget(None, quadratic.GRADIENTS)
    rows = task.problem.num_examples
    if options.epochs is None:
        return checked_budget(None, max(EPOCHS[options.command] * rows, LEAST_GRADIENTS))
    return checked_budget(None, math.ceil(min(options.epochs * rows, 2**53)))


def _require_room(
    options: argparse.Namespace, task: Task, names: list[str], budget: Budget
) -> None:
    """On wide data the constants and the optimum take long, so this comes before them."""
    problem = task.problem
    for name in set(names) & set(methods.SELF_SCALING):
        state_outline(problem, methods.factory(name, options, problem, budget)(), None)
    needed = 2 * options.seeds * math.prod(problem.shape) * (8 if options.x64 else 4)
    subject = f"--seeds {options.seeds:,} with {task.features:,} features"
    require_memory(needed, subject, "use fewer seeds, renumber the features")


def _tested(
    options: argparse.Namespace, task: Task, studies: dict[str, Study]
) -> tuple[list[dict[str, Any]] | None, list[Table]]:
    if task.test is None:
        return None, []
    results = task.test_results(studies)
    return results, [task.test_table(options.test, results)]


def _metrics(options: argparse.Namespace, task: Task) -> MetricsLike:
    """All that `check` will ask for, so that the seeds run once."""
    problem = task.problem
    names = [*resolve_metrics(problem, None, None).names, *[RUNNING_GRADIENT] * problem.is_smooth]
    # A checkpoint is tied to its metrics, which are the same in every release.
    if options.checkpoint is not None:
        return names
    has_band = options.method in ("sgd", "gd") and problem.has_rows and "gap" in names
    fits = options.seeds * math.prod(problem.shape) <= _ITERATE_ENTRIES
    for_band: list[Any] = [TAIL_GAP, *[{ITERATES: position}] * fits]
    return [*task.test_metrics, *names, *for_band * has_band]


def _slack_table(study: Study, task: Task) -> Table:
    try:
        return slack(study, constants=task.stated or None).table()
    except HypothesesNotMet as reason:
        return Table([], [], notes=[f"There is no slack to explain: {reason}."])


def run_study(options: argparse.Namespace) -> int:
    outputs, run = Outputs(options), _run_options(options)
    task, budget = _task(options, [options.method])
    problem = task.problem
    method, choice, origin = methods.chosen_method(options, problem, budget, run["key"])
    task = dataclasses.replace(task, notes=[*task.notes, *filter(None, [origin])])
    plan, metrics = budget.plan(problem, method, None), _metrics(options, task)
    recorded = monte_carlo(
        problem, method, metrics=metrics, checkpoint=options.checkpoint, **plan, **run
    )
    values = {name: each for name, each in recorded.values.items() if name != ITERATES}
    study = dataclasses.replace(recorded, values=values)
    if options.save is not None:
        study.save(options.save)
    report = check(recorded, constants=task.stated or None)
    tested, test_tables = _tested(options, task, {options.method: study})
    sentences = study_summary(options.method, task.subject, study, report)
    command = study_command(options, choice, plan["steps"])
    parts: list[Part] = [study.table(), report.table(options.full), *test_tables]
    parts += [_slack_table(study, task)] if options.slack else []
    parts += [Command("To run this again", command), task.table()]
    results = {
        "summary": sentences,
        "command": command,
        "data": task.to_dict(),
        "study": study.to_dict(),
        "check": report.to_dict(),
        "test": tested,
    }
    metric = "gap" if "gap" in values else "objective"
    draw = functools.partial(plot.convergence, study, report=report, metric=metric)
    title = f"{options.method} on {Path(options.file).name}"
    outputs.finish(title, sentences, draw, parts, results)
    return int(report.violated)


def _listed_methods(options: argparse.Namespace) -> list[tuple[str, str, float | None]]:
    usual = quadratic.COMPARED if quadratic.is_asked_for(options) else COMPARED
    listed = options.methods or [(name, name, None) for name in usual]
    labels = [label for label, _, _ in listed]
    if len(set(labels)) < max(len(labels), 2):
        raise ValueError(
            f"--methods {','.join(labels)!r} must list two or more, each once; try sgd,adam."
        )
    methods.refuse_unread_flags(options, [name for _, name, _ in listed])
    if options.judge == "test-error" and options.test is None and options.holdout is None:
        raise ValueError("--judge test-error needs test rows; add --holdout 0.2 or --test FILE.")
    return listed


def _judging(options: argparse.Namespace, task: Task, is_tuned: bool) -> dict[str, Any]:
    """The training rows tune, whatever judges."""
    if task.test is None:
        return {}
    name = ranking_metric(resolve_metrics(task.problem, None, None).names)
    metrics = [name, *task.test_metrics]
    return {
        "metrics": metrics[::-1] if options.judge == "test-error" else metrics,
        "tune_by": [name] if is_tuned else None,
    }


def run_compare(options: argparse.Namespace) -> int:
    outputs, run, listed = Outputs(options), _run_options(options), _listed_methods(options)
    task, budget = _task(options, [name for _, name, _ in listed])
    problem, grids, choices = task.problem, {}, {}
    entries: dict[str, Method | MakeMethod] = {}
    for label, name, step in listed:
        entries[label] = make_method = methods.factory(name, options, problem, budget)
        schedules = methods.schedule_choices(name, options, problem, make_method)
        choices[label] = methods.Choice(name, step, schedules[0])
        if step is not None or name in methods.SELF_SCALING:
            entries[label] = make_method(step, schedules[0])
        else:
            steps = options.tune or tuning_grid(problem, make_method, run["key"])
            grids[label] = {"schedule": schedules, "step_size": steps}
    if options.tune and not grids:
        raise ValueError("--tune has no method to tune; list some in --methods without a step.")

    run |= {budget.unit: budget.amount, "tuning_seeds": options.tuning_seeds}
    run |= _judging(options, task, bool(grids))
    comparison = compare(problem, entries, tune=grids or None, baseline=options.baseline, **run)
    ranked = {label: comparison.studies[label] for label in comparison.ranking}
    choices |= {
        label: choices[label]._replace(**each.best) for label, each in comparison.sweeps.items()
    }
    commands = {
        label: study_command(options, choices[label], int(study.steps[-1]))
        for label, study in ranked.items()
    }
    best, sentences = comparison.ranking[0], recommendation(comparison, choices, task.subject)
    tested, test_tables = _tested(options, task, ranked)
    curves = {
        label: functools.partial(plot.sweep, comparison.sweeps[label], along="step_size")
        for label in ranked
        if label in grids
    }
    meanings = [
        f"{name} is {methods.entry(name).meaning}"
        for name in dict.fromkeys(name for _, name, _ in listed)
    ]
    table = comparison.table()
    table = dataclasses.replace(table, notes=[*table.notes, f"{'; '.join(meanings)}."])
    own_command = command_line("compare", vars(options))
    parts: list[Part] = [table, *test_tables, *[Pictures("Tuning", curves)] * bool(curves)]
    parts += [Command(f"To run {best} again", commands[best])]
    parts += [Command("To run this comparison again", own_command), task.table()]
    results = {
        "summary": sentences,
        "command": own_command,
        "study_commands": commands,
        "data": task.to_dict(),
        "comparison": comparison.to_dict(),
        "test": tested,
    }
    title = f"{len(entries)} methods on {Path(options.file).name}"
    outputs.finish(title, sentences, functools.partial(plot.comparison, comparison), parts, results)
    return 0

"""`sgdjax study` and `sgdjax compare`."""

import argparse
import dataclasses
import functools
import math
import sys
from pathlib import Path
from typing import Any

import jax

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
from ..plot.comparisons import comparison as plot_comparison
from ..plot.convergence import convergence as plot_convergence
from ..problems.linear import Linear
from ..problems.quadratic import Quadratic
from ..storage.fingerprints import state_outline
from ..studies.monte_carlo import MAX_SEEDS, monte_carlo
from ..studies.study import Study
from ..tuning.budget import Budget, checked_budget
from ..tuning.compare import compare
from ..tuning.default_steps import MakeMethod, tuning_grid
from . import methods, quadratic
from .outputs import Outputs
from .parser import COMPARED, EPOCHS, LEAST_GRADIENTS
from .problems import Task, data_task
from .summary import summary

# At about 50 recorded steps, this many entries of x over all seeds take 200 MB in float64.
_ITERATE_ENTRIES = 500_000


def _run_options(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "key": jax.random.key(options.key),
        "seeds": count("seeds", options.seeds, maximum=MAX_SEEDS),
        "backend": options.backend,
        "progress": sys.stderr.isatty(),
    }


def _task(options: argparse.Namespace, names: list[str]) -> Task:
    is_quadratic = quadratic.is_asked_for(options)
    task = quadratic.quadratic_task(options, names) if is_quadratic else data_task(options)
    _require_room(options, task, names)
    stated = dict(vars(options).get("constants") or ())
    notes = [f"Taken from --constants, not from the problem: {', '.join(stated)}."] * bool(stated)
    return dataclasses.replace(task, stated=stated, notes=task.notes + notes)


def _budget(options: argparse.Namespace, task: Task) -> Budget:
    if options.steps is not None:
        return checked_budget(options.steps, None)
    if not task.problem.has_rows:
        return checked_budget(None, quadratic.GRADIENTS)
    rows = task.problem.num_examples
    if options.epochs is None:
        return checked_budget(None, max(EPOCHS[options.command] * rows, LEAST_GRADIENTS))
    return checked_budget(None, math.ceil(min(options.epochs * rows, 2**53)))


def _require_room(options: argparse.Namespace, task: Task, names: list[str]) -> None:
    """On wide data the constants and the optimum take long, so this comes before them."""
    problem = task.problem
    for name in set(names) & set(methods.SELF_SCALING):
        state_outline(problem, methods.factory(name, options, problem)(), None)
    needed = 2 * options.seeds * math.prod(problem.shape) * (8 if options.x64 else 4)
    subject = f"--seeds {options.seeds:,} with {task.features:,} features"
    require_memory(needed, subject, "use fewer seeds, renumber the features")


def _tested(
    options: argparse.Namespace, task: Task, studies: dict[str, Study], outputs: Outputs
) -> list[dict[str, Any]] | None:
    if task.test is None:
        return None
    results = task.test_results(studies)
    outputs.show(task.test_table(options.test, results))
    return results


def _metrics(options: argparse.Namespace, problem: Linear | Quadratic) -> MetricsLike:
    """All that `check` will ask for, so that the seeds run once."""
    names = [*resolve_metrics(problem, None, None).names, *[RUNNING_GRADIENT] * problem.is_smooth]
    has_band = options.method in ("sgd", "gd") and problem.has_rows and "gap" in names
    # A checkpoint is tied to its metrics, which are the same in every release.
    if options.checkpoint is not None or not has_band:
        return names
    fits = options.seeds * math.prod(problem.shape) <= _ITERATE_ENTRIES
    return [*names, TAIL_GAP, *[{ITERATES: position}] * fits]


def _slack_table(study: Study, task: Task) -> Table:
    try:
        return slack(study, constants=task.stated or None).table()
    except HypothesesNotMet as reason:
        return Table([], [], notes=[f"There is no slack to explain: {reason}."])


def run_study(options: argparse.Namespace) -> int:
    outputs, run = Outputs(options), _run_options(options)
    task = _task(options, [options.method])
    problem = task.problem
    method, origin = methods.chosen_method(options, problem, run["key"])
    task = dataclasses.replace(task, notes=[*task.notes, *filter(None, [origin])])
    plan = _budget(options, task).plan(problem, method, None)
    metrics = _metrics(options, problem)
    recorded = monte_carlo(
        problem, method, metrics=metrics, checkpoint=options.checkpoint, **plan, **run
    )
    values = {name: each for name, each in recorded.values.items() if name != ITERATES}
    study = dataclasses.replace(recorded, values=values)
    if options.save is not None:
        study.save(options.save)
    report = check(recorded, constants=task.stated or None)
    sentences = summary(options.method, task.subject, study, report)
    outputs.tell(sentences)
    for table in (task.table(), study.table(), report.table(options.full)):
        outputs.show(table)
    if options.slack:
        outputs.show(_slack_table(study, task))
    results = {
        "summary": sentences,
        "data": task.to_dict(),
        "study": study.to_dict(),
        "check": report.to_dict(),
        "test": _tested(options, task, {options.method: study}, outputs),
    }
    draw = functools.partial(plot_convergence, study, report=report)
    outputs.finish(f"{options.method} on {Path(options.file).name}", draw, results)
    return int(report.violated)


def run_compare(options: argparse.Namespace) -> int:
    outputs, run = Outputs(options), _run_options(options)
    usual = quadratic.COMPARED if quadratic.is_asked_for(options) else COMPARED
    listed = options.methods or [(name, name, None) for name in usual]
    labels = [label for label, _, _ in listed]
    if len(set(labels)) < max(len(labels), 2):
        raise ValueError(
            f"--methods {','.join(labels)!r} must list two or more, each once; try sgd,adam."
        )
    names = [name for _, name, _ in listed]
    methods.refuse_unread_flags(options, names)
    task = _task(options, names)
    entries: dict[str, Method | MakeMethod] = {}
    grids = {}
    for label, name, step in listed:
        schedule = methods.schedule_for(options, task.problem, step)
        make_method = methods.factory(name, options, task.problem, schedule)
        if step is not None or name in methods.SELF_SCALING:
            entries[label] = make_method(step)
        else:
            entries[label] = make_method
            grids[label] = options.tune or tuning_grid(
                task.problem, methods.factory(name, options, task.problem)
            )
    if options.tune and not grids:
        raise ValueError("--tune has no method to tune; list some in --methods without a step.")
    budget = _budget(options, task)
    outputs.show(task.table())

    run |= {budget.unit: budget.amount, "tuning_seeds": options.tuning_seeds}
    comparison = compare(
        task.problem, entries, tune=grids or None, baseline=options.baseline, **run
    )
    outputs.show(comparison.table())
    ranked = {name: comparison.studies[name] for name in comparison.ranking}
    results = {
        "data": task.to_dict(),
        "comparison": comparison.to_dict(),
        "test": _tested(options, task, ranked, outputs),
    }
    draw = functools.partial(plot_comparison, comparison)
    outputs.finish(f"{len(entries)} methods on {Path(options.file).name}", draw, results)
    return 0

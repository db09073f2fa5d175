"""From the flags to a method, with a step size that the user need not know."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from .. import schedules
from ..base.guarantees import HypothesesNotMet
from ..base.settings import Setting
from ..methods.averaged import Averaged
from ..methods.base import Method
from ..methods.batch import GD, Newton
from ..methods.optax_method import Optax
from ..methods.second_order import SGDQN, SecondOrderSGD
from ..methods.sgd import SGD
from ..methods.split_lasso import SplitLasso
from ..methods.variance_reduced import SAGA, SVRG
from ..problems.base import Problem, constants
from ..problems.linear import Linear
from ..sampling import (
    Cyclic,
    Importance,
    Reshuffle,
    Sampler,
    ShuffleOnce,
    WithoutReplacement,
    WithReplacement,
)
from ..tuning.default_steps import MakeMethod, first_step, longest_covered

SAMPLERS: dict[str, Callable[[int], Sampler] | None] = {
    "with-replacement": WithReplacement,
    "without-replacement": WithoutReplacement,
    "reshuffle": Reshuffle,
    "shuffle-once": ShuffleOnce,
    "cyclic": Cyclic,
    "importance": None,  # It needs the problem.
}
_SAMPLING = ("sampler", "batch_size")
# Each method's class, or None for optax's optimiser of that name, and the flags that it reads.
METHODS: dict[str, tuple[MakeMethod | None, tuple[str, ...]]] = {
    "sgd": (SGD, (*_SAMPLING, "schedule", "momentum", "nesterov")),
    "asgd": (SGD, (*_SAMPLING, "schedule", "momentum", "nesterov", "average_from")),
    "saga": (SAGA, _SAMPLING),
    "svrg": (SVRG, (*_SAMPLING, "refresh_probability")),
    "gd": (GD, ()),
    "newton": (Newton, ()),
    "2sgd": (SecondOrderSGD, (*_SAMPLING, "damping")),
    "sgdqn": (SGDQN, (*_SAMPLING, "skip")),
    "split-lasso": (SplitLasso, (*_SAMPLING, "schedule")),
    "adam": (None, _SAMPLING),
    "adagrad": (None, _SAMPLING),
    "rmsprop": (None, _SAMPLING),
}
_OWN_KEYWORDS = ("momentum", "nesterov", "refresh_probability", "damping", "skip")
# Their matrix gain sets the scale, so their own default step suits every problem.
SELF_SCALING = ("newton", "2sgd")


def refuse_unread_flags(options: argparse.Namespace, names: Iterable[str]) -> None:
    names = list(dict.fromkeys(names))
    for flag in dict.fromkeys(flag for _, flags in METHODS.values() for flag in flags):
        readers = [name for name, (_, flags) in METHODS.items() if flag in flags]
        if vars(options)[flag] is not None and not set(readers) & set(names):
            raise ValueError(
                f"--{flag.replace('_', '-')} does not apply to {', '.join(names)}, only to "
                f"{', '.join(readers)}; leave it out."
            )
    if options.nesterov and not options.momentum:
        raise ValueError("--nesterov is a kind of momentum; add --momentum, such as 0.9.")


def _scheduled(schedule: str, name: str, problem: Problem, first: float) -> Setting:
    if schedule == "constant":
        return first
    if schedule == "bottou":
        decay = problem.l2 or constants(problem).strong_convexity
        return schedules.bottou(first, decay, exponent=0.75 if name == "asgd" else 1)
    if not constants(problem).strong_convexity:
        raise ValueError(
            "--schedule decreasing needs a strongly convex problem; use --l2 above 0 without "
            "--intercept, or another schedule."
        )
    return schedules.decreasing(1 / first, constants(problem).strong_convexity)


def _sampler(options: argparse.Namespace, problem: Problem) -> Sampler:
    build, size = SAMPLERS[options.sampler or "with-replacement"], options.batch_size or 1
    if build is not None:
        return build(size)
    assert isinstance(problem, Linear)
    # These make the theorems' constant least: L_max where there is one, else the gradients' size.
    norms = np.sqrt(problem.linear_model().row_norms_sq)
    sizes = constants(problem).example_smoothness if problem.is_smooth else norms
    # An empty row must be drawn too.
    return Importance(np.maximum(sizes, np.mean(sizes) / 1000 or 1), size)


def factory(
    name: str, options: argparse.Namespace, problem: Problem, schedule: str = "constant"
) -> MakeMethod:
    """The method as a function of its first step size."""
    build, flags = METHODS[name]
    given = {flag: vars(options)[flag] for flag in _OWN_KEYWORDS if flag in flags}
    settings = {flag: value for flag, value in given.items() if value is not None}
    if "sampler" in flags:
        settings["sampler"] = _sampler(options, problem)

    def make_method(step_size: Any = None) -> Method:
        if build is None:
            import optax

            return Optax(getattr(optax, name), learning_rate=step_size, **settings)
        if step_size is None:
            return build(**settings)
        if "schedule" in flags:
            step_size = _scheduled(schedule, name, problem, step_size)
        method = build(step_size, **settings)
        return Averaged(method, options.average_from or 0) if name == "asgd" else method

    return make_method


def chosen_method(
    options: argparse.Namespace, problem: Problem, key: jax.Array
) -> tuple[Method, str]:
    """The method of `sgdjax study`, and a sentence on where its step came from."""
    name, given = options.method, options.step_size
    refuse_unread_flags(options, [name])
    make_method = factory(name, options, problem, schedule_for(options, problem, given))
    if given is not None or name in SELF_SCALING:
        return make_method(given), ""
    try:
        cap = longest_covered(problem, make_method(1.0))
    except HypothesesNotMet:
        cap = None
    step = first_step(problem, factory(name, options, problem), cap, key)
    told = f"{step.origin}; --step-size sets another."
    if name == "sgd" and cap and options.schedule is None and problem.has_rows:
        told += " The theorems for a fixed step need --schedule constant."
    return make_method(step.size), told


def schedule_for(options: argparse.Namespace, problem: Problem, given_step: float | None) -> str:
    """A step size that the user names is taken at its word, and the textbook's step is fixed."""
    return options.schedule or ("bottou" if given_step is None and problem.has_rows else "constant")

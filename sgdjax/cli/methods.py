"""From the flags to a method, with a step size that the user need not know."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .. import schedules
from ..methods.averaged import Averaged
from ..methods.base import Method
from ..methods.batch import GD, Newton
from ..methods.optax_method import Optax
from ..methods.second_order import SGDQN, SecondOrderSGD
from ..methods.sgd import SGD
from ..methods.split_lasso import SplitLasso
from ..methods.variance_reduced import SAGA, SVRG
from ..problems.constants import constants
from ..problems.host import on_host
from ..problems.learners import Perceptron
from ..problems.linear import Linear
from ..sampling import Cyclic, Reshuffle, Sampler, WithoutReplacement, WithReplacement
from ..tuning.default_steps import first_gain

SAMPLERS: dict[str, Callable[[int], Sampler]] = {
    "with-replacement": WithReplacement,
    "without-replacement": WithoutReplacement,
    "reshuffle": Reshuffle,
    "cyclic": Cyclic,
}
_SAMPLING = ("sampler", "batch_size")
# Each method with the flags that it reads.
METHODS = {
    "sgd": (*_SAMPLING, "schedule", "momentum"),
    "asgd": (*_SAMPLING, "schedule", "momentum", "average_from"),
    "saga": _SAMPLING,
    "svrg": (*_SAMPLING, "refresh_probability"),
    "gd": (),
    "newton": (),
    "2sgd": (*_SAMPLING, "damping"),
    "sgdqn": (*_SAMPLING, "skip"),
    "split-lasso": (*_SAMPLING, "schedule"),
    "adam": _SAMPLING,
    "adagrad": _SAMPLING,
    "rmsprop": _SAMPLING,
}
_CLASSES: dict[str, Callable[..., Method]] = {
    "sgd": SGD,
    "asgd": SGD,
    "saga": SAGA,
    "svrg": SVRG,
    "gd": GD,
    "newton": Newton,
    "2sgd": SecondOrderSGD,
    "sgdqn": SGDQN,
    "split-lasso": SplitLasso,
}
_OWN_KEYWORDS = ("momentum", "refresh_probability", "damping", "skip")
# Their matrix gain sets the scale, so their own default step suits every problem.
SELF_SCALING = ("newton", "2sgd")
_HALF_DECADES = 10 ** np.arange(-2, 2.5, 0.5)


def refuse_unread_flags(options: argparse.Namespace, names: Iterable[str]) -> None:
    names = list(dict.fromkeys(names))
    for flag in dict.fromkeys(flag for flags in METHODS.values() for flag in flags):
        readers = [name for name, flags in METHODS.items() if flag in flags]
        if vars(options)[flag] is not None and not set(readers) & set(names):
            raise ValueError(
                f"--{flag.replace('_', '-')} does not apply to {', '.join(names)}, only to "
                f"{', '.join(readers)}; leave it out."
            )


def _scheduled(schedule: str, name: str, problem: Linear, first: Any) -> Any:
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


def _sampler(options: argparse.Namespace) -> Sampler:
    return SAMPLERS[options.sampler or "with-replacement"](options.batch_size or 1)


def factory(
    name: str, options: argparse.Namespace, problem: Linear, schedule: str
) -> Callable[..., Method]:
    """The method as a function of its first step size."""
    flags = METHODS[name]
    given = {flag: vars(options)[flag] for flag in _OWN_KEYWORDS if flag in flags}
    settings = {flag: value for flag, value in given.items() if value is not None}
    if "sampler" in flags:
        settings["sampler"] = _sampler(options)

    def make_method(step_size: Any = None) -> Method:
        if name not in _CLASSES:
            import optax

            return Optax(getattr(optax, name), learning_rate=step_size, **settings)
        if step_size is None:
            return _CLASSES[name](**settings)
        if "schedule" in flags:
            step_size = _scheduled(schedule, name, problem, step_size)
        method = _CLASSES[name](step_size, **settings)
        return Averaged(method, options.average_from or 0) if name == "asgd" else method

    return make_method


def _step_cap(name: str, options: argparse.Namespace, problem: Linear) -> tuple[float, str]:
    """The largest step that the method's theorems allow, and its formula; 0 if it has none."""
    known = constants(problem)
    if not 0 < known.max_smoothness < np.inf:
        return 0, ""
    if name == "gd":
        return 1 / known.smoothness, "1/L"
    if name in ("saga", "svrg"):
        return 1 / (6 * known.max_smoothness), "1/(6 L_max)"
    is_covered = name == "sgd" or (name == "asgd" and options.schedule == "constant")
    if not is_covered or options.momentum or options.sampler in ("reshuffle", "cyclic"):
        return 0, ""
    size, times = options.batch_size or 1, 2 if name == "sgd" else 4
    smoothness = known.max_smoothness / size + (1 - 1 / size) * known.smoothness
    return 1 / (times * smoothness), f"1/({times} L_{'max' if size == 1 else 'batch'})"


def _mean_norm_sq(problem: Linear) -> float:
    return float(np.mean(on_host(problem).row_norms_sq)) or 1.0


def tuning_grid(name: str, options: argparse.Namespace, problem: Linear) -> list[float]:
    """Nine step sizes over four decades, around one that suits the size of the rows."""
    norm_sq = _mean_norm_sq(problem)
    if name not in _CLASSES:
        # These divide the gradient by its own size, so a step is a distance in x.
        centre = (0.3 if name == "adagrad" else 0.01) / np.sqrt(norm_sq)
    else:
        centre = (3 if name == "gd" else 0.3) / (norm_sq + problem.l2)
    centre *= np.sqrt(options.batch_size or 1) if name != "gd" else 1
    steps = [float(f"{step:.2g}") for step in centre * _HALF_DECADES]
    return _accepted(factory(name, options, problem, "constant"), problem, steps)


def _accepted(make_method: Callable[..., Method], problem: Linear, steps: Any) -> list[float]:
    """SGDQN refuses large steps outright. If it takes none, its reason is the error."""
    found: list[float] = []
    for step in steps:
        try:
            make_method(step).validate(problem)
        except ValueError:
            if not found:
                raise
            break
        found.append(step)
    return found


def _candidates(name: str, problem: Linear) -> np.ndarray:
    """Where x = 0 is nearly best on the subsample, the least one wins, so it must still move x."""
    largest = float(np.max(on_host(problem).row_norms_sq) + problem.l2) or 1.0
    unit = 1 / largest if name in _CLASSES else 1 / np.sqrt(largest)
    return 2.0 ** (np.floor(np.log2(unit)) + np.arange(-8, 32))


def chosen_method(options: argparse.Namespace, problem: Linear, key: Any) -> tuple[Method, str]:
    """The method of `sgdjax study`, and a sentence on where its step came from."""
    name, given = options.method, options.step_size
    refuse_unread_flags(options, [name])
    make_method = factory(name, options, problem, options.schedule or schedule_for(given))
    if given is not None or name in SELF_SCALING:
        return make_method(given), ""
    if isinstance(problem, Perceptron):
        # Its objective is least at x = 0, so a trial would pick the smallest step.
        gain = 1 / (_mean_norm_sq(problem) + 32 * float(problem.l2))
        return make_method(gain), f"The first step, {gain:.3g}, follows from the size of the rows."
    cap, formula = _step_cap(name, options, problem)
    if name in ("gd", "saga", "svrg") and cap:
        return make_method(cap), f"The step is {formula} = {cap:.3g}, as its theorems ask."
    if name == "gd":
        raise ValueError("gd has no default step on a loss that is not smooth; pass --step-size.")
    constant = factory(name, options, problem, "constant")
    candidates = _accepted(constant, problem, _candidates(name, problem))
    gain = first_gain(problem, key=key, make_method=constant, candidates=candidates)
    told = f"A trial on a subsample suggests a first step of {gain:.3g}"
    if 0 < cap < gain:
        told += f", capped here at {formula} = {cap:.3g} so that the theorems apply"
    told += "; --step-size sets another."
    if name == "sgd" and cap and options.schedule is None:
        told += " The theorems for a fixed step need --schedule constant."
    return make_method(min(gain, cap or gain)), told


def schedule_for(given_step: float | None) -> str:
    """Without --schedule, a step size that the user names is taken at its word."""
    return "bottou" if given_step is None else "constant"

"""Measure the expectation that SGD theorems speak of, and check it against them."""

from . import bounds, learning, plot, predictions, schedules, transforms
from .base.compilation import require_sound_compiler
from .checks.assertions import assert_matches_exact, assert_within_bounds
from .checks.audit.auditor import assert_passes_audit, audit
from .checks.check import check
from .checks.estimates import estimate_constants
from .core.loop import Result, State, init, run, step
from .data import Dataset, load_data
from .methods.averaged import Averaged
from .methods.base import Method
from .methods.batch import GD, Newton
from .methods.online_kmeans import OnlineKMeans
from .methods.optax_method import Optax
from .methods.second_order import SGDQN, SecondOrderSGD
from .methods.sgd import SGD
from .methods.split_lasso import SplitLasso
from .methods.variance_reduced import SAGA, SVRG
from .problems.constants import constants
from .problems.facts import Constants, NoOptimum
from .problems.finite_sum import FiniteSum
from .problems.kmeans import KMeans
from .problems.learners import (
    Hinge,
    Huber,
    LeastSquares,
    Logistic,
    Perceptron,
    Softmax,
    SquaredHinge,
)
from .problems.optimum import optimum
from .sampling import Cyclic, Reshuffle, Sampler, WithoutReplacement, WithReplacement
from .studies.control_variate import control_variate
from .studies.monte_carlo import monte_carlo
from .studies.saving import load_study
from .studies.study import Study
from .theory.advice import advise
from .theory.dynamics import HypothesesNotMet
from .theory.exact.moments import exact
from .theory.exact.stability import max_stable_step, noise_floor
from .tuning.compare import compare
from .tuning.comparison import Comparison
from .tuning.default_steps import first_gain
from .tuning.sweep import Sweep, sweep

require_sound_compiler()

__all__ = [
    "GD",
    "SAGA",
    "SGD",
    "SGDQN",
    "SVRG",
    "Averaged",
    "Comparison",
    "Constants",
    "Cyclic",
    "Dataset",
    "FiniteSum",
    "Hinge",
    "Huber",
    "HypothesesNotMet",
    "KMeans",
    "LeastSquares",
    "Logistic",
    "Method",
    "Newton",
    "NoOptimum",
    "OnlineKMeans",
    "Optax",
    "Perceptron",
    "Reshuffle",
    "Result",
    "Sampler",
    "SecondOrderSGD",
    "Softmax",
    "SplitLasso",
    "SquaredHinge",
    "State",
    "Study",
    "Sweep",
    "WithReplacement",
    "WithoutReplacement",
    "advise",
    "assert_matches_exact",
    "assert_passes_audit",
    "assert_within_bounds",
    "audit",
    "bounds",
    "check",
    "compare",
    "constants",
    "control_variate",
    "estimate_constants",
    "exact",
    "first_gain",
    "init",
    "learning",
    "load_data",
    "load_study",
    "max_stable_step",
    "monte_carlo",
    "noise_floor",
    "optimum",
    "plot",
    "predictions",
    "run",
    "schedules",
    "step",
    "sweep",
    "transforms",
]

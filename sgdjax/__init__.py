"""Measure the expectation that SGD theorems speak of, and check it against them."""

from . import learning, plot, schedules, transforms
from .data import Dataset, load_data
from .loop import Result, State, init, run, step
from .methods.averaged import Averaged
from .methods.base import Method
from .methods.batch import GD, Newton
from .methods.optax_method import Optax
from .methods.second_order import SGDQN, SecondOrderSGD
from .methods.sgd import SGD
from .methods.special import OnlineKMeans, SplitLasso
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
from .studies.gains import first_gain
from .studies.monte_carlo import monte_carlo
from .studies.storage import load_study
from .studies.study import Study

__all__ = [
    "GD",
    "SAGA",
    "SGD",
    "SGDQN",
    "SVRG",
    "Averaged",
    "Constants",
    "Cyclic",
    "Dataset",
    "FiniteSum",
    "Hinge",
    "Huber",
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
    "WithReplacement",
    "WithoutReplacement",
    "constants",
    "first_gain",
    "init",
    "learning",
    "load_data",
    "load_study",
    "monte_carlo",
    "optimum",
    "plot",
    "run",
    "schedules",
    "step",
    "transforms",
]

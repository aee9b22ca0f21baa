"""Gradient methods on JAX that take any constraint, need no tuning and tell the truth."""

import importlib

from gdjax import methods, objectives, penalties, sets, step_sizes, theory, transforms
from gdjax._api.gradient_descent import gradient_descent
from gdjax._api.minimize import minimize
from gdjax._api.regression import LinearModel, linear_regression
from gdjax._api.solve import solve
from gdjax._core.result import ConvergenceWarning, History, Result, Status
from gdjax._core.watch import Interrupted
from gdjax.minibatches import Minibatches

__all__ = [
    "ConvergenceWarning",
    "History",
    "Interrupted",
    "LinearModel",
    "Minibatches",
    "Result",
    "Status",
    "gradient_descent",
    "linear_regression",
    "methods",
    "minimize",
    "objectives",
    "penalties",
    "sets",
    "solve",
    "step_sizes",
    "theory",
    "transforms",
]


def __getattr__(name: str) -> object:
    """`plot` and `sklearn` need optional packages, so they are imported on first use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Gradient methods on JAX that take any constraint, need no tuning and tell the truth."""

from gdjax import objectives, sets, step_sizes, theory
from gdjax._api.gradient_descent import gradient_descent
from gdjax._core.result import ConvergenceWarning, History, Result, Status
from gdjax._core.watch import Interrupted

__all__ = [
    "ConvergenceWarning",
    "History",
    "Interrupted",
    "Result",
    "Status",
    "gradient_descent",
    "objectives",
    "sets",
    "step_sizes",
    "theory",
]

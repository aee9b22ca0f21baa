"""Gradient methods on JAX that take any constraint, need no tuning and tell the truth."""

from gdjax._core.result import ConvergenceWarning, History, Result, Status

__all__ = ["ConvergenceWarning", "History", "Result", "Status"]

"""What a run returns, and how it says that it failed."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks
from gdjax._core.node import Node
from gdjax._core.tree import PyTree


class Status(enum.IntEnum):
    """How a run ended. `Result.status` holds one of these as an integer array."""

    CONVERGED = 0
    """x is a local minimiser, as nearly as `tol` asks or the dtype allows."""
    COMPLETED = 1
    """The requested steps were taken. Nothing more is claimed."""
    MAX_STEPS = 2
    """The steps ran out first."""
    STALLED = 3
    """No more progress could be made, and x could not be confirmed as a minimiser."""
    DIVERGED = 4
    """The iterates blew up, or f has no lower bound."""
    BAD_START = 5
    """f or its gradient is not finite at the start."""
    INFEASIBLE = 6
    """The start could not be projected on the constraint."""


RUNNING = -1
"""The status inside a loop that has not ended."""


def first_status(endings: Sequence[tuple[Any, int]]) -> Array:
    """The status that goes with the first condition that holds, or RUNNING."""
    status = jnp.int32(RUNNING)
    for condition, ending in reversed(endings):
        status = jnp.where(condition, int(ending), status)
    return status


class ConvergenceWarning(UserWarning):
    """A run outside `jit` and `vmap` ended in failure."""


class History(Node):
    """A run's records, stacked along the first axis. Records after an early end are NaN, or cut off."""

    step: Array
    """The number of steps taken before each record."""
    value: Array
    """The objective at the iterate."""
    residual: Array
    """As `Result.residual`, at the iterate."""
    x: PyTree = None
    """The iterate. None if all the iterates together would have more than 2²⁴ entries."""
    output_value: Array | None = None
    """The objective at the point that `gradient_descent` would have returned there."""
    gap: Array | None = None
    """As `Result.gap`, if the run had ended there."""


class Result(Node):
    """The outcome of a run, as a pytree."""

    x: PyTree
    """The answer, with the structure and dtypes of x0."""
    value: Array
    """f(x), plus any penalty."""
    status: Array
    residual: Array
    """How far x is from stationary: the norm of the (projected) gradient, or ‖b − Ax‖/‖b‖ from `solve`."""
    gap: Array
    """A proved upper bound on value − min f, or inf."""
    steps: Array
    grad_evals: Array
    aux: PyTree = None
    history: History | None = None
    x_last: PyTree = None
    """The last iterate of `gradient_descent`."""
    state: PyTree = None
    """What `gradient_descent(..., resume=)` continues from."""
    hessian_products: Array | None = None
    """The Hessian-vector products that `minimize` took, beside its `grad_evals`. A whole Hessian counts as n."""

    @property
    def converged(self) -> Array:
        return self.status == int(Status.CONVERGED)

    def __repr__(self) -> str:
        if checks.is_traced(self) or not hasattr(self.status, "shape"):
            return f"Result(status={self.status}, value={self.value})"
        codes, counts = np.unique(np.asarray(self.status), return_counts=True)
        tally = ", ".join(f"{n} {Status(code).name}" for code, n in zip(codes, counts, strict=True))
        lines = {"status": tally if self.status.ndim else Status(int(self.status)).name}
        with np.printoptions(precision=6, threshold=8, edgeitems=3):
            for name in ("x", "value", "residual", "gap", "steps", "grad_evals"):
                lines[name] = " ".join(str(jax.tree.map(_Brief, getattr(self, name))).split())
        return "Result\n" + "\n".join(f"  {name:<11}{text[:200]}" for name, text in lines.items())


class _Brief:
    """An array that prints short, even inside a container."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __repr__(self) -> str:
        if np.size(self.array) > 1000:
            return f"{self.array.dtype}{list(self.array.shape)}"
        array = np.asarray(self.array)
        return f"{array.item():.7g}" if array.ndim == 0 and array.dtype.kind != "i" else str(array)


_START_ADVICE = {
    Status.BAD_START: "f or its gradient is not finite at x0. Look for NaN in the data, and start inside the "
    "domain of f, away from points such as 0 for a square root or a norm.",
    Status.INFEASIBLE: "x0 could not be projected on the constraint. Check that the set is not empty.",
}


def warn_of_failure(result: Result, advice: Mapping[Status, str]) -> None:
    """Warn the caller of an entry point, with the cause and the remedy, unless the status is traced."""
    if checks.is_traced(result.status):
        return
    status = Status(int(result.status))
    if status not in (Status.CONVERGED, Status.COMPLETED):
        message = f"{status.name} after {int(result.steps)} steps: " + {**_START_ADVICE, **advice}[status]
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

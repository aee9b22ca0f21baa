"""`solve`: a linear system, in one call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from gdjax._api import pose, tables
from gdjax._core import checks, frames, sharding, tracing, tree
from gdjax._core.result import Result, Status, warn_of_failure
from gdjax._linear import derivatives, preconditioners, stages
from gdjax.objectives import design, host, sparse
from gdjax.objectives.matrix import Dense, Matrix, Operator

_TOO_FEW = "the residual is still {residual:.2g}. Raise `max_steps`, loosen `tol`, or pass a better `preconditioner`."
_ADVICE = {
    Status.MAX_STEPS: _TOO_FEW + " If A is singular, the system may be inconsistent.",
    Status.DIVERGED: _TOO_FEW,
    Status.STALLED: "the residual stays at {residual:.2g}. The system is inconsistent (A is singular and b is not in "
    "its range), and x is a least-squares solution; or A is too ill-conditioned for `tol` in {dtype}.",
    Status.BAD_START: "b − A·x0 is not finite. Check what A returns, and that the data fits {dtype}.",
}
_ADVICE_IF_RECTANGULAR = {
    Status.MAX_STEPS: "the normal equations are not yet met. Raise `max_steps`, or loosen `tol`.",
    Status.STALLED: "the columns of A are too nearly dependent for {dtype}. Use float64, or drop some of them.",
}


def solve(
    A: Any,
    b: Any,
    *,
    x0: Any = None,
    preconditioner: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool | int = False,
    progress: bool = False,
) -> Result:
    """Solve Ax = b by preconditioned conjugate gradients.

    A symmetric positive semidefinite A is the fast case. Any other is solved as min ‖b − Ax‖², and a square one
    converges only if no residual is left. NumPy, SciPy and pandas data that is not float32 is solved in float64
    and answered in NumPy.

    Args:
        A: a dense matrix, a SciPy or JAX sparse matrix, or a symmetric linear function of arrays like b.
        b: a vector or several columns. For a function, any array or pytree.
        x0: a first guess.
        preconditioner: for a square A: "diagonal", "none", or an approximate inverse as a matrix or a function of
            a vector. By default it is chosen from A.
        tol: on ‖b − Ax‖/‖b‖, for each column. By default 1e-10 in float64 and 1e-6 in float32, or as near to that
            as rounding allows. A rectangular system meets it on its normal equations.
        max_steps: by default 1,000 + 20n, and at most 100,000.
        history: record every step (True) or every so many steps (a number) in `Result.history`.
        progress: show a progress bar.

    Returns:
        A `Result`. `residual` is ‖b − Ax‖/‖b‖, recomputed from x, for the worst column. `value` is ½xᵀAx − bᵀx, or
        ‖b − Ax‖² if A is rectangular. `x` and `value` can be differentiated with respect to A and b.

    >>> solve([[4, 1], [1, 3]], [6, 7]).x.round(6)
    array([1., 2.])
    """
    options = read_options(tol, max_steps, history, progress)
    given = {"b": b, "x0": x0}
    if callable(A):
        result, precision, is_square = *_solve_function(A, b, x0, preconditioner, options), True
    else:
        frames.check_aligned({"A": A, "b": b})
        given["A"] = A
        A, b = tables.read("A", A), tables.read_dense("b", b)
        if A.ndim != 2:
            raise ValueError(f"`A` must be a matrix or a function, but has shape {A.shape}. For a batch, use `vmap`.")
        tables.check_rows("b", b, "A", A.shape[0])
        x0 = None if x0 is None else tables.read_dense("x0", x0)
        if x0 is not None and x0.shape != (shape := (A.shape[1], *b.shape[1:])):
            raise ValueError(f"`x0` must have shape {shape} to match `A` and `b`, but has shape {x0.shape}.")
        precision, is_square = tables.Precision.of(A, b, x0), A.shape[0] == A.shape[1]
        with precision.scope():
            b, x0 = precision.put(b), precision.put(x0)
            result = precision.give(sharding.automatic(_solve_matrix, A, b, x0, preconditioner, options, like=b))
        tables.refuse_bad_start(result, **given)
        if precision.output != precision.dtype:
            result = result.replace(x=result.x.astype(precision.output))
    if not checks.is_traced(result.status) and int(result.status) != Status.CONVERGED:
        advice = _ADVICE if is_square else _ADVICE | _ADVICE_IF_RECTANGULAR
        facts = {"residual": float(result.residual), "dtype": precision.dtype}
        warn_of_failure(result, {status: text.format(**facts) for status, text in advice.items()})
    return result


def read_options(tol: Any, max_steps: Any, history: bool | int, progress: bool) -> stages.Options:
    return stages.Options(
        None if tol is None else checks.number("tol", tol),
        None if max_steps is None else checks.count("max_steps", max_steps),
        pose.record_interval(history),
        bool(progress),
    )


def least_squares(source: design.Source, b: Any, ridge: Any, x0: Any, options: stages.Options) -> Result:
    if tracing.is_tracing():
        return derivatives.least_squares(derivatives.Fit(source.design, b, ridge), x0, options)
    return stages.least_squares(source, b, ridge, x0, options)


def _solve_matrix(A: Any, b: Any, x0: Any, preconditioner: Any, options: stages.Options) -> Result:
    if not isinstance(A, np.ndarray | jax.Array):
        A = sparse.canonical(A)
    source = functools.partial(design.prepare, A, None, False, b.dtype)
    if A.shape[0] == A.shape[1]:
        matrix = _layout(A, b.dtype)
        return _square(matrix, b, x0, _preconditioner(preconditioner, matrix, None), options, source)
    if preconditioner is not None:
        raise ValueError(f"`preconditioner` is for a square `A`, but its shape is {A.shape}. Leave it out.")
    return least_squares(source(), b, None, x0, options)


def _solve_function(
    A: Callable[..., Any], b: Any, x0: Any, preconditioner: Any, options: stages.Options
) -> tuple[Result, tables.Precision]:
    b = checks.point("b", b)
    if any(map(jnp.iscomplexobj, jax.tree.leaves(b))):
        raise TypeError("`b` is complex. Stack the real and imaginary parts into a real problem.")
    right, unravel = ravel_pytree(tree.widen(b))
    if x0 is not None:
        x0 = checks.point("x0", x0)
        _check_like("`x0` must be", x0, b)
        x0 = ravel_pytree(x0)[0].astype(right.dtype)
    matrix = _operator("A", A, right, unravel)
    result = sharding.automatic(
        _square, matrix, right, x0, _preconditioner(preconditioner, matrix, unravel), options, None
    )
    tables.refuse_bad_start(result, b=right, x0=x0)
    if result.history is not None and result.history.x is not None:
        result = result.replace(history=result.history.replace(x=jax.vmap(unravel)(result.history.x)))
    return result.replace(x=tree.cast_like(unravel(result.x), b)), tables.Precision(right.dtype, right.dtype, False)


def _square(A: Matrix, b: Any, x0: Any, preconditioner: Any, options: stages.Options, source: Any) -> Result:
    if tracing.is_tracing():
        return derivatives.square(A, b, x0, preconditioner, options)
    return stages.square(A, b, x0, preconditioner, options, source)


def _layout(A: Any, dtype: Any) -> Matrix:
    if isinstance(A, jax.Array):
        return Dense(A if A.dtype == dtype else A.astype(dtype))
    return host.share(A, dtype) if isinstance(A, np.ndarray) else sparse.layout(A, dtype)


def _operator(name: str, function: Callable[..., Any], like: Any, unravel: Any) -> Operator:
    if hasattr(function, "matvec") and hasattr(function, "shape"):
        raise TypeError(f"`{name}` is a SciPy operator, which JAX cannot trace. Pass a matrix or a JAX function.")

    def product(v: jax.Array) -> jax.Array:
        x = unravel(v) if unravel else v
        image = function(x)
        _check_like(f"`{name}` must return something", image, x)
        return ravel_pytree(image)[0].astype(v.dtype)

    return Operator(tracing.lift(product, like), like.shape[0])


def _check_like(subject: str, x: Any, like: Any) -> None:
    got, wanted = (jax.tree.map(np.shape, item) for item in (x, like))
    if got != wanted:
        raise ValueError(f"{subject} shaped like `b`, {wanted}, but got {got}.")


def _preconditioner(choice: Any, A: Matrix, unravel: Any) -> Any:
    if choice is None or choice is True:
        return None
    if choice is False or isinstance(choice, str):
        named = {"diagonal": preconditioners.jacobi, "jacobi": preconditioners.jacobi, "none": preconditioners.identity}
        if (name := choice or "none") not in named:
            raise ValueError(f'`preconditioner` must be "diagonal", "none", a matrix or a function, but got {name!r}.')
        return named[name](A)
    if callable(choice):
        like = jax.ShapeDtypeStruct(A.shape[:1], A.dtype)
        return preconditioners.Given(_operator("preconditioner", choice, like, unravel))
    inverse = tables.read("preconditioner", choice)
    if inverse.shape != A.shape:
        raise ValueError(f"`preconditioner` must be near the inverse of A, of shape {A.shape}, but is {inverse.shape}.")
    is_array = isinstance(inverse, np.ndarray | jax.Array)
    return preconditioners.Given(_layout(inverse if is_array else sparse.canonical(inverse), A.dtype))

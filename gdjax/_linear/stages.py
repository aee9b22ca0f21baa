"""Which preconditioner conjugate gradients gets, and what is tried when it is not enough.

A cheap preconditioner goes first, for about as many steps as a factorisation would cost. So an easy problem never
pays for one, and a hard problem pays at most twice.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, loop, programs, sharding, tracing, tree
from gdjax._core.node import Node, static
from gdjax._core.result import Result, Status
from gdjax._linear import multigrid, preconditioners, whitening
from gdjax._linear.conjugate_gradients import ConjugateGradients
from gdjax._linear.equations import Equations, NormalEquations, length, relative
from gdjax.objectives.design import Design, Source, prepare
from gdjax.objectives.matrix import Matrix, Operator, per_row, power_of_two

FACTORED = 2048
"""The most columns of a sparse matrix or a function for which an n × n factor is made."""
_FACTORED_DENSE = 8192
SMALL = 256
"""Up to this order, any factorisation of a dense matrix costs less than compiling a stage that may not run."""
_BRIEF = 10**9
"""A run that can read no more entries than this is one program: nobody will have time to interrupt it."""

_init, _report = programs.jit(ConjugateGradients.init), programs.jit(ConjugateGradients.report)


class Options(Node):
    tol: Any = None
    max_steps: int | None = static(default=None)
    every: int = static(default=0)
    progress: bool = static(default=False)
    reports_gradient: bool = static(default=False)
    """Whether `Result.residual` is the norm of the gradient, and not ‖b − Ax‖/‖b‖."""

    def limit(self, A: Matrix) -> int:
        return 1000 + min(20 * min(A.shape), 99_000) if self.max_steps is None else self.max_steps

    def tolerances(self, dtype: Any) -> tuple[Any, Any]:
        """On ‖b − Ax‖/‖b‖, and what will do where rounding allows no better. A caller's own `tol` is strict."""
        if self.tol is not None:
            return self.tol, self.tol
        return (1e-10, 1e-5) if dtype == np.float64 else (1e-6, 5e-3)


def square(
    A: Matrix, b: Array, x0: Array | None, preconditioner: Any, options: Options, source: Callable[[], Source] | None
) -> Result:
    """Solve Ax = b, by least squares if A is not symmetric positive semidefinite.

    `preconditioner` is one, or None for the default. `source` makes a faster design than A's own layout gives.
    """
    n, limit = len(b), options.limit(A)
    equations = Equations(A, b, preconditioner or default_preconditioner(A), *options.tolerances(b.dtype))
    may_factor = A.full and preconditioner is None and not sharding.is_spread(A)
    result = _run(equations, x0, None, options, 64 + n // 16 if may_factor else limit)

    def factored() -> Result:
        return _run(equations.replace(preconditioner=preconditioners.cholesky(A)), result.x, result, options)

    def normal() -> Result:
        made = prepare(A, None, False, b.dtype) if source is None else source()
        fit, norms = _least_squares(made, b, None, x0, options, result, equations.tol)
        return _judge(equations, fit, norms)

    if may_factor and (n > SMALL or not tracing.is_tracing()):
        result = loop.once_if(_unfinished(result, limit), factored, result)
    status, residual, steps = _seen((result.status, result.residual, result.steps))
    # An inconsistent system breaks down, or, if it is small or was factored, may stall far from any solution.
    far = (status == Status.STALLED) & (residual > Options().tolerances(b.dtype)[1]) & (n <= FACTORED or A.full)
    needed = (status == Status.DIVERGED) | (status == Status.MAX_STEPS) | far
    return loop.once_if(needed & (steps < limit), normal, result)


def default_preconditioner(A: Matrix) -> Any:
    grid = multigrid.find_grid(A)
    return preconditioners.jacobi(A) if grid is None else multigrid.multigrid(A, grid)


def least_squares(source: Source, b: Array, ridge: Any, x0: Array | None, options: Options) -> Result:
    """Minimise ‖b − Ax‖² + ridge·‖x‖²."""
    return _least_squares(source, b, ridge, x0, options, None, None)[0]


def can_whiten(A: Design) -> bool:
    rows, n = A.shape
    if rows <= n and sharding.is_spread(A):
        return False
    if A.full:
        return min(rows, n) <= _FACTORED_DENSE
    return n <= FACTORED or (rows < n and rows * n <= FACTORED**2)


def whiten(source: Source, ridge: Any) -> whitening.Whitening:
    A, array = source
    if A.shape[0] < A.shape[1]:
        return whitening.by_rows(A, ridge)
    # NumPy's symmetric product takes half the operations of XLA's general one.
    quick, hessian = whitening.by_cholesky(A, ridge, None if array is None else np.asarray(array.T @ array))
    return loop.once_if(~_seen(quick.sound), lambda: whitening.by_two_passes(A, ridge, quick.norms, hessian), quick)


def normal_equations(equations: NormalEquations) -> Result:
    """Run with the preconditioner that the equations hold."""
    return _run(equations, None, None, Options())


def _least_squares(
    source: Source, b: Array, ridge: Any, x0: Array | None, options: Options, before: Result | None, exact: Any
) -> tuple[Result, Array]:
    """The fit, and the lengths of the columns. `exact` is the tolerance of a caller that wants no residual at all."""
    A = source.design
    (rows, n), limit = A.shape, options.limit(A)
    default = 1e-10 if b.dtype == np.float64 else 1e-5
    tol = default if options.tol is None else options.tol
    tolerances = (tol, tol) if exact is None else (exact, 0.0)

    def attempt(preconditioner: Any, x0: Any, before: Result | None, budget: int | None = None) -> tuple[Result, Array]:
        equations = NormalEquations(A, b, preconditioner, *tolerances, ridge, None, options.reports_gradient)
        return _run(equations, x0, before, options, budget), preconditioner.norms

    def strongest(x0: Any, before: Result | None) -> tuple[Result, Array]:
        if not can_whiten(A):
            return attempt(whitening.scaling(A, ridge, False), x0, before)
        preconditioner = whiten(source, ridge)
        result, norms = attempt(preconditioner, x0, before)
        if exact is None and (checks.is_traced(preconditioner.sound) or not preconditioner.sound):
            doubtful = result.converged & ~preconditioner.sound
            result = result.replace(status=jnp.where(doubtful, int(Status.STALLED), result.status))
        return result, norms

    if not can_whiten(A):
        budget = min(limit // 4, 1000) if ridge is None or rows < n else limit
    elif rows < n:
        budget = rows if rows * n > 2**18 else 0
    elif A.full:
        budget = max(20, n // 40) if n >= 400 else 0
    else:
        budget = n // 2 if n > 256 else 0
    if not budget:
        return strongest(x0, before)
    # Only a ridge makes the answer unique whatever the scaling.
    first, norms = attempt(whitening.scaling(A, ridge, ridge is None or rows < n), x0, before, budget)
    # A wide problem with a ridge is whitened in its row space, which the uniform scaling has not left.
    return loop.once_if(_unfinished(first, limit), lambda: strongest(first.x, first), (first, norms))


def _run(equations: Equations, x0: Any, before: Result | None, options: Options, budget: int | None = None) -> Result:
    limit = options.limit(equations.A)
    start = np.int32(0) if before is None else before.steps
    solver = ConjugateGradients(equations, np.int32(limit) if budget is None else _sooner(start, budget, limit))
    known = not isinstance(equations.A, Operator) and not isinstance(equations.preconditioner, preconditioners.Given)
    work = equations.A.size * math.prod(equations.b.shape[1:]) * limit
    if known and work <= _BRIEF and not (options.every or options.progress):
        return _at_once(solver, x0, start)
    report = functools.partial(_report, solver)
    result = loop.run(solver, _init(solver, x0, start), limit, report, every=options.every, progress=options.progress)
    if before is None or before.history is None or tracing.is_tracing():
        return result
    return result.replace(
        history=jax.tree.map(lambda a, b: jnp.concatenate([a[:-1], b]), before.history, result.history)
    )


@programs.jit
def _at_once(solver: ConjugateGradients, x0: Any, start: Any) -> Result:
    return solver.report(solver.advance(solver.init(x0, start), solver.limit))


def _sooner(start: Any, budget: int, limit: int) -> Any:
    xp = jnp if checks.is_traced(start) else np
    return xp.minimum(_seen(start) + min(budget, limit), limit).astype("int32")


def _seen(values: Any) -> Any:
    """Concrete values in NumPy, where deciding what to do next costs no dispatch."""
    return values if checks.is_traced(values) else jax.tree.map(np.asarray, values)


def _unfinished(result: Result, limit: int) -> Any:
    status, steps = _seen((result.status, result.steps))
    return ((status == Status.MAX_STEPS) | (status == Status.STALLED)) & (steps < limit)


@programs.jit
def _judge(equations: Equations, fit: Result, norms: Array) -> Result:
    """A least-squares fit solves a square system only if it leaves no residual."""
    unit = power_of_two(equations.size())
    x, b = fit.x / unit, equations.b / unit
    r = b - equations.A.dot(x)
    residual = relative(length(r), length(b))
    rounding = length(r) <= 16 * tree.eps(b) * length(per_row(norms, x) * x)
    solved = jnp.all((residual <= equations.tol) | (rounding & (residual <= equations.slack)))
    failure = jnp.where(fit.status == Status.MAX_STEPS, fit.status, int(Status.STALLED))
    return fit.replace(
        value=jnp.sum(equations.value(x, r, unit) * unit * unit),
        residual=jnp.max(residual),
        status=jnp.where(solved, int(Status.CONVERGED), failure),
    )

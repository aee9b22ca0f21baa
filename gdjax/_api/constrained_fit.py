"""Least squares with a constraint or a penalty, reduced to a problem whose size does not depend on the rows.

With RᵀR = XᵀX, ‖Xw − y‖² is ‖Rw − c‖² plus a constant. Both have the same w, so sets and penalties keep their meaning.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax import penalties, sets
from gdjax._api import minimize, pose
from gdjax._core import certificate, loop, programs, tracing, tree
from gdjax._core.problem import DENSE, Problem
from gdjax._core.result import Result, Status
from gdjax._linear import stages
from gdjax._linear.whitening import Whitening
from gdjax.objectives import LeastSquares
from gdjax.objectives.design import Source
from gdjax.objectives.matrix import Dense

_MOST_COLUMNS = 1024
"""With more, the factor costs more than a solve on X usually does."""
_QUICK = (sets.Box, sets.L2Ball, sets.L1Ball, sets.Simplex, penalties.ElasticNet)


def fit(source: Source, target: Array, constraint: Any, penalty: Any, options: stages.Options) -> Result:
    rows, n = source.design.shape
    w: Any = np.zeros((n, *target.shape[1:]), target.dtype)
    problem = pose.pose(
        LeastSquares(source.design, target),
        w,
        w,
        args=(),
        has_aux=False,
        constraint=constraint,
        penalty=penalty,
        convex=True,
        distance=None,
        order=1,
    )
    if n > min(rows, _MOST_COLUMNS):
        return _minimize(problem, w, options)
    if tracing.is_tracing():
        return _fit_traced(problem, w, options)
    factor = stages.whiten(source, None)
    options = options.replace(tol=minimize.default_tol(problem) if options.tol is None else options.tol)
    # A tiny problem is over at once, and would spend most of its time passing from one program to the next.
    tiny = w.size <= DENSE and isinstance(problem.term, _QUICK)
    one_round = _round if not tiny or options.every or options.progress or options.max_steps is not None else _in_one
    model, rough, result = one_round(problem, factor, None, w, options)
    result = _widened(problem, model, factor, result, options)
    if rough and int(result.status) == Status.CONVERGED:
        rest = _rest(options, result)
        model, _, again = one_round(problem, factor, model, result.x, rest)
        result = _after(result, _widened(problem, model, factor, again, rest)).replace(history=result.history)
    return result


def _round(
    problem: Problem, factor: Whitening, model: LeastSquares | None, w: Array, options: stages.Options
) -> tuple[LeastSquares, Array, Result]:
    model, rough = _model(problem.objective, factor, model, w)
    return model, rough, _finish(problem, _minimize(problem.replace(objective=model), w, options), factor.sound)


_in_one = programs.jit(_round)


@programs.jit
def _fit_traced(problem: Problem, w: Array, options: stages.Options) -> Result:
    """The same two rounds as a loop, so that the method is compiled once."""
    fixed: Any = jax.lax.stop_gradient(problem)
    factor = stages.whiten(Source(fixed.objective.X), None)

    def round_from(model: LeastSquares, w: Array) -> Result:
        return _minimize(fixed.replace(objective=model), w, options)

    def one_round(carry: tuple[Array, LeastSquares, Result]) -> tuple[Array, LeastSquares, Result]:
        count, model, before = carry
        model = loop.once_if(count > 0, lambda: _model(fixed.objective, factor, model, before.x)[0], model)
        result = _after(before, round_from(model, before.x))
        return count + 1, model, result.replace(history=tree.where(count == 0, result.history, before.history))

    def unfinished(carry: tuple[Array, LeastSquares, Result]) -> Array:
        return (carry[0] == 0) | ((carry[0] == 1) & rough & carry[2].converged)

    model, rough = _model(fixed.objective, factor, None, w)
    blank = tree.zeros_like(jax.eval_shape(round_from, model, w))
    result = jax.lax.while_loop(unfinished, one_round, (jnp.int32(0), model, blank))[2]
    return minimize.differentiable(problem, _finish(fixed, result, factor.sound), w)


def _minimize(problem: Problem, w: Array, options: stages.Options) -> Result:
    settings = {"tol": options.tol, "max_steps": options.max_steps, "history": options.every}
    return minimize.run(problem, w, progress=options.progress, **settings)


def _widened(
    problem: Problem, model: LeastSquares, factor: Whitening, result: Result, options: stages.Options
) -> Result:
    """Steps square the condition number, so float32 may fail where its factor is sound. Then they go on in float64."""
    if result.x.dtype != np.float32 or jax.default_backend() == "tpu":
        return result
    status = int(result.status)
    stuck = status == Status.STALLED or (status == Status.MAX_STEPS and options.max_steps is None)
    blind = status == Status.CONVERGED and _too_steep(factor)
    if not (stuck or blind) or not factor.sound:
        return result
    with jax.enable_x64(True):
        model, x = jax.tree.map(lambda leaf: leaf.astype("float64"), (model, result.x))
        wide = problem.replace(objective=model, dtypes=(x.dtype,), eps=tree.eps(x))
        further = _minimize(wide, x, _rest(options, result))
        further = tree.cast_like(further, result.replace(history=None))
    further = further if further.converged or blind else further.replace(status=result.status)
    return _after(result, _finish(problem, further, factor.sound)).replace(history=result.history)


@jax.jit
def _too_steep(factor: Whitening) -> Array:
    """Whether the least curvature is lost in the rounding of the greatest."""
    return tree.eps(factor.R) * factor.gain**2 > 1


def _rest(options: stages.Options, before: Result) -> stages.Options:
    """The options for a run that goes on from another."""
    left = None if options.max_steps is None else options.max_steps - int(before.steps)
    return options.replace(every=0, max_steps=left)


def _after(before: Result, result: Result) -> Result:
    return result.replace(steps=before.steps + result.steps, grad_evals=before.grad_evals + result.grad_evals)


@programs.jit
def _model(full: Any, factor: Whitening, model: LeastSquares | None, w: Array) -> tuple[LeastSquares, Array]:
    """The small problem whose gradient at w is the true one, and whether it will need that at its solution too."""
    R = Dense(factor.R)
    if model is None:
        c = R.dot(factor(full.X.tdot(full.y)))
    else:
        c = model.y + R.dot(factor(model.evaluate(w).grad - full.evaluate(w).grad)) / 2
    eps = tree.eps(w)
    return LeastSquares(factor.R, c), eps * factor.gain**2 > eps**0.6 / 8


@programs.jit
def _finish(problem: Problem, result: Result, sound: Array) -> Result:
    """The value, the residual and the gap come from X itself. Without a sound factor only the gap can confirm w."""
    point = problem.evaluate(result.x)
    value, history = problem.total(point), result.history
    if history is not None:
        history = history.replace(value=history.value + (value - result.value))
    gap = certificate.gap(problem, point, [point])
    status = jnp.where(result.converged & ~sound & ~(gap <= value / 100), int(Status.STALLED), result.status)
    return result.replace(
        value=value,
        status=jnp.where(jnp.isfinite(point.value), status, int(Status.BAD_START)),
        residual=problem.residual(point),
        gap=gap,
        history=history,
    )

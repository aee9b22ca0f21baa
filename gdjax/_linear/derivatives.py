"""Derivatives of the solutions of linear problems, each of which is one more such solution.

None of this is traced unless a derivative is asked for. Each rule calls the function that it belongs to, and so has
derivatives of its own.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import implicit, programs, tree
from gdjax._core.noise import noise
from gdjax._core.result import Result
from gdjax._linear import stages, whitening
from gdjax._linear.equations import NormalEquations
from gdjax.objectives.design import Design, Source
from gdjax.objectives.matrix import Matrix
from gdjax.sets.numerics import with_derivative


class Fit(NamedTuple):
    """min ‖b − Ax‖² + ridge·‖x‖²."""

    A: Design
    b: Array
    ridge: Any

    def value(self, x: Array) -> Array:
        r = self.b - self.A.dot(x)
        return tree.dot(r, r) if self.ridge is None else tree.dot(r, r) + self.ridge * tree.dot(x, x)

    def descent(self, x: Array) -> Array:
        g = self.A.tdot(self.b - self.A.dot(x))
        return g if self.ridge is None else g - self.ridge * x

    def hessian(self, v: Array) -> Array:
        product = self.A.tdot(self.A.dot(v))
        return product if self.ridge is None else product + self.ridge * v


@programs.jit
def square(A: Matrix, b: Array, x0: Array | None, preconditioner: Any, options: stages.Options) -> Result:
    """`stages.square`, differentiable with respect to A and b."""
    fixed = jax.lax.stop_gradient((A, b, x0, preconditioner, options))
    result = stages.square(*fixed, None)
    x = _solution((A, b), result.x, result.converged, fixed[3])
    return result.replace(x=x, value=with_derivative(result.value, tree.dot(x, A.dot(x) / 2 - b)))


@programs.jit
def least_squares(fit: Fit, x0: Array | None, options: stages.Options) -> Result:
    """`stages.least_squares`, differentiable with respect to the fit's numbers."""
    A, b, ridge = jax.lax.stop_gradient(fit)
    result = stages.least_squares(Source(A), b, ridge, *jax.lax.stop_gradient((x0, options)))
    return result.replace(
        x=_minimiser(fit, result.x, result.converged), value=_least_value(fit, result.x, result.value, result.converged)
    )


@jax.custom_jvp
def _solution(system: tuple[Matrix, Array], x: Array, converged: Array, preconditioner: Any) -> Array:
    return x


@jax.custom_jvp
def _minimiser(fit: Fit, x: Array, converged: Array) -> Array:
    return x


@jax.custom_jvp
def _least_value(fit: Fit, x: Array, value: Array, converged: Array) -> Array:
    return value


def _solution_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """A·dx = db − dA·x."""
    system, _, converged, given = primals
    x, fixed = _solution(*primals), jax.lax.stop_gradient(system[0])

    def solver(transposed: bool) -> Any:
        def solve(_: Any, right: Array) -> Array:
            dx, solved = _resolve(fixed, jnp.where(converged, right, 0), given, transposed)
            return jnp.where(converged & solved, dx, jnp.nan)

        return solve

    right = implicit.differentiate(
        lambda moved: moved[1] - moved[0].dot(x), system, implicit.moving_leaves(tangents[0])
    )
    return x, jax.lax.custom_linear_solve(system[0].dot, right, solver(False), solver(True))


@functools.partial(programs.jit, static_argnums=(3,))
def _resolve(A: Matrix, b: Array, given: Any, transposed: bool) -> tuple[Array, Array]:
    matrix, options = A.T if transposed else A, stages.Options()
    if A.full and len(b) <= stages.SMALL:
        x = jnp.linalg.solve(matrix.dense(), b)
        return x, tree.norm(b - matrix.dot(x)) <= options.tolerances(b.dtype)[1] * tree.norm(b)
    if given is None and not A.full:
        given = stages.default_preconditioner(A)
    result = stages.square(matrix, b, None, given, options, None)
    return result.x, result.converged


def _minimiser_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """H·dx = d(Aᵀ(b − Ax) − ridge·x), for the Hessian H = AᵀA + ridge·I."""
    fit, _, converged = primals
    x, moving = _minimiser(*primals), implicit.moving_leaves(tangents[0])
    fixed = jax.lax.stop_gradient(fit)
    preconditioner, deficient, sound = _inspect(fixed)

    def hessian(v: Array) -> Array:
        # A pseudo-inverse does not follow the rule by which JAX differentiates an inverse.
        image = fit.hessian(v)
        return implicit.only_if(~deficient, image, image)

    def solve(_: Any, right: Array) -> Array:
        result = _invert(fixed, preconditioner, jnp.where(converged & sound, right, 0))
        return jnp.where(converged & sound & result.converged, result.x, jnp.nan)

    def inverse(right: Array) -> Array:
        return jax.lax.custom_linear_solve(hessian, right, solve, symmetric=True)

    right = implicit.differentiate(lambda moved: moved.descent(x), fit, moving)
    if min(moving) >= len(jax.tree.leaves(fit.A)):
        return x, inverse(right)
    # The answer of least norm also turns with the row space (Golub and Pereyra, 1973).
    dual = fit.A.dot(inverse(jnp.where(deficient, x, 0)))
    turn = implicit.differentiate(lambda moved: moved.A.tdot(dual), fit, moving)
    return x, turn + inverse(right - fit.hessian(turn))


def _least_value_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """At a minimiser the value does not depend on x to first order, so no system is solved."""
    fit, x, _, converged = primals
    x = _minimiser(fit, x, converged)
    rate = implicit.differentiate(lambda moved: moved.value(x), fit, implicit.moving_leaves(tangents[0]))
    return _least_value(*primals), rate * jnp.where(converged, 1, jnp.nan)


_solution.defjvp(_solution_jvp, symbolic_zeros=True)
_minimiser.defjvp(_minimiser_jvp, symbolic_zeros=True)
_least_value.defjvp(_least_value_jvp, symbolic_zeros=True)


@programs.jit
def _inspect(fit: Fit) -> tuple[Any, Array, Array]:
    """A preconditioner, whether the Hessian is singular, and whether a derivative can be had."""
    rows, n = fit.A.shape
    if stages.can_whiten(fit.A) and (rows >= n or fit.ridge is None):
        exact = stages.whiten(Source(fit.A), fit.ridge)
        return exact, exact.deficient, exact.sound
    if n <= stages.FACTORED:
        exact = whitening.by_two_passes(fit.A, fit.ridge, *whitening.correlations(fit.A, fit.ridge, None))
        return exact, exact.deficient, exact.sound
    # Without a factor, a singular Hessian shows in that an arbitrary system has no solution.
    scaling = whitening.scaling(fit.A, fit.ridge, False)
    probe = scaling.norms * noise(n, fit.b.dtype) * (1 if fit.ridge is None else fit.ridge == 0)
    return scaling, jnp.array(False), _invert(fit, scaling, probe).converged


@programs.jit
def _invert(fit: Fit, preconditioner: Any, right: Array) -> Result:
    tol = 1e-10 if right.dtype == jnp.float64 else 1e-5
    zero = jnp.zeros((fit.A.shape[0], *right.shape[1:]), right.dtype)
    return stages.normal_equations(NormalEquations(fit.A, zero, preconditioner, tol, tol, fit.ridge, right))

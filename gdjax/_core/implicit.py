"""Derivatives of a minimiser and of the least value, from the optimality condition x = prox(x − a∇f(x)).

They do not depend on how x was found, and none of this is traced unless a derivative is asked for.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gdjax._core import curvature, newton, programs, tree
from gdjax._core.problem import Objective, Point, Problem
from gdjax._core.traits import Traits
from gdjax._core.tree import PyTree

_MOST_REFINEMENTS = 8


class _Beside(Objective):
    """f a few roundings away. Exactly at its minimum, autodiff gives |z|² or relu(x)² no curvature."""

    inner: Objective
    offset: Array

    def evaluate(self, x: Array) -> Point:
        return self.inner.evaluate(x + self.offset)._replace(x=x)

    @property
    def traits(self) -> Traits:
        return self.inner.traits


@jax.custom_jvp
def minimiser(problem: Problem, x: Array) -> Array:
    """x, a flat solution of the problem, as a function of the problem's numbers."""
    return x


@jax.custom_jvp
def least_value(problem: Problem, x: Array, value: Array) -> Array:
    """The value at x, as a function of the problem's numbers."""
    return value


def _minimiser_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    problem = primals[0]
    x = minimiser(*primals)  # so that this rule has derivatives of its own
    return x, _velocity(problem, moving_leaves(tangents[0]), x)


def _least_value_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Along the face that x is on, f + h is level. So x may follow the set in any way: no system is solved."""
    problem, x, _ = primals
    x = minimiser(problem, x)
    return least_value(*primals), _rate(problem, moving_leaves(tangents[0]), x)


minimiser.defjvp(_minimiser_jvp, symbolic_zeros=True)
least_value.defjvp(_least_value_jvp, symbolic_zeros=True)


def moving_leaves(tangent: PyTree) -> dict[int, Array]:
    """The tangents that are not known to be 0, by the number of their leaf."""
    leaves = jax.tree.leaves(tangent, is_leaf=lambda leaf: isinstance(leaf, SymbolicZero))
    return {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}


def differentiate(fn: Callable[[PyTree], Array], at: PyTree, moving: dict[int, Array]) -> Array:
    """The change of fn as those leaves move."""
    leaves, treedef = jax.tree.flatten(at)

    def of_moving(some: dict[int, Array]) -> Array:
        return fn(jax.tree.unflatten(treedef, [some.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


@programs.jit
def _rate(problem: Problem, moving: dict[int, Array], x: Array) -> Array:
    point = problem.evaluate(x)
    grad = point.grad
    # Every step size has x as its fixed point. This one moves no further than x is long, and inside the set, where
    # the gradient is rounding error, hardly at all.
    length = jnp.max(curvature.typical(abs(x)))
    slope = tree.max_abs(grad) + abs(point.value) / length
    step = jax.lax.stop_gradient(length / jnp.where(slope > 0, slope, 1))

    def value(moved: Problem) -> Array:
        if problem.free:
            return moved.evaluate(x).value
        z = x - step * grad
        return moved.total(moved.evaluate(x + (moved.term.prox(z, step) - problem.term.prox(z, step))))

    return differentiate(value, problem, moving)


@programs.jit
def _velocity(problem: Problem, moving: dict[int, Array], x: Array) -> Array:
    """Solve (I − J + JH)·dx = −d(residual), for the Jacobian J of the prox, in coordinates free of units."""
    at = jax.lax.stop_gradient(x)
    sizes = curvature.typical(abs(at))
    offset = jax.lax.stop_gradient(problem.term.project(at + 2 * problem.eps * sizes) - at)
    fixed = jax.lax.stop_gradient(problem.replace(objective=_Beside(problem.objective, offset)))
    point, dense = fixed.evaluate(at), problem.affords_hessian(x.size)
    # A caller may yet batch this, so its memory is that of one lane among several.
    hessian = curvature.measure(fixed.replace(convex=True, lanes=16), point, sizes, jnp.int32(100), dense)
    steps = 1 / hessian.diagonal if problem.free else newton.safe_steps(fixed, point, hessian, sizes)
    unit = jnp.sqrt(steps)
    jacobian = jax.linearize(lambda z: fixed.term.prox(z, steps), at - steps * point.grad)[1]

    def residual(problem: Problem, x: Array) -> Array:
        grad = unit * problem.evaluate(x + offset).grad
        return grad if problem.free else newton.fixed_point_residual(problem.term, x, grad, unit)

    def face(v: Array) -> Array:
        return jacobian(unit * v) / unit

    def complement(v: Array) -> Array:
        return v - unit * hessian.product(unit * v)

    on_face = None if problem.free else face
    inverse = hessian.solve(unit, on_face, at, curvature.Aim()).inverse if dense else None
    accuracy = problem.eps**0.5

    def approximately(transposed: bool, right: Array, reduction: Array) -> tuple[Array, Array]:
        """The inverse is I + J·M⁻¹·J(I − H), where M is the symmetric matrix that Newton steps solve with."""
        along = right if problem.free else face(right if transposed else complement(right))
        if inverse is None:
            v, solved = hessian.solve(unit, on_face, along, curvature.Aim(reduction=reduction))[:2]
        else:
            v, solved = tree.matmul(inverse, along), tree.all_finite(inverse)
        return v if problem.free else right + (complement(face(v)) if transposed else face(v)), solved

    def solver(transposed: bool) -> Callable[[curvature.Linear, Array], Array]:
        def solve(product: curvature.Linear, right: Array) -> Array:
            """Refine until the correction, which estimates the error, is negligible."""

            def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                v, _, count = carry
                reduction = jnp.where(count == 0, accuracy / 10, 0.009)
                correction, solved = approximately(transposed, right - product(v), reduction)
                error = tree.ratio(tree.norm(correction), tree.norm(v + correction))
                return v + correction, jnp.where(solved, error, jnp.inf), count + 1

            def unfinished(carry: tuple[Array, Array, Array]) -> Array:
                return (carry[1] > accuracy) & (carry[2] < _MOST_REFINEMENTS)

            start = (jnp.zeros_like(right), jnp.ones((), right.dtype), jnp.int32(0))
            v, error, _ = jax.lax.while_loop(unfinished, refine, start)
            sound = error <= 30 * accuracy
            return jnp.where(jnp.all(right == 0), 0, jnp.where(sound, v, jnp.nan))

        return solve

    linear = jax.linearize(lambda x: residual(problem, x), x)[1]
    right = differentiate(lambda moved: residual(moved, x), problem, moving)
    velocity = -unit * jax.lax.custom_linear_solve(lambda v: linear(unit * v), right, solver(False), solver(True))
    if not problem.traits.may_have_kinks:
        return velocity
    # A minimiser on a kink moves with it, and no derivative of f tells how. The gradient jumps there.
    grads = point.grad, jax.lax.stop_gradient(problem).evaluate(at).grad
    beside, here = (fixed.term.prox(at - steps * grad, steps) for grad in grads)
    rounding = problem.eps ** (1 / 3) * tree.norm(sizes / unit) + 256 * problem.eps * jnp.sqrt(abs(point.value))
    return _guarded(tree.norm((beside - here) / unit) <= rounding, velocity, moving)


@jax.custom_jvp
def only_if(sound: Array, outputs: PyTree, inputs: PyTree = None) -> PyTree:
    """The outputs, whose derivatives by all the inputs are NaN unless `sound` holds."""
    return outputs


def _only_if_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[PyTree, PyTree]:
    outputs, moving = only_if(*primals), moving_leaves(tangents[1])
    leaves, treedef = jax.tree.flatten(outputs)
    changes = [moving.get(i, jnp.zeros_like(leaf)) for i, leaf in enumerate(leaves)]
    return outputs, jax.tree.unflatten(treedef, _guarded(primals[0], changes, moving_leaves(tangents[2])))


def _guarded(sound: Array, changes: PyTree, causes: dict[int, Array]) -> PyTree:
    """The tangents `changes`, or NaN. An output that nothing depends on spoils no gradient."""
    # This 0 ties every output to every input, so that reverse mode carries the NaN all the way back.
    zero = 0 * sum((jnp.sum(v.real) for v in causes.values()), jnp.float32(0))

    def guard(v: Array) -> Array:
        return jax.lax.custom_linear_solve(
            lambda v: v,
            v + zero.astype(v.dtype),
            lambda _, v: jnp.where(sound, v, jnp.nan),
            lambda _, v: jnp.where(sound | (v == 0), v, jnp.nan),
        )

    return jax.tree.map(guard, changes)


only_if.defjvp(_only_if_jvp, symbolic_zeros=True)

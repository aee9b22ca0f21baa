"""The Newton step: to the minimiser of f's quadratic model plus h. Its length is the distance left to go."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.curvature import Aim, Dense, Krylov, Solution, linearize
from gdjax._core.line_search import Line
from gdjax._core.problem import Point, Problem
from gdjax._core.prox import Prox


class Newton(NamedTuple):
    line: Line
    bend: Array
    """dᵀHd, for the line's direction d."""
    error: Array
    """The estimate of |x − x*|, entry by entry."""
    decrement: Array
    """About twice the estimate of f(x) − f*."""
    steps: Array
    """A step size for each entry, free of units, that the prox honours."""
    solution: Solution
    """Of the linear system at x, with `escape` and `inverse` in the units of x."""


def step(problem: Problem, point: Point, curvature: Dense | Krylov, sizes: Array, aim: Aim) -> Newton:
    if not problem.free:
        return _proximal(problem, point, curvature, sizes, aim)
    unit = jax.lax.rsqrt(curvature.diagonal)
    solution = curvature.solve(unit, None, -unit * point.grad, _measured(aim, problem, point, unit, sizes))
    line = Line.along(point, unit * solution.x)
    inverse = None if solution.inverse is None else unit[:, None] * solution.inverse * unit
    solution = solution._replace(escape=unit * solution.escape, inverse=inverse)
    return Newton(line, -line.slope, abs(line.direction), abs(line.slope), unit * unit, solution)


def _measured(aim: Aim, problem: Problem, point: Point, unit: Array, sizes: Array) -> Aim:
    """Steps are compared with the length of x, which near 0 borrows from the way so far and from the value."""
    root = problem.eps**0.5
    return aim._replace(length=tree.norm((abs(point.x) + root * sizes) / unit) + root * jnp.sqrt(abs(point.value)))


def safe_steps(problem: Problem, point: Point, curvature: Dense | Krylov, sizes: Array) -> Array:
    """Step sizes for a proximal gradient step that does not overshoot the model's minimum."""
    # A step far longer than x would drown x in the rounding of a projection that couples the entries.
    least = 0 if problem.term.separable else abs(point.grad) / (8 * jnp.max(sizes))
    steps = problem.term.metric(1 / jnp.maximum(curvature.diagonal, least))
    return steps / jnp.maximum(1.05 * curvature.norm(jnp.sqrt(steps)), 1)


def fixed_point_residual(term: Prox, x: Array, grad: Array, unit: Array) -> Array:
    """x − prox(x − grad) in the given units, arranged to be exactly the gradient where the prox does nothing."""
    z = x - unit * grad
    return grad + (z - term.prox(z, unit * unit)) / unit


class _Model(NamedTuple):
    """A point x + unit·move on the way to the model's minimiser."""

    move: Array
    grad: Array
    faces: Array
    done: Array
    first: Solution


def _proximal(problem: Problem, point: Point, curvature: Dense | Krylov, sizes: Array, aim: Aim) -> Newton:
    """Semismooth Newton on the model's forward-backward envelope (Patrinos, Stella and Bemporad, 2014).

    The Jacobian of the prox tells the face that x is on, so one method serves every set and penalty. Only the
    model is evaluated outside the set.
    """
    x, term = point.x, problem.term
    unit = jnp.sqrt(safe_steps(problem, point, curvature, sizes))
    aim = _measured(aim, problem, point, unit, sizes)
    rounding = 4 * problem.eps * tree.norm(abs(x / unit) + abs(unit * point.grad))

    def hessian(v: Array) -> Array:
        return unit * curvature.product(unit * v)

    def backward(z: Array) -> Array:
        return term.prox(z, unit * unit)

    def residual(move: Array, grad: Array) -> Array:
        return fixed_point_residual(term, x + unit * move, grad, unit)

    def ascent(target: Array) -> tuple[Array, Array, Array]:
        """A bound on the slope of f + h towards the target, the part of it that is due to h, and its rounding error."""
        there, here = term.value(target), term.value(x)
        noise = 4 * problem.eps * (jnp.sum(abs(point.grad * x) + abs(point.grad * target)) + there + here)
        return tree.inner(point.grad, target - x) + (there - here), there - here, noise

    def climbs(target: Array) -> Array:
        """Whether the way leads uphill across a kink of h. That of a weak penalty hardly shows in the residual."""
        slope, due_to_h, noise = ascent(target)
        return jnp.minimum(slope, due_to_h - tree.inner(term.slope(x), target - x)) > noise

    def improve(model: _Model) -> _Model:
        move, grad = model.move, model.grad
        z = x + unit * move - unit * grad
        jacobian, _ = linearize(backward, z, sizes, problem.eps)

        def face(v: Array) -> Array:
            return jacobian(unit * v) / unit

        r = residual(move, grad)
        # On the face, r is the gradient of f + h. Computed as that, it is free of the rounding of x.
        along, precise = face(r), face(grad + unit * term.slope(backward(z)))
        along = jnp.where(tree.norm(precise - along) <= rounding, precise, along)
        right = face(hessian(r)) - along
        solution = curvature.solve(unit, face, right, aim)
        solution = solution._replace(solved=solution.solved | (tree.norm(right) <= rounding / 16))
        delta = face(solution.x) - r
        change = hessian(delta)
        # Where x is long, this test would take one more copy of it.
        uphill = isinstance(curvature, Dense) and climbs(x + unit * (move + delta))

        def bisect(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            """Find where the envelope stops falling. Ending just past it makes the blocking constraint active."""
            low, high, trials, _ = carry
            t = jnp.where(trials == 0, 1, jnp.sqrt(low * high))
            left = residual(move + t * delta, grad + t * change)
            arrived = (trials == 0) & jnp.logical_not(uphill) & (tree.norm(left) <= 0.1 * tree.norm(r) + rounding)
            falling = arrived | (tree.inner(left, delta - change) < 0)
            return jnp.where(falling, t, low), jnp.where(falling, high, t), trials + 1, arrived

        one = jnp.ones_like(rounding)
        start = (one * problem.eps**1.5, one, jnp.int32(0), jnp.array(False))
        _, t, _, arrived = jax.lax.while_loop(lambda c: c[0] < 0.999 * c[1], bisect, start)
        first = solution._replace(x=delta, escape=face(solution.escape), inverse=None)
        first = tree.where(model.faces == 0, first, model.first)
        first = first._replace(products=model.first.products + solution.products + 2)
        return _Model(move + t * delta, grad + t * change, model.faces + 1, arrived, first)

    def unfinished(model: _Model) -> Array:
        return ~model.done & ~model.first.saddle & (model.faces < curvature.faces) & tree.all_finite(model.move)

    zero, no = jnp.zeros_like(x), jnp.array(False)
    nothing = Solution(zero, no, no, zero, jnp.zeros_like(rounding), jnp.zeros_like(rounding), jnp.int32(0))
    model = _Model(zero, unit * point.grad, jnp.int32(0), no, nothing)
    model = jax.lax.while_loop(unfinished, improve, model)

    target = backward(x + unit * (model.move - model.grad))
    direction = target - x
    bend = tree.inner(model.move, model.grad - unit * point.grad)
    slope, _, noise = ascent(target)
    # At the model's minimiser the slope is at most −dᵀHd, which is known when the slope is lost in rounding.
    slope = jnp.where(abs(slope) <= noise, -abs(bend), slope)
    # On a curved boundary, a concave f climbs along the chord before it falls. What counts is the end.
    slope = jnp.where((slope > 0) & (bend < 0), jnp.minimum(slope + bend / 2, 0), slope)
    # If the search for the face was cut short, the full step on the first face is the safer estimate.
    doubt = jnp.where(model.done, 0, model.first.x)
    decrement = jnp.maximum(abs(slope), abs(tree.inner(doubt, residual(zero, unit * point.grad))))
    solution = model.first._replace(escape=unit * model.first.escape)
    error = jnp.maximum(abs(direction), abs(unit * doubt))
    return Newton(Line.to(problem, point, target, slope), bend, error, decrement, unit * unit, solution)

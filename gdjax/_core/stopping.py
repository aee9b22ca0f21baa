"""Whether a point is a minimiser. Every test here is unchanged by the units of f and of each coordinate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import curvature, newton, probing, tree
from gdjax._core.line_search import Line
from gdjax._core.problem import Point, Problem


def value_scale(value: Array, start: Point) -> Array:
    """What a change in value is small beside. Neither a constant in f nor a distant start can inflate it."""
    return jnp.minimum(abs(value), start.value - value)


class Drift(NamedTuple):
    """The value and the size of x when that size last grew by half, and how often in a row it did for almost no gain.

    A valley may fall for ever towards a limit. Rounding stops a run in it somewhere, but not at a minimiser.
    """

    value: Array
    size: Array
    spurts: Array
    gain: Array
    """That of the last spurt."""

    @classmethod
    def at(cls, point: Point) -> "Drift":
        return cls(point.value, tree.max_abs(point.x), jnp.int32(0), jnp.zeros_like(point.value))

    def update(self, point: Point, start: Point) -> "Drift":
        now, gain = self.at(point), self.value - point.value
        futile = gain < 0.03 * value_scale(point.value, start)
        return tree.where(now.size > 1.5 * self.size, now._replace(spurts=futile * (self.spurts + 1), gain=gain), self)

    def is_endless(self, found: "Finding", eps: float) -> Array:
        """A valley has a bottom after all if the step is within `tol`, and gains nothing beside the last spurt."""
        return (self.spurts >= 3) & ~(found.close & (found.newton.decrement < eps * self.gain))


class Finding(NamedTuple):
    newton: newton.Newton
    close: Array
    """The Newton step is within `tol`. That is convergence, if taking it bears out the quadratic model."""
    exact: Array
    """The step is too short for the dtype to put the model to that test."""
    faint: Array
    """The step could be rounding error. That is convergence, if it has stopped shrinking."""
    plateau: Array
    """f is constant nearby only because it underflows."""
    escaped: Array
    """A lower value was found than the model foresaw, and the line leads there."""
    postponed: Array
    """No verdict: it needs a probe, for which a hurried lane has no time."""
    products: Array


def examine(
    problem: Problem, point: Point, start: Point, noise: Array, tol: Array, effort: Array, stuck: Array, dense: bool
) -> Finding:
    """Measure the curvature at the point, and judge the point by its Newton step.

    Values include the penalty. `noise` is their rounding error, and `stuck` says that the method cannot go on.
    """
    x, eps = point.x, problem.eps
    sizes = curvature.typical(abs(x) + abs(x - start.x) / 8)
    hessian = curvature.measure(problem, point, sizes, effort, dense)
    # A very slight mean curvature on the way here warns that a small residual may hide a long step.
    drop, travel = start.value - point.value, tree.inner(x - start.x, hessian.bends * (x - start.x))
    mean = jnp.where(drop > noise, drop / travel, 1)
    aim = curvature.Aim(tol=tol, softness=jnp.minimum(mean * jnp.maximum(1e5 * mean, 1), jnp.sqrt(tol)))
    step = newton.step(problem, point, hessian, sizes, aim)
    # If the points did not seem to depend on the solve, XLA would do the work below first, and hold its memory.
    point, start = jax.tree.map(lambda leaf: jnp.where(step.solution.products < 0, 0, leaf), (point, start))
    x, decrement = point.x, step.decrement

    # What f changes by if each entry of x changes by its own size. No minimiser at 0 is ever reached to a
    # relative accuracy, so the start lends a scale, far below any digit of its own.
    size, origin = (tree.inner(v, hessian.bends * v) for v in (x, start.x))
    exact = decrement <= 16 * eps**2 * (size + eps**2 * origin)
    within = step.error <= tol * (abs(x) + hessian.neighbours(x, tol)) + eps**2 * abs(start.x)
    close = jnp.all(within) & (exact | (decrement <= tol * drop + noise))
    # Rounding in the gradient, magnified by the condition number, leaves a decrement below both of these.
    floor = 64 * eps**2 * (size + origin + abs(point.value))
    faint = decrement <= floor + jnp.minimum(eps * (size + tree.abs_dot(point.grad, x)), noise + eps * drop)
    unresolved = _unresolved(problem, point, hessian, step, size, drop, travel, noise)
    sound = step.solution.solved & ~unresolved & jnp.isfinite(decrement + size + origin)

    # The model is blind at a saddle, and where f hardly curves: look at values there.
    noise += eps * jnp.sqrt(size) * jnp.sqrt(abs(point.value))  # from terms that cancel, as in a residual
    saddle, settled = step.solution.saddle, close | faint
    moves, weak = _blind_spots(problem, point, start, hessian, step.solution, size / travel, tol)
    reach = jnp.sqrt(size + origin + abs(point.value))
    axis = step.solution.escape * jnp.where(reach > 0, reach, 1)
    along_axis, along_way = settled & weak & ~saddle, jnp.where(saddle, settled | stuck, settled & jnp.any(moves != 0))
    postponed = (along_axis | along_way) & (problem.hurried is not None and problem.hurried)
    ways = probing.Ways(
        axis=axis,
        along_axis=along_axis & ~postponed,
        way=jnp.where(saddle, axis, moves),
        along_way=along_way & ~postponed,
        straight=hessian.bends == 0,
        steps=step.steps,
        clear=128 * (noise + decrement + tol**2 * drop + 64 * eps**2 * size),
    )
    probe = probing.look(problem, point, ways, noise, saddle)

    escaped = probe.value < point.value - noise - jnp.where(saddle, 0, decrement)
    line = tree.where(escaped, Line.to(problem, point, probe.x, probe.value - point.value), step.line)
    dead = (hessian.bends == 0) & (point.grad == 0)
    # An entry that moved is stranded if f still rises on one side of it. Otherwise f has ceased to depend on it.
    stranded = jnp.any(dead & (x != start.x)) & jnp.any(probe.rose[:2]) & (not problem.traits.may_have_kinks)
    plateau = (jnp.all(dead) | stranded) & ~probe.enclosed & problem.traits.may_underflow
    # On a boundary, the ways down from a saddle may all lead out of the set.
    sound &= ~escaped & ~plateau & ~(saddle & (problem.free | probe.curves_down) & (not problem.convex))
    products = hessian.products + step.solution.products + probe.evals + (not (dense or problem.convex))
    step, plateau = step._replace(line=line), plateau & ~escaped
    return Finding(step, close & sound, exact, faint & sound, plateau, escaped, postponed, products)


def _unresolved(
    problem: Problem,
    point: Point,
    hessian: curvature.Dense | curvature.Krylov,
    step: newton.Newton,
    size: Array,
    drop: Array,
    travel: Array,
    noise: Array,
) -> Array:
    """Whether the step may have missed a way down, because H is singular to rounding and a shift cut it short.

    If the run has gained by going a long way at such slight curvature, those directions are not flat, and the slope
    that the step leaves must be rounding error too. `size` and `travel` are squared lengths, of x and of that way.
    """
    eps, left = problem.eps, tree.inner(step.error, hessian.bends * step.error)
    slope = (step.solution.shift / hessian.error) ** 2 * (left - 64 * eps**2 * size)
    ventured = (1024 * eps * travel > drop) & (drop > noise) & (travel > 64 * (abs(point.value) + eps * size))
    return ventured & (2 * slope > abs(point.value) + jnp.minimum(drop, eps * size / 8))


def _blind_spots(
    problem: Problem,
    point: Point,
    start: Point,
    hessian: curvature.Dense | curvature.Krylov,
    solution: curvature.Solution,
    remoteness: Array,
    tol: Array,
) -> tuple[Array, Array]:
    """A move for each entry in which f is flat, and whether it is flat along the solution's weakest direction.

    `remoteness` is the squared length of x over that of the way from the start.
    """
    x, eps, drop = point.x, problem.eps, start.value - point.value
    back = jnp.where(x != start.x, start.x - x, jnp.where(x != 0, x, 1))
    flat = hessian.bends * back * back + abs(point.grad * back) <= 64 * eps * (abs(point.value) + eps * drop)
    weak = solution.weakest <= 256 * eps
    if not problem.convex:
        # Curvature far below its mean since the start may be on its way to 0, as at an inflection. How far below
        # depends on how near a run comes, which is relative to x, and not to the way that it came.
        now, mean, share = hessian.product(start.x - x), start.grad - point.grad, jnp.minimum(10 * tol, 1e-3)
        flat |= hessian.bends * abs(back) + abs(now) < jnp.minimum(share * (1 + abs(x / back)), 0.5) * abs(mean)
        now, mean = (abs(tree.inner(solution.escape, v)) for v in (now, mean))
        weak |= (solution.weakest < 0.1) & (now < jnp.minimum(3 * share * (1 + jnp.sqrt(remoteness)), 0.1) * mean)
    return jnp.where(flat, back, 0), weak

"""Proved bounds on f(x) − f*, for convex f.

A tangent plane of a convex f lies below it everywhere, and so does any mean of tangent planes. The least value
of such a plane, over a region that holds a minimiser, is a lower bound on f* (Nemirovski, Onn and Rothblum,
"Accuracy certificates for computational problems with convex structure", 2010).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.problem import Point, Problem
from gdjax._core.tree import PyTree

_ROUNDING = 8
"""The error allowed for, in units of eps times the size of the terms that were summed."""
_REFUTATION = 256
"""How far, in the same units, f must dip below a plane to prove that it is not convex."""


class Cut(NamedTuple):
    """The plane u ↦ height + ⟨slope, u − anchor⟩, for an anchor that the run keeps."""

    height: Array
    slope: PyTree
    magnitude: Array
    """The size of the terms that were summed, to which the rounding error is proportional."""


def tangent(point: Point, anchor: PyTree) -> Cut:
    height = point.value + tree.dot(point.grad, tree.sub(anchor, point.x))
    magnitude = abs(point.value) + tree.abs_dot(point.grad, point.x) + tree.abs_dot(point.grad, anchor)
    return Cut(height, point.grad, magnitude)


def refutes(problem: Problem, cut: Cut, anchor: Point, x: PyTree, value: Array) -> Array:
    """Whether f(x) = value is below the plane, which convexity forbids."""
    plane = cut.height + tree.dot(cut.slope, tree.sub(x, anchor.x))
    magnitude = cut.magnitude + abs(value) + abs(anchor.value) + tree.abs_dot(cut.slope, x)
    return plane - value > _REFUTATION * problem.eps * magnitude


def gap(problem: Problem, anchor: Point, points: Sequence[Point], cuts: Sequence[Cut] = ()) -> Array:
    """A bound on the gap at `points[0]`, from the tangents at all the points and from further cuts.

    `anchor` is the start, from which `problem.distance` is measured.
    """
    answer = points[0]
    if not problem.provable:
        return jnp.full_like(answer.value, jnp.inf)
    problem, anchor, points, cuts = jax.lax.stop_gradient((problem, anchor, list(points), list(cuts)))
    x, value = points[0].x, problem.total(points[0])

    def judge(cut: Cut) -> tuple[Array, Array]:
        bounds = [_over_set(problem, cut, anchor.x, x)] if problem.term.bounded else []
        if problem.distance is not None:
            bounds.append(_over_ball(problem, cut, anchor.x))
        refuted = [refutes(problem, cut, anchor, p.x, p.value) for p in (anchor, *points)]
        return jnp.nanmax(jnp.array(bounds)), jnp.any(jnp.array(refuted))

    every = [*(tangent(point, anchor.x) for point in points), *cuts]
    bounds, refuted = jax.lax.map(judge, jax.tree.map(lambda *parts: jnp.stack(parts), *every))
    # A value near 0 may be the difference of large terms, at whose size the start hints. With one plane, the answer's
    # own, the error of that value cancels.
    slack = problem.eps * (_ROUNDING * abs(value) + abs(anchor.value) * (1 if len(every) > 1 else problem.eps))
    lower = jnp.nanmax(bounds) - slack
    # A bound above a value that was seen means that f is not convex, or that `distance` is too small.
    sound = ~jnp.any(refuted) & (lower <= jnp.min(jnp.array([problem.total(point) for point in points])))
    return jnp.where(sound & jnp.isfinite(value), value - lower, jnp.inf).astype(answer.value.dtype)


def _over_set(problem: Problem, cut: Cut, anchor: PyTree, x: PyTree) -> Array:
    """The least value of the plane plus h, which h's conjugate gives."""
    support = problem.term.conjugate(tree.scale(-1, cut.slope), x)
    rounding = _ROUNDING * problem.eps * (cut.magnitude + abs(support))
    return cut.height - tree.dot(cut.slope, anchor) - support - rounding


def _over_ball(problem: Problem, cut: Cut, anchor: PyTree) -> Array:
    """The same within `distance` of the anchor.

    For any t > 0, adding (‖u − anchor‖² − distance²)/2t can only lower the value inside the ball, and the
    minimiser of the sum is a prox. The best t puts that minimiser on the sphere.
    """
    radius, steepness = problem.distance, tree.norm(cut.slope)
    if problem.free:
        return cut.height - radius * steepness - _ROUNDING * problem.eps * (cut.magnitude + radius * steepness)

    def improve(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        t, best = carry
        u = problem.descend(Point(anchor, cut.height, cut.slope), t)
        move = tree.sub(u, anchor)
        length = tree.norm(move)
        terms = jnp.array([tree.dot(cut.slope, move), problem.term.value(u), (length**2 - radius**2) / (2 * t)])
        rounding = _ROUNDING * problem.eps * (cut.magnitude + jnp.sum(abs(terms)) + tree.abs_dot(cut.slope, move))
        bound = cut.height + jnp.sum(terms) - rounding
        return (t * jnp.clip(radius / length, 1e-3, 1e3)).astype(t.dtype), jnp.fmax(best, bound).astype(best.dtype)

    t = jnp.where((steepness > 0) & (radius > 0), radius / steepness, 1).astype(steepness.dtype)
    return jax.lax.fori_loop(0, 12, improve, (t, jnp.full_like(cut.height, -jnp.inf)))[1]

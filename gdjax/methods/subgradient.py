"""Polyak's step towards an estimate of the least value, for f with kinks and any n."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.line_search import Line
from gdjax._core.problem import Point, Problem
from gdjax.methods.base import Method, Move


class _Memory(NamedTuple):
    origin: Array
    best: Point
    reference: Array
    delta: Array
    """The method aims at the value reference − delta."""
    path: Array
    """The length walked since the aim last changed."""
    radius: Array
    deflected: Array


class Subgradient(Method):
    """A level method in O(n) memory, for convex f with kinks. It gives about three digits of the least value.

    It takes Polyak's step towards a target value. The target is lowered when it is half reached, and raised when
    a long walk does not reach it (Goffin and Kiwiel, 1999). Directions are deflected so as not to zigzag
    (Camerini, Fratta and Maffioli, 1975).
    """

    proximal: ClassVar[bool] = True
    monotone: ClassVar[bool] = False
    buys_curvature: ClassVar[bool] = False

    def init(self, point: Point, step_size: Array) -> _Memory:
        steepness = tree.norm(point.grad)
        radius = 1e-3 * step_size * steepness
        return _Memory(point.x, point, point.value, radius * steepness, 0 * radius, radius, 0 * point.x)

    def propose(self, memory: _Memory, problem: Problem, point: Point, move: Move) -> tuple[_Memory, Line]:
        origin, best, reference, delta, path, radius, previous = memory
        best = tree.where(point.value < best.value, point, best)
        radius = jnp.maximum(radius, tree.norm(best.x - origin))
        reached = best.value <= reference - delta / 2
        lost = ~reached & (path > 2 * radius)
        reference = jnp.where(reached | lost, best.value, reference)
        delta *= jnp.where(reached, 1.5, jnp.where(lost, 0.5, 1))
        base = tree.where(lost, best, point)

        g = base.grad + problem.term.slope(base.x)
        overlap = jnp.minimum(tree.dot(previous, g), 0)
        d = jnp.where(lost | (overlap == 0), g, g - overlap / tree.dot(previous, previous) * previous)
        d = jnp.where(tree.norm(d) > 1e-3 * tree.norm(g), d, g)
        steepness = tree.norm(d)
        length = jnp.where(steepness > 0, (base.value - reference + delta) / steepness, 0)
        target = problem.term.project(base.x - jnp.where(steepness > 0, length / steepness, 0) * d)
        # With nothing left to aim for, return to the best point and rest there.
        spent = delta <= problem.eps * (abs(best.value) + tree.abs_dot(best.grad, best.x))
        line = Line.to(problem, point, jnp.where(spent, best.x, target), -delta)._replace(allowance=delta + jnp.inf)
        # A step that the projection undoes still counts as walked.
        path = jnp.where(reached | lost, 0, path) + jnp.maximum(length, radius / 1000)
        return tree.where(move.accepted, _Memory(origin, best, reference, delta, path, radius, d), memory), line

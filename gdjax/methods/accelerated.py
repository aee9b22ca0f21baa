"""Nesterov's acceleration, in the form whose points all lie in the set."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.line_search import Line
from gdjax._core.newton import Newton
from gdjax._core.problem import Point, Problem
from gdjax.methods.base import Method, Move


class _Memory(NamedTuple):
    steps: Array
    size: Array
    theta: Array
    z: Array
    """The point that runs ahead. It is not used while theta is 1."""
    height: Array
    """The value at the last restart, less the present one."""


class Accelerated(Method):
    """Accelerated proximal gradient, for convex f. It seldom measures curvature.

    From y, it steps z⁺ = prox(z − (α/θ)∇f(y)) and x = y + θ(z⁺ − z), then y⁺ = x + θ⁺(z⁺ − x), with
    θ⁺² = (1 − θ⁺)θ² (Auslender and Teboulle, 2006). α follows the local curvature, and momentum restarts when a
    step goes uphill (O'Donoghue and Candès, 2015).
    """

    proximal: ClassVar[bool] = True
    monotone: ClassVar[bool] = False
    buys_curvature: ClassVar[bool] = False

    def init(self, point: Point, step_size: Array) -> _Memory:
        one = jnp.ones_like(step_size)
        return _Memory(jnp.full_like(point.x, step_size), one, one, point.x, 0 * one)

    def propose(self, memory: _Memory, problem: Problem, point: Point, move: Move) -> tuple[_Memory, Line]:
        steps, y = memory.steps, point.x
        safe = jnp.sqrt(tree.inner(move.s, move.s / steps) / tree.inner(move.y, move.y * steps))
        size = jnp.fmin(jnp.where(memory.theta == 1, 8, 1.1) * memory.size, safe)
        restart = (memory.theta == 1) | (move.change > 0) | (move.t < 1)
        theta, z = jnp.where(restart, 1, memory.theta), jnp.where(restart, y, memory.z)

        ahead = Line.downhill(problem, point._replace(x=z), size / theta * steps)
        z_next = ahead.at(problem, z, jnp.ones_like(size))
        x = y + theta * (z_next - z)
        theta_next = theta * (jnp.sqrt(theta**2 + 4) - theta) / 2
        # Projecting undoes rounding only: the target is a mean of points in the set.
        target = jnp.where(restart, z_next, problem.term.project(x + theta_next * (z_next - x)))
        height = jnp.where(restart, 0, memory.height - move.change)
        line = Line.to(problem, point, target, theta * ahead.slope)._replace(allowance=height)
        return tree.where(move.accepted, _Memory(steps, size, theta_next, z_next, height), memory), line

    def absorb(self, memory: _Memory, newton: Newton, use: Array) -> _Memory:
        one = jnp.ones_like(memory.size)
        return tree.where(use, memory._replace(steps=newton.steps, size=one), memory)._replace(theta=one)

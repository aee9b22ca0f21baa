"""Projected or proximal gradient steps whose sizes come from the last move."""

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
    """A step size for each entry, of which the method chooses a multiple."""
    size: Array
    short_sizes: Array
    """The last few."""
    heights: Array
    """The last few values, less the present one."""


class Spectral(Method):
    """Spectral projected gradient: one gradient and one prox a step. The best choice under constraints.

    The size is Barzilai and Borwein's long sᵀs/sᵀy, or the least of the recent short sᵀy/yᵀy when the two
    disagree (Frassoldati, Zanni and Zanghirati, 2008). A step may rise to the highest of the last ten values
    (Birgin, Martínez and Raydan, 2000). It evaluates f only inside the set.
    """

    proximal: ClassVar[bool] = True
    monotone: ClassVar[bool] = False

    def init(self, point: Point, step_size: Array) -> _Memory:
        one = jnp.ones_like(step_size)
        return _Memory(jnp.full_like(point.x, step_size), one, jnp.full(5, one * jnp.inf), jnp.full(10, one * 0))

    def propose(self, memory: _Memory, problem: Problem, point: Point, move: Move) -> tuple[_Memory, Line]:
        steps, s = memory.steps, move.s
        y = jnp.where(s != 0, move.y, 0)  # entries held at a bound say nothing about the face
        sy = tree.inner(s, y)
        long, short = tree.inner(s, s / steps) / sy, sy / tree.inner(y, y * steps)
        curved = (sy > 0) & (short > 0) & jnp.isfinite(long)
        short_sizes = jnp.append(memory.short_sizes[1:], jnp.where(curved, short, jnp.inf))
        size = jnp.where(curved, jnp.where(short < 0.8 * long, jnp.min(short_sizes), long), 8 * move.t * memory.size)
        heights = jnp.append(memory.heights[1:] - move.change, 0)
        memory = tree.where(move.accepted, _Memory(steps, size, short_sizes, heights), memory)
        return memory, Line.downhill(problem, point, memory.size * steps)._replace(allowance=jnp.max(memory.heights))

    def absorb(self, memory: _Memory, newton: Newton, use: Array) -> _Memory:
        fresh = _Memory(newton.steps, jnp.ones_like(memory.size), memory.short_sizes + jnp.inf, 0 * memory.heights)
        return tree.where(use, fresh, memory)

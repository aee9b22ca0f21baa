"""BFGS, self-scaled, and reset to the true inverse Hessian whenever one is measured."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.line_search import Line
from gdjax._core.newton import Newton
from gdjax._core.problem import Point, Problem
from gdjax.methods.base import Method, Move


class _Memory(NamedTuple):
    inverse: Array
    """H, the estimate of the inverse Hessian."""
    guessed: Array
    """Whether H is still the first guess."""


class BFGS(Method):
    """Quasi-Newton steps with a dense n × n matrix. The best choice for small n, with or without kinks.

    Each move s, with change of gradient y, updates H ← (I − syᵀ/sᵀy) H (I − ysᵀ/sᵀy) + ssᵀ/sᵀy, and the next
    direction is −H∇f (Nocedal and Wright, Numerical Optimization, chapter 6). H is scaled up first if the
    move shows it to be too small (Oren and Luenberger, 1974). It takes no constraint or penalty.
    """

    stride: ClassVar[float] = 0.3

    def init(self, point: Point, step_size: Array) -> _Memory:
        return _Memory(step_size * jnp.eye(point.x.size, dtype=point.x.dtype), jnp.array(True))

    def propose(self, memory: _Memory, problem: Problem, point: Point, move: Move) -> tuple[_Memory, Line]:
        H, s, y = memory.inverse, move.s, move.y
        u = tree.matmul(H, y)
        sy, yu = tree.inner(s, y), tree.inner(y, u)
        valid = move.accepted & (sy > 0) & (yu > 0) & jnp.isfinite(yu / sy)
        # H learns to shrink by itself, and is slow to grow. Across a kink, the first move says nothing of its size.
        growth = jnp.clip(-move.t * tree.inner(s, point.grad - y) / sy, 1, 1e3)
        scale = jnp.where(valid, jnp.where(memory.guessed & (not problem.traits.may_have_kinks), sy / yu, growth), 1)
        v = jnp.where(valid, s / sy, 0)
        w = jnp.where(valid, (1 + scale * yu / sy) / 2 * s - scale * u, 0)
        H = scale * H + (jnp.outer(v, w) + jnp.outer(w, v))
        H = jnp.where(
            jnp.eye(len(H), dtype=bool), H * (1 + 4 * jnp.finfo(H.dtype).eps), H
        )  # against rounding to indefinite
        return _Memory(H, memory.guessed & ~valid), Line.along(point, -tree.matmul(H, point.grad))

    def absorb(self, memory: _Memory, newton: Newton, use: Array) -> _Memory:
        inverse = newton.solution.inverse
        measured = _Memory(jnp.diag(newton.steps) if inverse is None else inverse, jnp.array(inverse is None))
        return tree.where(use & tree.all_finite(measured.inverse), measured, memory)

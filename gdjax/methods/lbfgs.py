"""Limited-memory BFGS in compact form, which reads its stored pairs twice a step."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.line_search import Line
from gdjax._core.newton import Newton
from gdjax._core.node import static
from gdjax._core.problem import Point, Problem
from gdjax._core.tree import matmul
from gdjax.methods.base import Method, Move


class _Memory(NamedTuple):
    """Pairs are kept in a ring, in coordinates x/unit. A slot whose row and column of R⁻¹ are 0 has no effect."""

    unit: Array
    pairs: Array
    """Rows 2i and 2i + 1 are sᵢ and yᵢ."""
    projections: Array
    """The products of those rows with the gradient."""
    r_inverse: Array
    """R⁻¹, where Rᵢⱼ = sᵢᵀyⱼ if pair i is no newer than pair j, and 0 otherwise."""
    yy: Array
    sy: Array
    gamma: Array
    slot: Array


class LBFGS(Method):
    """Quasi-Newton steps from the last few moves, in O(n) memory. The best choice for smooth f and large n.

    The direction is −H∇f for H = γI + [S γY] M [S γY]ᵀ, where M is built from the small matrices SᵀY and YᵀY
    (Byrd, Nocedal and Schnabel, 1994). It takes no constraint or penalty.
    """

    stride: ClassVar[float] = 0.02

    pairs: int = static(default=6)
    """How many moves it remembers. Each takes two copies of x."""

    def __post_init__(self) -> None:
        self._set(pairs=checks.count("pairs", self.pairs, least=1))

    def init(self, point: Point, step_size: Array) -> _Memory:
        m, n = self.pairs, point.x.size
        arrays = (jnp.zeros(shape, point.x.dtype) for shape in ((2 * m, n), 2 * m, (m, m), (m, m), m))
        return _Memory(jnp.full_like(point.x, jnp.sqrt(step_size)), *arrays, jnp.ones_like(step_size), jnp.int32(0))  # type: ignore[call-arg]

    def propose(self, memory: _Memory, problem: Problem, point: Point, move: Move) -> tuple[_Memory, Line]:
        unit, pairs, before, r_inverse, yy, sy, gamma, slot = memory
        s, y, g = move.s / unit, move.y * unit, point.grad * unit
        new_sy, new_yy = tree.inner(move.s, move.y), tree.inner(y, y)
        valid = move.accepted & (new_sy > 0) & jnp.isfinite(new_yy / new_sy)

        # The oldest pair leaves even if no new one enters: a write that reads nothing is done in place.
        for at, entries in ((2 * slot, s), (2 * slot + 1, y)):
            pairs = jax.lax.dynamic_update_index_in_dim(pairs, jnp.where(valid, entries, 0), at.astype("uint32"), 0)
        projections = matmul(pairs, g)
        new = jnp.arange(self.pairs) == slot
        with_y = jnp.where(valid & ~new[:, None], (projections - before).reshape(-1, 2), 0)
        r_inverse = jnp.where(new | new[:, None], 0, r_inverse)
        column = jnp.where(valid, (new - matmul(r_inverse, with_y[:, 0])) / new_sy, 0)
        r_inverse = jnp.where(new, column[:, None], r_inverse)
        row = jnp.where(valid & new, new_yy, with_y[:, 1])
        yy = jnp.where(new, row[:, None], jnp.where(new[:, None], row, yy))
        sy = jnp.where(valid & new, new_sy, sy)
        gamma = jnp.where(valid, new_sy / new_yy, gamma)

        q = matmul(r_inverse, projections[::2])
        p = matmul(sy * q + gamma * (matmul(yy, q) - projections[1::2]), r_inverse)
        direction = -unit * (gamma * g + matmul(jnp.stack([p, -gamma * q], axis=1).ravel(), pairs))
        memory = _Memory(unit, pairs, projections, r_inverse, yy, sy, gamma, (slot + valid) % self.pairs)
        return memory, Line.along(point, direction)

    def absorb(self, memory: _Memory, newton: Newton, use: Array) -> _Memory:
        forgetful = memory._replace(
            unit=jnp.sqrt(newton.steps), r_inverse=jnp.zeros_like(memory.r_inverse), gamma=jnp.ones_like(memory.gamma)
        )
        return tree.where(use, forgetful, memory)

"""Aggregation multigrid, for a matrix whose diagonals are those of a stencil on a grid in 1, 2 or 3 dimensions.

Each coarser grid merges the points in boxes of side 2, and its stencil is the Galerkin product PᵀAP. So the
coefficients may vary freely, the cycle is symmetric and positive definite, and no shape depends on the numbers.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import programs, tree
from gdjax._core.node import Node, static
from gdjax._linear import preconditioners
from gdjax.objectives.matrix import Dense, Matrix
from gdjax.objectives.sparse import Diagonals

Grid = tuple[int, ...]
Stencil = dict[Grid, Array]
"""For each move to a neighbour, the coefficient at every point of the grid."""

_LEAST_POINTS = 2000
_COARSEST = 64
_OVERCORRECTION = 1.85
"""A piecewise constant function has twice the energy of the smooth one that it stands for (Braess, 1995)."""


class Multigrid(Node):
    """One V-cycle."""

    stencils: tuple[Stencil, ...]
    smoothers: tuple[Array, ...]
    coarsest: Array
    """The pseudo-inverse of the matrix on the last grid."""
    grid: Grid = static()

    def __call__(self, r: Array) -> Array:
        if r.ndim > 1:
            return jax.vmap(self, 1, 1)(r)
        return self._cycle(0, r.reshape(self.grid)).reshape(-1)

    def _cycle(self, level: int, r: Array) -> Array:
        if level == len(self.stencils):
            return jnp.sum(self.coarsest * r.reshape(1, -1), 1).reshape(r.shape)
        stencil, smoother = self.stencils[level], self.smoothers[level]
        x = smoother * r
        coarse = self._cycle(level + 1, _restrict(_stored(lambda: r - _apply(stencil, x), r)))
        corrected = _stored(lambda: x + _OVERCORRECTION * _prolong(coarse, r.shape), coarse)
        return corrected + smoother * (r - _apply(stencil, corrected))


def find_grid(A: Matrix) -> Grid | None:
    """The grid on which every diagonal of A joins neighbours, if there is one and it is large enough to pay."""
    if not isinstance(A, Diagonals) or A.shape[0] < _LEAST_POINTS or len(A.offsets) < 3:
        return None
    return _grid(A.shape[0], A.offsets)


@functools.lru_cache
def _grid(n: int, offsets: tuple[int, ...]) -> Grid | None:
    strides = [offset for offset in offsets if offset > 2 and n % offset == 0]
    for count in range(3):
        for chosen in itertools.combinations(strides, count):
            steps = (n, *chosen[::-1], 1)
            grid = tuple(a // b for a, b in itertools.pairwise(steps))
            if math.prod(grid) == n and min(grid) > 2 and set(offsets) <= set(_moves(grid)):
                return grid
    return None


@functools.partial(programs.jit, static_argnums=(1,))
def multigrid(A: Diagonals, grid: Grid) -> Multigrid:
    moves = _moves(grid)
    stencil = {moves[offset]: band.reshape(grid) for offset, band in zip(A.offsets, A.bands, strict=True)}
    stencils, smoothers, shape = [], [], grid
    while math.prod(shape) > _COARSEST:
        # Jacobi's method with these weights converges for any positive definite matrix.
        weight = sum(abs(band) for band in stencil.values())
        stencils.append(stencil)
        smoothers.append(jnp.where(weight > 0, 1.6 / weight, 0))
        stencil, shape = _coarsen(stencil), tuple((side + 1) // 2 for side in shape)
    eye = jnp.eye(math.prod(shape), dtype=A.dtype)
    matrix = jax.vmap(lambda e: _apply(stencil, e.reshape(shape)).reshape(-1))(eye)
    # A pseudo-inverse, since any other would blow up the rounding errors in the null space of a singular matrix.
    scale = jnp.sqrt(preconditioners.jacobi(Dense(matrix)).factors)
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(scale[:, None] * matrix * scale[None]))
    root = scale[:, None] * vectors * jnp.where(values > tree.eps(values) ** 0.5, values**-0.5, 0)[None]
    return Multigrid(tuple(stencils), tuple(smoothers), tree.matmul(root, root.T), grid)


def _moves(grid: Grid) -> dict[int, Grid]:
    """The move to each neighbour, by the diagonal that it lies on."""
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return {int(np.dot(move, strides)): move for move in itertools.product((-1, 0, 1), repeat=len(grid))}


def _apply(stencil: Stencil, x: Array) -> Array:
    padded = jnp.pad(x, 1)
    terms = [
        band * padded[tuple(slice(1 + d, 1 + d + side) for d, side in zip(move, x.shape, strict=True))]
        for move, band in stencil.items()
    ]
    return functools.reduce(jnp.add, terms)


def _stored(compute: Callable[[], Array], source: Array) -> Array:
    """`compute()`, written to memory. XLA would fuse it into each strided read, and run several times slower.

    Nothing fuses across a branch. The other branch is only for a source that holds NaN.
    """
    like = jax.eval_shape(compute)
    return jax.lax.cond(jnp.isnan(source.ravel()[0]), lambda: jnp.full(like.shape, jnp.nan, like.dtype), compute)


def _corners(x: Array) -> dict[Grid, Array]:
    """The values at each corner of the boxes."""
    x = jnp.pad(x, [(0, side % 2) for side in x.shape])
    return {at: jax.lax.slice(x, at, x.shape, (2,) * x.ndim) for at in itertools.product((0, 1), repeat=x.ndim)}


def _restrict(r: Array) -> Array:
    return functools.reduce(jnp.add, _corners(r).values())


def _prolong(x: Array, grid: Grid) -> Array:
    for axis in range(x.ndim):
        x = jnp.repeat(x, 2, axis)
    return x[tuple(map(slice, grid))]


def _coarsen(stencil: Stencil) -> Stencil:
    coarse: dict[Grid, Any] = collections.defaultdict(int)
    for move, band in stencil.items():
        for corner, part in _corners(band).items():
            coarse[tuple((c + d) // 2 for c, d in zip(corner, move, strict=True))] += part
    return dict(coarse)

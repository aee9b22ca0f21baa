"""Cholesky's method, together with the forward substitution that always follows it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import tree

_BY_ROWS = 256
"""Up to this order a loop is used. LAPACK is slow under `vmap`, and its threads go on spinning after a call, which
takes the cores from whatever follows."""
_UNROLLED = 4
"""Up to this order the rows are written out, and fuse into a few kernels."""


def factor(A: Array, B: Array) -> tuple[Array, Array]:
    """Lᵀ and L⁻¹B, where A = LLᵀ. The last entry of Lᵀ is NaN unless A is positive definite."""
    n = len(A)
    if n > _BY_ROWS:
        lower = jax.lax.linalg.cholesky(A, symmetrize_input=False)
        return lower.T, jax.scipy.linalg.solve_triangular(lower, B, lower=True)
    rows = jnp.hstack([A, B])

    def normalised(row: Array, j: Array | int) -> Array:
        return row * jax.lax.rsqrt(row[j])

    def next_row(j: Array, done: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(done, normalised(rows[j] - tree.matmul(done[:, j], done), j), j, 0)

    if 0 < n <= _UNROLLED:
        above: list[Array] = []
        for j in range(n):
            above.append(normalised(rows[j] - sum(row[j] * row for row in above), j))
        done = jnp.stack(above)
    else:
        done = jax.lax.fori_loop(np.uint32(0), np.uint32(n), next_row, jnp.zeros_like(rows))
    return jnp.triu(done[:, :n]), done[:, n:]

"""An orthonormal basis of some rows of a matrix, in a diagonal inner product whose weights may span 1e30."""

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import Node
from gdjax._core.tree import matmul


class Basis(Node):
    """`vectors` = `mixes` @ rows. Slots that are not in use hold zeros."""

    vectors: Array
    mixes: Array
    used: Array
    members: Array
    """Which rows it spans."""
    reach: Array
    """The largest entry of those rows in each column: the scale of that column's rounding errors."""

    @staticmethod
    def empty(rows: Array) -> "Basis":
        (m, n), k, dtype = rows.shape, min(rows.shape), rows.dtype
        zeros = jnp.zeros
        return Basis(zeros((k, n), dtype), zeros((k, m), dtype), zeros(k, bool), zeros(m, bool), zeros(n, dtype))

    def add(self, rows: Array, i: Array, weights: Array, passes: int) -> tuple["Basis", Array, Array, Array]:
        """The basis with row i, whether that row depends on the others, and its remainder and that one's mix.

        This is Gram–Schmidt, repeated. Between passes the entries that have cancelled to rounding are zeroed, or
        under a heavy weight their noise would drown all that is left under the light ones.
        """
        eps, reach = tree.eps(rows), jnp.maximum(self.reach, jnp.abs(rows[i]))

        def project_out(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            vector, mix, noise = state
            vector = jnp.where(jnp.abs(vector) <= 2 * noise * reach, 0, vector)
            along = matmul(self.vectors, weights * vector)
            mix = mix - matmul(along, self.mixes)
            return vector - matmul(along, self.vectors), mix, eps * jnp.sqrt(jnp.sum(mix**2))

        row = jnp.arange(len(rows)) == i
        start = rows[i], row.astype(rows.dtype), jnp.zeros((), rows.dtype)
        vector, mix, noise = jax.lax.fori_loop(0, passes, project_out, start)
        cancelled = jnp.abs(vector) <= 8 * noise * reach
        length = jnp.sqrt(jnp.sum(weights * vector * vector))
        dependent = jnp.all(cancelled | (weights == 0)) | jnp.all(self.used) | (length == 0)
        slot = jnp.argmin(self.used)
        scale = 1 / jnp.where(dependent, 1, length)
        grown = Basis(
            self.vectors.at[slot].set(jnp.where(dependent, self.vectors[slot], vector * scale)),
            self.mixes.at[slot].set(jnp.where(dependent, self.mixes[slot], mix * scale)),
            self.used | (jnp.arange(len(self.used)) == slot) & ~dependent,
            self.members | row & ~dependent,
            reach,
        )
        return grown, dependent, jnp.where(cancelled, 0, vector), jnp.where(jnp.abs(mix) <= 8 * noise, 0, mix)

    def without(self, i: Array) -> "Basis":
        """The basis without row i: a reflection leaves that row in one vector alone, which goes."""
        share = self.mixes[:, i]
        slot = jnp.arange(len(share)) == jnp.argmax(jnp.abs(share))
        share = share / jnp.sum(jnp.where(slot, share, 0))
        normal = share + slot * jnp.sqrt(jnp.sum(share**2))
        scaled = 2 * normal / jnp.sum(normal**2)

        def reflect(a: Array) -> Array:
            return jnp.where(slot[:, None], 0, a - scaled[:, None] * matmul(normal, a))

        others = jnp.arange(len(self.members)) != i
        mixes = jnp.where(others, reflect(self.mixes), 0)
        return Basis(reflect(self.vectors), mixes, self.used & ~slot, self.members & others, self.reach)

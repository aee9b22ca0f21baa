"""The one protocol through which objectives and linear solvers see a matrix, however it is stored."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import Node, static
from gdjax._core.noise import noise
from gdjax._core.tracing import Lifted


class Matrix(Node):
    """A real linear map. Products take a vector, or an array of columns."""

    @property
    def shape(self) -> tuple[int, int]:
        raise TypeError(f"{type(self).__name__} must define shape.")

    @property
    def size(self) -> int:
        """The number of stored entries, to which the cost of a product is proportional."""
        return sum(leaf.size for leaf in jax.tree.leaves(self) if leaf.dtype.kind == "f")

    @property
    def dtype(self) -> Any:
        return jax.tree.leaves(self)[0].dtype

    @property
    def full(self) -> bool:
        """Whether every entry is stored."""
        return False

    def dot(self, x: Array) -> Array:
        """Ax."""
        raise TypeError(f"{type(self).__name__} must define dot(self, x).")

    def tdot(self, y: Array) -> Array:
        """Aᵀy."""
        like = jax.ShapeDtypeStruct((self.shape[1], *y.shape[1:]), y.dtype)
        return jax.linear_transpose(self.dot, like)(y)[0]

    def diagonal(self) -> Array:
        raise TypeError(f"{type(self).__name__} must define diagonal(self).")

    def squares(self, axis: int) -> Array:
        """The sums of the squared entries along an axis."""
        squared = jax.tree.map(lambda leaf: leaf * leaf if leaf.dtype.kind == "f" else leaf, self)
        return (squared.dot if axis else squared.tdot)(jnp.ones(self.shape[axis], self.dtype))

    def dense(self) -> Array:
        return self.tdot(jnp.eye(self.shape[0], dtype=self.dtype)).T

    def gram(self, basis: Array | None = None) -> Array:
        """(AB)ᵀ(AB) for B = `basis` or the identity. AB is made a few columns at a time, to bound memory."""
        rows, n = self.shape
        basis = jnp.eye(n, dtype=self.dtype) if basis is None else basis
        width = max(1, self.size // (8 * rows), 2**20 // rows)
        if width >= n:
            image = self.dot(basis)
            return tree.matmul(image.T, image)
        groups = -(-n // width)
        columns = jnp.pad(basis, ((0, 0), (0, -n % groups))).reshape(n, groups, -1).swapaxes(0, 1)
        # AB is carried from one pass to the next, so it is stored. Otherwise XLA computes it once for each use,
        # with roundings that differ and do not cancel in Aᵀ(AB).
        blank = jnp.zeros((rows, columns.shape[2]), basis.dtype)
        columns = jnp.concatenate([columns, columns[:1]])
        products = jax.lax.scan(lambda image, group: (self.dot(group), self.tdot(image)), blank, columns)[1][1:]
        return tree.matmul(basis.T, products.swapaxes(0, 1).reshape(n, -1)[:, :n])

    @property
    def T(self) -> "Matrix":
        return Transposed(self)


class Dense(Matrix):
    array: Array

    full = True

    @property
    def shape(self) -> Any:
        return self.array.shape

    def dot(self, x: Array) -> Array:
        return tree.matmul(self.array, x)

    def tdot(self, y: Array) -> Array:
        return tree.matmul(y.T, self.array).T

    def diagonal(self) -> Array:
        return jnp.diagonal(self.array)

    def squares(self, axis: int) -> Array:
        return jnp.sum(self.array * self.array, axis)

    def dense(self) -> Array:
        return self.array

    def gram(self, basis: Array | None = None) -> Array:
        return tree.matmul(self.array.T, self.array) if basis is None else super().gram(basis)


class Transposed(Matrix):
    inner: Matrix

    @property
    def shape(self) -> Any:
        return self.inner.shape[::-1]

    @property
    def full(self) -> bool:
        return self.inner.full

    def dot(self, x: Array) -> Array:
        return self.inner.tdot(x)

    def tdot(self, y: Array) -> Array:
        return self.inner.dot(y)

    def diagonal(self) -> Array:
        return self.inner.diagonal()

    def squares(self, axis: int) -> Array:
        return self.inner.squares(1 - axis)

    def dense(self) -> Array:
        return self.inner.dense().T


class Operator(Matrix):
    """A symmetric matrix that is known by its products with vectors."""

    product: Lifted
    order: int = static()

    @property
    def shape(self) -> Any:
        return self.order, self.order

    @property
    def size(self) -> int:
        return self.order

    @property
    def dtype(self) -> Any:
        return self.product.output.dtype

    def dot(self, x: Array) -> Array:
        return self.product(x) if x.ndim == 1 else jax.vmap(self.product, 1, 1)(x)

    def tdot(self, y: Array) -> Array:
        return self.dot(y)

    def diagonal(self) -> Array:
        """One typical size for all entries, which makes a solve independent of the units of A."""
        size = tree.max_abs(self.dot(noise(self.order, self.dtype)))
        return jnp.full(self.order, jnp.where(size > 0, size, 1))

    def squares(self, axis: int) -> Array:
        return self.diagonal() ** 2

    @property
    def T(self) -> Matrix:
        return self


def per_row(v: Array, like: Array) -> Array:
    """A vector, shaped to scale the rows of `like`."""
    return v.reshape(-1, *[1] * (like.ndim - 1))


def power_of_two(size: Any) -> Array:
    """A power of two near `size`, or 1 for 0. Dividing by it rounds nothing."""
    limit = jnp.finfo(size.dtype).maxexp - 4
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(jnp.frexp(size)[1], -limit, limit))

"""NumPy matrices, used where they lie.

On a CPU, JAX shares a NumPy array's memory if that starts on a 64-byte boundary, and copies it otherwise. Few
arrays do, and for a large matrix the copy costs more than the solve.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import tree
from gdjax.objectives.matrix import Dense, Matrix, Transposed, per_row

_ALIGNMENT = 64
_LEAST_BYTES = 2**22
"""Smaller matrices are copied."""


class Scratch(np.ndarray):
    """An aligned array that belongs to the package, which may therefore overwrite it."""


class Borrowed(Matrix):
    """A row-major matrix seen from its first aligned entry, which is in column `skip`.

    Row i of `body` is the rest of row i and then the start of the next row. `edge` and `last` are copies of the
    first few columns and of the last row. `skip` is data, so one program serves every address.
    """

    body: Array
    edge: Array
    last: Array
    skip: Array

    full = True

    @property
    def shape(self) -> Any:
        return self.body.shape[0] + 1, self.body.shape[1]

    def dot(self, x: Array) -> Array:
        width = self.edge.shape[1]
        rest = jnp.roll(x.at[:width].set(0), -self.skip, 0)
        rows = tree.matmul(self.body, rest) + tree.matmul(self.edge, x[:width])
        return jnp.concatenate([rows, tree.matmul(self.last[None], x)])

    def tdot(self, y: Array) -> Array:
        columns = self._join(Dense(self.body).tdot(y[:-1]), Dense(self.edge).tdot(y[:-1]))
        return columns + per_row(self.last, y) * y[-1:]

    def diagonal(self) -> Array:
        i = jnp.arange(len(self.body))
        upper = self.body[i, i - self.skip].at[: self.edge.shape[1]].set(jnp.diagonal(self.edge))
        return jnp.concatenate([upper, self.last[-1:]])

    def squares(self, axis: int) -> Array:
        if axis == 0:
            return self._join(Dense(self.body).squares(0), Dense(self.edge).squares(0)) + self.last**2
        own = jnp.roll(jnp.arange(len(self.last)) >= self.edge.shape[1], -self.skip)
        # One row at a time, or XLA would copy the matrix to mask it.
        rows = jax.lax.map(lambda row: jnp.sum(own * row * row), self.body) + Dense(self.edge).squares(1)
        return jnp.concatenate([rows, jnp.sum(self.last**2, keepdims=True)])

    def dense(self) -> Array:
        upper = jnp.roll(self.body, self.skip, 1).at[:, : self.edge.shape[1]].set(self.edge)
        return jnp.concatenate([upper, self.last[None]])

    def _join(self, of_body: Array, of_edge: Array) -> Array:
        """One entry for each column of the matrix, from those for the columns of its two parts."""
        return jnp.roll(of_body, self.skip, 0).at[: len(of_edge)].set(of_edge)


def empty(shape: tuple[int, ...], dtype: Any, fortran: bool = False) -> np.ndarray:
    """An array that JAX takes without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape, order="F" if fortran else "C").view(Scratch)


def copy(array: np.ndarray, dtype: Any) -> Array:
    out = np.asarray(empty(array.shape, dtype))
    out[...] = array
    return jax.device_put(out)


def share(array: np.ndarray, dtype: Any) -> Matrix:
    """The array as a matrix that is valid while the array is left unchanged."""
    if array.flags.f_contiguous and not array.flags.c_contiguous and len(array) != array.shape[1]:
        return Transposed(share(array.T, dtype))
    fits = array.dtype == dtype and array.flags.aligned
    if fits and array.flags.c_contiguous and isinstance(array, Scratch):
        return Dense(jax.device_put(np.asarray(array)))
    width = _ALIGNMENT // array.itemsize
    if not (fits and array.flags.forc and array.nbytes >= _LEAST_BYTES and array.shape[1] >= 3 * width):
        return Dense(copy(array, dtype))
    if not array.flags.c_contiguous:
        return Transposed(share(array.T, dtype))
    array = np.asarray(array)
    rows, n = array.shape
    skip = -array.ctypes.data % _ALIGNMENT // array.itemsize
    body = array.reshape(-1)[skip : skip + (rows - 1) * n].reshape(rows - 1, n)
    return Borrowed(jax.device_put(body), copy(array[:-1, :width], dtype), *jax.device_put((array[-1], np.int32(skip))))

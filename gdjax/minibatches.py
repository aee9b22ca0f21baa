"""Data that a run visits a few rows at a time, in a new order each epoch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, frames, sharding, tree
from gdjax._core.node import Node, static
from gdjax._core.noise import mix
from gdjax._core.problem import Function, Objective, Point
from gdjax._core.tree import PyTree

_MOST_ROWS, _LARGEST_BATCH = 2**29, 2**22
"""Positions in an epoch are 32-bit integers."""
_SAMPLE = 16
"""The batches that a quick look at the data takes."""


class Minibatches(Node):
    """Batches of `size` rows. Pass it as `data=` to `gradient_descent`, which then calls `f(x, batch, *args)`.

    Each epoch uses every row once, in an order that depends only on `key` and the epoch. Where `size` does not
    divide the rows, the batch that ends one epoch begins the next.

    Args:
        arrays: an array or any pytree of arrays with the same number of rows. A batch has its structure.
        size: the rows in a batch.
        key: a JAX random key, or an integer seed.

    >>> data = Minibatches(jnp.arange(6), size=3, key=0)
    >>> sorted(data.batch(0).tolist() + data.batch(1).tolist())
    [0, 1, 2, 3, 4, 5]
    """

    arrays: PyTree
    seed: Array
    size: int = static()
    layouts: tuple[Any, ...] = static()
    """How each leaf of a batch is split among devices, or None."""

    def __init__(self, arrays: PyTree, *, size: int, key: Any) -> None:
        named = jax.tree.leaves_with_path(arrays, is_leaf=checks.is_number_list)
        frames.check_aligned({f"arrays{jax.tree_util.keystr(path)}": leaf for path, leaf in named})
        arrays = jax.tree.map_with_path(_column, arrays, is_leaf=checks.is_number_list)
        lengths = sorted({leaf.shape[0] for leaf in jax.tree.leaves(arrays)})
        if len(lengths) != 1:
            raise ValueError(f"`arrays` must hold arrays with one number of rows, but they have {lengths}.")
        size = checks.count("size", size, least=1)
        if size > lengths[0]:
            raise ValueError(f"`size` is {size}, but there are only {lengths[0]} rows. Use a smaller one.")
        if lengths[0] > _MOST_ROWS or size > _LARGEST_BATCH:
            raise ValueError("`arrays` may have up to 2**29 rows, and `size` may be up to 2**22. Split the data.")
        layouts = tuple(sharding.of_rows(leaf, size) for leaf in jax.tree.leaves(arrays))
        self._set(arrays=arrays, seed=_seed(key), size=size, layouts=layouts)

    @property
    def rows(self) -> int:
        return jax.tree.leaves(self.arrays)[0].shape[0]

    @property
    def example(self) -> PyTree:
        """The shapes and dtypes of a batch."""
        return self._map(lambda leaf, layout: sharding.stand_in(leaf, (self.size, *leaf.shape[1:]), layout))

    def batch(self, step: Any) -> PyTree:
        """The batch of step number `step` = 0, 1, ..."""
        return self.take(self.draw(step))

    def draw(self, step: Any) -> Array:
        """The numbers of its rows."""
        rows, size = self.rows, self.size
        # divmod(step·size, rows), though the product overflows: the remainder of a guess is exact modulo 2³².
        cycles, rest = jnp.divmod(jnp.asarray(step, "int32"), rows)
        guess = (rest.astype("float32") * np.float32(size / rows)).astype("int32")
        error, first = jnp.divmod(rest * size - guess * rows, rows)
        places = first + jnp.arange(size, dtype="int32")
        over = (places >= rows).astype("int32")
        return _shuffle(places - over * rows, rows, self.seed, cycles * size + guess + error + over)

    def take(self, index: Array) -> PyTree:
        options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return self._map(lambda leaf, layout: sharding.lay_out(leaf.at[index].get(**options), layout))

    def _map(self, fn: Callable[[Array, Any], Any]) -> PyTree:
        leaves, structure = jax.tree.flatten(self.arrays)
        return jax.tree.unflatten(structure, map(fn, leaves, self.layouts))


class Batched(Objective):
    """f(x, batch), and as a function of x alone its mean over all the rows, taken a batch at a time."""

    function: Function
    data: Minibatches
    most: int | None = static(default=None)
    """If not None, the mean is over this many batches at most."""

    def draw(self, step: Any) -> Array:
        return self.data.draw(step)

    def on(self, rows: Array) -> Objective:
        return self.function.replace(inputs=(self.data.take(rows),))

    def sample(self) -> Objective:
        return self.replace(most=_SAMPLE)

    @property
    def period(self) -> int:
        return math.ceil(self.data.rows / self.data.size)

    def evaluate(self, x: PyTree) -> Point:
        size, whole = self.data.size, self.data.rows // self.data.size
        stride, rest = whole, self.data.rows % size
        if self.most is not None and whole >= self.most:
            whole, rest = self.most, 0
        # f takes full batches only, so the rows left over are repeated to fill one. The first few then count
        # once too often, which a batch of just those takes back, and so on, as in Euclid's algorithm.
        lengths, weights, weight = [size], [1.0], 1.0
        while rest:
            weight /= size // rest
            lengths.append(rest)
            weights.append(weight)
            rest, weight = size % rest, -weight
        dtype = tree.real_dtype(x)

        def one(i: Array) -> tuple[Point, Array]:
            kind = jnp.maximum(i - whole + 1, 0)
            places = jnp.arange(size, dtype="int32")
            # Each full batch spans the data, which may be sorted.
            rows = jnp.where(kind == 0, places * stride + i, stride * size + places % jnp.array(lengths, "int32")[kind])
            point = self.on(rows).evaluate(x)
            # An f that needs distinct rows has no value on repeated ones.
            usable = (kind == 0) | jnp.isfinite(point.value)
            return point._replace(x=None), jnp.where(usable, jnp.array(weights, dtype)[kind], 0)

        def include(i: Array, carry: tuple[Point, Array]) -> tuple[Point, Array]:
            point, weight = one(jnp.int32(i))
            total = carry[1] + weight

            def blend(mean: Array, term: Array) -> Array:
                if not jnp.issubdtype(term.dtype, jnp.inexact):
                    return jnp.where(i == 0, term, mean)
                return jnp.where(weight == 0, mean, mean + (weight / total).astype(mean.dtype) * (term - mean))

            return jax.tree.map(blend, carry[0], point), total

        shapes = jax.eval_shape(one, jnp.int32(0))[0]
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        zeros = jax.tree.map(lambda leaf: tree.widen(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf, zeros)
        body = jax.checkpoint(include, prevent_cse=False)
        mean = jax.lax.fori_loop(0, whole + len(lengths) - 1, body, (zeros, jnp.zeros((), dtype)))[0]
        return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), mean, shapes)._replace(x=x)


@functools.partial(jax.jit, static_argnums=1)
def _shuffle(places: Array, rows: int, seed: Array, epoch: Array) -> Array:
    """A keyed bijection of 0 .. rows − 1, entry by entry: no sort, no stored order and no state.

    Each round rotates the range, then scrambles its first and its last 2ᵏ numbers, which overlap.
    """
    bits = rows.bit_length() - 1
    n, mask = np.uint32(rows), np.uint32(2**bits - 1)

    def scramble(i: Array, key: Array) -> Array:
        j = (i ^ key) * ((key >> 11) | 1) & mask
        j = (j ^ (j >> (bits + 1) // 2)) * np.uint32(0x9E3779B1) + (key >> 19) & mask
        return jnp.where(i <= mask, j ^ (j >> (bits + 1) // 2), i)

    i, key = places.astype("uint32"), mix(epoch.astype("uint32") ^ seed[0])
    for _ in range(3):
        key = mix(key + seed[1])
        i += key % n
        i = scramble(jnp.where(i >= n, i - n, i), key := mix(key + 1))
        i = scramble(n - 1 - i, mix(key + 1))
    return i.astype("int32")


def _column(path: Any, leaf: Any) -> Array:
    name = f"arrays{jax.tree_util.keystr(path)}"
    array = frames.as_array(name, leaf)
    if array.ndim == 0 or (isinstance(array, np.ndarray) and array.dtype.kind in "OSUMm"):
        raise TypeError(
            f"`{name}` must be a dense array of numbers with a row for each example, "
            f"but got {checks.describe(leaf)}. Pass what all batches share in `args`."
        )
    held = jax.dtypes.canonicalize_dtype(array.dtype) if isinstance(array, np.ndarray) else array.dtype
    if held != array.dtype and held.kind in "iu" and np.any(array.astype(held) != array):
        raise ValueError(f"`{name}` has integers that overflow {held}. Convert them to floats, or enable x64.")
    return jnp.asarray(array)


def _seed(key: Any) -> Array:
    dtype, shape = getattr(key, "dtype", np.dtype(type(key))), jnp.shape(key) if hasattr(key, "shape") else ()
    if shape == () and jnp.issubdtype(dtype, jnp.integer):
        key = jax.random.key(key)
    elif shape != (() if jnp.issubdtype(dtype, jax.dtypes.prng_key) else (2,)) or dtype in (object, float, str, bool):
        raise TypeError(
            f"`key` must be one key, such as jax.random.key(0), or an integer, but got {checks.describe(key)}."
        )
    return jax.random.bits(key, (2,), "uint32")

"""Vector arithmetic on pytrees. It keeps dtypes, and treats a complex number as two real ones."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

PyTree = Any


def real_dtype(x: PyTree) -> Any:
    """The real dtype that sums over x are taken in: that of its widest leaf, and at least float32."""
    dtypes = [jnp.finfo(jnp.result_type(leaf)).dtype for leaf in jax.tree.leaves(x)]
    return max([jnp.dtype("float32"), *dtypes], key=lambda dtype: dtype.itemsize)


def eps(x: PyTree) -> float:
    """The machine epsilon of the coarsest leaf."""
    return max(float(jnp.finfo(jnp.result_type(leaf)).eps) for leaf in jax.tree.leaves(x))


def size(x: PyTree) -> int:
    return sum(jnp.size(leaf) for leaf in jax.tree.leaves(x))


def widen(x: PyTree) -> PyTree:
    """Half-precision leaves as float32, in which small steps and long sums survive."""
    return jax.tree.map(lambda leaf: leaf.astype("float32") if leaf.dtype.itemsize < 4 else leaf, x)


def promote(x: PyTree) -> PyTree:
    """x with all its leaves at the precision of the widest, and at least float32."""
    real = real_dtype(x)
    return jax.tree.map(lambda v: v.astype(jnp.promote_types(real, "complex64") if jnp.iscomplexobj(v) else real), x)


def cast_like(x: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, model: jnp.asarray(leaf, model.dtype), x, like)


def zeros_like(x: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, x)


def add(x: PyTree, y: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, x, y)


def sub(x: PyTree, y: PyTree) -> PyTree:
    return jax.tree.map(jnp.subtract, x, y)


def scale(a: ArrayLike, x: PyTree) -> PyTree:
    """a·x for a real scalar a, in the dtypes of x."""
    return jax.tree.map(lambda leaf: jnp.asarray(a, leaf.dtype) * leaf, x)


def add_scaled(x: PyTree, a: ArrayLike, y: PyTree) -> PyTree:
    """x + a·y for a real scalar a."""
    return add(x, scale(a, y))


def total(x: PyTree) -> Array:
    """The sum of all entries of a real pytree."""
    dtype = real_dtype(x)
    return functools.reduce(jnp.add, [jnp.sum(leaf, dtype=dtype) for leaf in jax.tree.leaves(x)])


def dot(x: PyTree, y: PyTree) -> Array:
    # A product and a sum, since `vdot` is imprecise on accelerators and fails on sharded axes.
    return total(jax.tree.map(lambda u, v: jnp.real(jnp.conj(u) * v), widen(x), widen(y)))


def inner(u: Array, v: Array) -> Array:
    """`dot` of two real arrays on Auto axes. For long vectors a product and a sum would take three kernels."""
    return matmul(u, v) if u.ndim == 1 and u.size > 32 else jnp.sum(u * v)


def abs_dot(x: PyTree, y: PyTree) -> Array:
    """Σ|xᵢ||yᵢ|, the scale of the rounding error of a dot product."""
    return dot(jax.tree.map(jnp.abs, x), jax.tree.map(jnp.abs, y))


def max_abs(x: PyTree) -> Array:
    dtype = real_dtype(x)
    largest = [jnp.max(jnp.abs(leaf), initial=0).astype(dtype) for leaf in jax.tree.leaves(x)]
    return functools.reduce(jnp.maximum, largest)


def norm(x: PyTree) -> Array:
    """The Euclidean norm, free of overflow and underflow, with derivative 0 at 0."""
    largest = jax.lax.stop_gradient(max_abs(x))
    limit = 1 / jnp.finfo(largest.dtype).tiny  # the reciprocal of anything larger is flushed to 0
    unit = jnp.where(largest > 0, jnp.minimum(largest, limit), 1)
    scaled = where(unit > 0, scale(1 / unit, widen(x)), x)  # The choice keeps XLA from squaring a constant x first.
    squares = dot(scaled, scaled)
    return jnp.where(squares == 0, 0, unit * jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def all_finite(x: PyTree) -> Array:
    flags = [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(x)]
    return functools.reduce(jnp.logical_and, flags, jnp.array(True))


def where(condition: ArrayLike, x: PyTree, y: PyTree) -> PyTree:
    """x if the scalar condition holds, else y. Leaves that the two share cost nothing."""
    return jax.tree.map(lambda u, v: u if u is v else jnp.where(condition, u, v), x, y)


def ratio(a: Any, b: Array) -> Array:
    """a/b, or 0 where b is 0, with a finite derivative."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def named(x: PyTree) -> dict[str, Any]:
    """The leaves by their paths, in order."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(x)}


@jax.jit
def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """a @ b at full precision. GPUs and TPUs must be asked for it. A CPU has no other, and asking can slow it."""
    full, plain = (functools.partial(jnp.matmul, precision=precision) for precision in ("highest", "default"))
    return jax.lax.platform_dependent(a, b, cpu=plain, default=full)

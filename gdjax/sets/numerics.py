"""Small pieces of arithmetic that the sets and penalties share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.tree import PyTree


def nan_unless(ok: Any, x: PyTree) -> PyTree:
    """x, or NaN with NaN derivatives. A product, so that x comes back bit for bit."""
    if ok is True:
        return x
    return jax.tree.map(lambda leaf: leaf * jnp.where(ok, 1, jnp.nan).astype(leaf.dtype), x)


def times(a: Any, b: Any) -> Array:
    """a·b, with 0·∞ = 0."""
    zero = (a == 0) & jnp.isinf(b) | (b == 0) & jnp.isinf(a)
    return jnp.where(zero, 0, a) * jnp.where(zero, 0, b)


def clip(x: Array, lower: Any, upper: Any) -> Array:
    """As `jnp.clip`, with derivative 1 on the bounds, unless they coincide."""
    return jnp.where((x < lower) | (lower == upper) & (x == x), lower, jnp.where(x > upper, upper, x))


def larger(a: Array, b: Any) -> Array:
    """The maximum, whose derivative at a tie is not split."""
    return jnp.where(a >= b, a, b)


def sign(x: Array) -> Array:
    """x/|x|, and 1 at 0."""
    if not jnp.iscomplexobj(x):
        return jnp.where(x < 0, -1, 1).astype(x.dtype)
    safe = jnp.where(x == 0, 1, x)
    return safe / jnp.abs(safe)


def shrink(x: Array, amount: Any) -> Array:
    """Soft thresholding: x moved towards 0 by `amount`, and no farther."""
    return jnp.where((jnp.abs(x) <= amount) & (amount > 0), 0, x - amount * sign(x))


def least(x: PyTree) -> Array:
    return functools.reduce(jnp.minimum, [jnp.min(leaf, initial=jnp.inf) for leaf in jax.tree.leaves(x)])


def most(x: PyTree) -> Array:
    return functools.reduce(jnp.maximum, [jnp.max(leaf, initial=-jnp.inf) for leaf in jax.tree.leaves(x)])


def quotient(a: Array, b: Array) -> Array:
    """a/b, whose derivative does not square b."""
    unit = jax.lax.stop_gradient(b)
    return with_derivative(a / b, (a / unit) * jnp.reciprocal(b / unit))


def probe_length(v: PyTree, distance: Array) -> Array:
    """The t at which t·v is this long, or 1 where there is none."""
    t = distance / tree.norm(v)
    return jnp.where((t > 0) & (t < jnp.inf), t, 1)


def centred(step: PyTree) -> PyTree:
    """The same metric, scaled to lie around 1, where its products stay in range."""
    fixed = jax.lax.stop_gradient(step)
    middle = jnp.sqrt(least(fixed)) * jnp.sqrt(most(fixed))
    return jax.tree.map(lambda s: s * (1 / middle).astype(s.dtype), step)


@jax.custom_jvp
def with_derivative(value: PyTree, formula: PyTree) -> PyTree:
    """`value`, with the derivatives of `formula`, which equals it but for rounding."""
    return value


@with_derivative.defjvp
def _formula_jvp(primals: Any, tangents: Any) -> Any:
    return with_derivative(*primals), tangents[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_root(equation: Callable[[Array, PyTree], Array], root: Array, given: PyTree) -> Array:
    """`root`, with all the derivatives by `given` that the scalar equation(root, given) = 0 implies."""
    return root


@as_root.defjvp
def _root_jvp(equation: Any, primals: Any, tangents: Any) -> Any:
    root, given = as_root(equation, *primals), primals[1]
    _, slope = jax.jvp(lambda r: equation(r, given), (root,), (jnp.ones_like(root),))
    _, change = jax.jvp(lambda g: equation(root, g), (given,), (tangents[1],))
    return root, change * jnp.where(slope == 0, 0, -1 / jnp.where(slope == 0, 1, slope))

"""Sums of squares that neither overflow nor underflow, and cost one pass unless the numbers are extreme."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.tree import PyTree
from gdjax.sets import numerics

_State = tuple[Array, Array, PyTree, Array]


def dot(x: PyTree, y: PyTree) -> Array:
    """`tree.dot` on Auto axes, in one kernel for each long real vector."""

    def of_leaves(u: Array, v: Array) -> Array:
        return tree.inner(u, v) if u.ndim == 1 and u.dtype.kind == v.dtype.kind == "f" else tree.dot(u, v)

    return tree.total(jax.tree.map(of_leaves, x, y))


def is_short(x: PyTree) -> bool:
    """Whether one more pass over x costs next to nothing."""
    return tree.size(x) <= 4096


def _far(like: Array) -> float:
    """A power of two whose cube spans the dtype."""
    return 2.0 ** (jnp.finfo(like.dtype).maxexp * 5 // 16)


def is_moderate(squares: Array) -> Array:
    return (squares >= 1 / _far(squares)) & (squares <= _far(squares))


def is_last(scale: Array) -> Array:
    """Whether there is no further scale to try."""
    return (scale >= _far(scale) ** 3) | (scale <= _far(scale) ** -3)


def until_moderate(
    v: PyTree, attempt: Callable[[Array, PyTree, PyTree], tuple[Array, PyTree]], carry: PyTree, passes: int
) -> tuple[Array, Array, PyTree]:
    """Repeat `squares, carry = attempt(scale, scale·v, carry)` until the squares have been moderate `passes` times.

    The scale starts at 1. Returns the last scale, squares and carry, which have no derivatives.
    """
    v = jax.lax.stop_gradient(v)

    def once(state: _State) -> _State:
        scale, squares, carry, left = state
        scale = jnp.where(is_moderate(squares), scale, scale * jnp.where(squares < 1, _far(scale), 1 / _far(scale)))
        scaled = jax.lax.optimization_barrier(tree.scale(scale, v))  # or XLA may square a constant v first
        squares, carry = attempt(scale, scaled, carry)
        left = jnp.where(is_moderate(squares), left - 1, jnp.where(is_last(scale), 0, left))
        return scale, squares, carry, left

    one = jnp.ones((), tree.real_dtype(v))
    state = one, one, carry, jnp.int32(passes)
    # Outside the loop, the first pass need not scale or copy a long vector.
    return jax.lax.while_loop(lambda state: state[3] > 0, once, state if is_short(v) else once(state))[:3]


def norm(x: PyTree) -> Array:
    """`tree.norm` on Auto axes."""
    scale, squares, _ = until_moderate(x, lambda scale, scaled, _: (dot(scaled, scaled), None), None, 1)
    return numerics.with_derivative(jnp.sqrt(squares) / scale, tree.norm(x))

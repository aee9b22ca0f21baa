"""Sums of squares that neither overflow nor underflow, and cost one pass unless the numbers are extreme."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.tree import PyTree
from gdjax.sets import numerics

_State = tuple[Array, PyTree, Array, PyTree, Array]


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


def until_moderate(
    v: PyTree, attempt: Callable[[Array, PyTree, Array, PyTree], tuple[Array, PyTree]], carry: PyTree, passes: int
) -> tuple[Array, Array, PyTree]:
    """Repeat `squares, carry = attempt(scale, scale·v, last, carry)` until the squares were moderate `passes` times.

    The scale starts at 1, and `last` says that no other will be tried. Returns the last scale, squares and carry,
    which have no derivatives. The leaves of v have one precision.
    """
    v, short = jax.lax.stop_gradient(v), is_short(v)

    def once(state: _State) -> _State:
        scale, scaled, _, carry, left = state
        if not short:
            scaled = jax.lax.optimization_barrier(tree.scale(scale, v))  # or XLA may square a constant v first
        squares, carry = attempt(scale, scaled, left == 1, carry)
        far, moderate = _far(scale), is_moderate(squares)
        scale = jnp.where(moderate, scale, jnp.clip(scale * jnp.where(squares < 1, far, 1 / far), far**-3, far**3))
        return scale, tree.scale(scale, v) if short else None, squares, carry, left - jnp.where(moderate, 4, 1)

    one = jnp.ones_like(dot(v, v))
    state = one, v if short else None, one, carry, jnp.full_like(one, 4 * passes, "int32")
    # A long vector is not carried, and takes its first pass outside the loop, so that it is never copied.
    scale, _, squares, carry, _ = jax.lax.while_loop(lambda state: state[4] > 0, once, state if short else once(state))
    return scale, squares, carry


def norm(x: PyTree) -> Array:
    """`tree.norm` on Auto axes."""
    scale, squares, _ = until_moderate(tree.promote(x), lambda _, v, *__: (dot(v, v), None), None, 1)
    return numerics.with_derivative(jnp.sqrt(squares) / scale, tree.norm(x))

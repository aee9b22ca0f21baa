"""Sums of squares that neither overflow nor underflow, and cost one pass unless the numbers are extreme."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.tree import PyTree
from gdjax.sets import numerics

Attempt = Callable[[Array, PyTree, Any, Array, PyTree], tuple[Array, Array, PyTree]]
_State = tuple[Array, PyTree, PyTree]


def dots(x: PyTree, *others: PyTree) -> list[Array]:
    """`tree.dot` of x with each of the others, on Auto axes. Short vectors share one kernel."""
    if any(map(jnp.iscomplexobj, jax.tree.leaves(x))):
        return [tree.dot(x, y) for y in others]
    if len(others) > 1 and is_short(x):
        parts = jax.tree.map(lambda u, *v: tree.matmul(jnp.stack(v).reshape(len(v), u.size), u.ravel()), x, *others)
        return list(functools.reduce(jnp.add, jax.tree.leaves(parts)))
    return [tree.total(jax.tree.map(tree.inner, x, y)) for y in others]


def is_short(x: PyTree) -> bool:
    """Whether one more pass over x costs next to nothing."""
    return tree.size(x) <= 4096


def _far(like: Array) -> float:
    """A power of two whose cube spans the dtype."""
    return 2.0 ** (jnp.finfo(like.dtype).maxexp * 5 // 16)


def is_moderate(squares: Array) -> Array:
    return (squares >= 1 / _far(squares)) & (squares <= _far(squares))


def until_moderate(
    v: PyTree, attempt: Attempt, carry: PyTree, passes: int, flag: bool = False
) -> tuple[Array, Array, Array, PyTree]:
    """Repeat an attempt on v, scaled anew each time, until its squares were moderate `passes` times.

    The call is `squares, flag, carry = attempt(scale, scale·v, last, flag, carry)`. The scale starts at 1, and `last`
    says that no other will be tried. Returns the last scale, squares, flag and carry, which have no derivatives.
    The leaves of v have one precision.
    """
    v, short = jax.lax.stop_gradient(v), is_short(v)

    def once(state: _State) -> _State:
        (scale, _, flag, left), scaled, carry = state
        if not short:
            scaled = jax.lax.optimization_barrier(tree.scale(scale, v))  # or XLA may square a constant v first
        squares, flag, carry = attempt(scale, scaled, left == 1, flag > 0, carry)
        far, moderate = _far(scale), is_moderate(squares)
        scale = jnp.where(moderate, scale, jnp.clip(scale * jnp.where(squares < 1, far, 1 / far), far**-3, far**3))
        # As one array the numbers take one kernel.
        numbers = jnp.stack([scale, squares, flag.astype(scale.dtype), left - jnp.where(moderate, 4, 1)])
        return numbers, tree.scale(numbers[0], v) if short else None, carry

    state = jnp.array([1, 1, flag, 4 * passes], tree.real_dtype(v)), v if short else None, carry
    # A long vector is not carried, and takes its first pass outside the loop, so that it is never copied.
    numbers, _, carry = jax.lax.while_loop(lambda state: state[0][3] > 0, once, state if short else once(state))
    return numbers[0], numbers[1], numbers[2] > 0, carry


def norm(x: PyTree) -> Array:
    """`tree.norm` on Auto axes."""

    def attempt(scale: Array, v: PyTree, last: Array, flag: Array, carry: None) -> tuple[Array, Array, None]:
        return dots(v, v)[0], flag, carry

    scale, squares, *_ = until_moderate(tree.promote(x), attempt, None, 1)
    return numerics.with_derivative(jnp.sqrt(squares) / scale, tree.norm(x))

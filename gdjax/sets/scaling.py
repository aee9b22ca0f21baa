"""Sums of squares that neither overflow nor underflow, and cost one pass unless the numbers are extreme."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import tree
from gdjax._core.tree import PyTree

TRIES = 4
"""So many scales, each from `rescale`, span the dtype."""

Pass = Callable[[PyTree, Any, PyTree, PyTree, bool], tuple[list[Array], PyTree]]


def dots(x: PyTree, *others: PyTree, stack: bool = False) -> list[Array]:
    """`tree.dot` of x with each of the others, on Auto axes. Stacked, they share a kernel but are copied."""
    if any(map(jnp.iscomplexobj, jax.tree.leaves(x))):
        return [tree.dot(x, y) for y in others]
    if stack:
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


def rescale(scale: Array, squares: Array) -> Array:
    """The next power of two to try, if `scale` gave these squares. It brings moderate ones near 1."""
    far = _far(scale)
    factor = jax.lax.reduce_precision(jax.lax.rsqrt(squares), jnp.finfo(scale.dtype).nexp, mantissa_bits=0)
    return jnp.clip(scale * jnp.clip(factor, 1 / far, far), far**-3, far**3)


def repeat(once: Pass, given: PyTree, numbers: list[float], v: PyTree, carry: PyTree) -> tuple[Any, PyTree, PyTree]:
    """Repeat `numbers, carry = once(given, numbers, scale·v, carry, light)` and return numbers, scale·v and carry.

    The first number ends the loop once it is not positive, and the second is the scale. `light` says that kernels
    cost more than passes over v, which holds for a short v but not for a batch of them under `vmap`. Nothing has a
    derivative. The leaves of v have one precision.
    """

    def run(alone: bool, given: PyTree, v: PyTree, carry: PyTree) -> tuple[Any, PyTree, PyTree]:
        light = alone and is_short(v)
        # As one array the numbers take one kernel. Apart, those that all lanes share are computed once.
        pack: Any = jnp.stack if alone else list

        def body(state: tuple[Any, PyTree, PyTree]) -> tuple[Any, PyTree, PyTree]:
            numbers, scaled, carry = state
            if not light:
                scaled = jax.lax.optimization_barrier(tree.scale(numbers[1], v))  # or XLA may square a constant v first
            numbers, carry = once(given, numbers, scaled, carry, light)
            numbers = jax.lax.optimization_barrier(pack(numbers))  # or each user of the scale computes it again
            return numbers, tree.scale(numbers[1], v) if light else None, carry

        # Under `shard_map`, the state must vary from the start over all the devices that an input varies over.
        dtype = tree.real_dtype(v)
        one = math.prod(jnp.ones_like(leaf, dtype, shape=()) for leaf in jax.tree.leaves((given, v, carry)))
        state = tree.scale(one, (pack(list(np.array(numbers, dtype))), v if light else None, carry))
        # Much data is not carried, and takes its first pass outside the loop, so that it is never copied.
        found, scaled, carry = jax.lax.while_loop(lambda s: s[0][0] > 0, body, state if light else body(state))
        return list(found), scaled if light else tree.scale(found[1], v), carry

    call = jax.custom_batching.custom_vmap(functools.partial(run, True))

    @call.def_vmap
    def rule(lanes: int, batched: list[PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
        axes = jax.tree.map(lambda varies: 0 if varies else None, batched)
        results = jax.vmap(functools.partial(run, False), tuple(axes))(*args)
        return results, jax.tree.map(lambda _: True, results)

    return call(*jax.lax.stop_gradient((given, v, carry)))


def resized(x: PyTree, factor: Callable[[PyTree, Array], Array], given: PyTree) -> tuple[Array, PyTree]:
    """‖x‖ and factor(given, ‖x‖)·x, on Auto axes. Only the norm has a derivative.

    The last pass takes the factor as its scale, so the loop's scaled vector is the answer.
    """

    def once(given: PyTree, numbers: Any, v: PyTree, carry: None, light: bool) -> tuple[list[Array], None]:
        (tries, scale, _), (squares,) = numbers, dots(v, v)
        length, done = jnp.sqrt(squares) / scale, is_moderate(squares) | (tries == 1)
        scale = jnp.where(done, factor(given, length), rescale(scale, squares))
        return [jnp.where(done, 0, tries - 1), scale, length], None

    (_, _, length), scaled, _ = repeat(once, given, [TRIES, 1, 0], tree.promote(x), None)
    return _as_norm(length, tree.promote(x)), tree.cast_like(scaled, x)


def norm(x: PyTree) -> Array:
    """`tree.norm` on Auto axes."""
    return resized(x, lambda _, length: jnp.ones_like(length), None)[0]


@jax.custom_jvp
def _as_norm(length: Array, x: PyTree) -> Array:
    """`length`, with the derivatives of ‖x‖. They are 0 at 0."""
    return length


@_as_norm.defjvp
def _norm_jvp(primals: Any, tangents: Any) -> Any:
    length, x = _as_norm(*primals), primals[1]
    # With a fixed unit, a second derivative does not square the length. Its reciprocal must not be flushed to 0.
    unit = tree.ratio(1, jnp.minimum(jax.lax.stop_gradient(length), 1 / jnp.finfo(length.dtype).tiny))
    return length, tree.dot(tree.scale(tree.ratio(1, unit * length), tree.scale(unit, x)), tangents[1])

"""The projection on one linear equation or inequality, with a row of any scale."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._core import tree
from gdjax._core.tree import PyTree
from gdjax.sets import numerics, scaling

_TINY = 170
"""JAX hands a program of 1,000 operations to another thread, which costs more than a projection of this size.
A pass with one product counts about 5n of them, and one with two 8n."""
_MOVE = 1 + scaling.TRIES
"""A move uses up so much of the loop's count, and a pass that only measures the row uses 1. Measuring thus never
costs a move, unless no scale suits the row. Then the count runs down to 1."""


def nearest(a: list[Any], b: Any, equal: bool, x: PyTree, step: PyTree | None) -> PyTree:
    """x − (a·x − b)·step·a / (a·step·a), unless x satisfies the inequality. `a` has an entry for each leaf."""
    leaves, structure = jax.tree.flatten(tree.promote(x))
    weights = None if step is None else tree.cast_like(jax.tree.leaves(numerics.centred(step)), leaves)
    a, b = tree.cast_like(a, leaves), jnp.asarray(b, tree.real_dtype(x))
    # A point from far away lands only as near as its own rounding, which further moves repair.
    moves = 4 if step is not None else 2 if scaling.is_short(x) else 1
    found, _, point = scaling.repeat(partial(_approach, equal), (b, weights), [_MOVE * moves, 1, 0, 0], a, leaves)
    _, scale, unit, distance = found

    # The same as a formula, for its derivatives. Its sums are known, since the row has length 1.
    row = tree.scale(scale * unit, a)
    move = _weigh(row, weights)
    excess = numerics.with_derivative(distance, tree.dot(row, leaves) - scale * unit * b)
    squares = numerics.with_derivative(jnp.ones_like(unit), tree.dot(row, move))
    formula = tree.add_scaled(leaves, jnp.where(equal | (distance != 0), -excess, 0) / squares, move)
    formula = numerics.nan_unless(jnp.isfinite(distance), formula)
    return jax.tree.unflatten(structure, numerics.with_derivative(point, formula))


def _approach(equal: bool, given: PyTree, numbers: Any, row: PyTree, x: PyTree, light: bool) -> tuple[Any, PyTree]:
    """Measure the row, and move x along it. `unit` brings the row to length 1, and is 0 until its scale is right."""
    (b, weights), (left, scale, unit, travelled) = given, numbers
    move, in_turn = _weigh(row, weights), light and tree.size(x) <= _TINY
    if in_turn:  # one product, which measures the row or, once an earlier pass has done that, x
        either = jax.tree.map(lambda *both: jnp.stack(both)[(unit > 0).astype("uint8")], move, x)
        squares = height = scaling.dots(row, either)[0]
    else:
        squares, height = scaling.dots(row, move, x, stack=light)
    measured = jnp.where(scaling.is_moderate(squares), jax.lax.rsqrt(squares), 0)
    unit = unit if in_turn else measured
    ready, excess = unit > 0, height - scale * b
    # A row that is 0 at every scale holds everywhere or nowhere.
    empty = (left == 1) & ~ready & ~((squares == 0) & (b == 0 if equal else b >= 0))
    distance = jnp.where(ready & (equal | (travelled > 0) | ~(excess <= 0)), excess * unit, 0)
    distance = jnp.where(empty | jnp.isinf(distance), jnp.nan, distance)
    # Unless a pass has brought the row near length 1, distance·unit may be out of range.
    x = tree.add_scaled(x, -distance * unit, move) if in_turn else tree.add_scaled(x, -distance, tree.scale(unit, move))
    following = jnp.where(ready, scale, scaling.rescale(scale, squares))
    unit = jnp.where(ready, unit, measured * (scale / following))
    return [left - jnp.where(ready, _MOVE, 1), following, unit, travelled + distance], x


def _weigh(row: PyTree, weights: PyTree | None) -> PyTree:
    return row if weights is None else jax.tree.map(jnp.multiply, row, weights)

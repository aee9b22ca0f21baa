"""Under `vmap`, a loop runs until its slowest lane ends. On a CPU it pays to run the lanes in groups."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import sharding
from gdjax._core.result import Result
from gdjax._core.tree import PyTree

_ENTRIES = 2**12
"""A group's arrays have about this many entries, so that they stay in the cache."""
_LEAST = 64
_UNLIMITED = np.int32(2**31 - 1)


def in_groups(solve: Callable[[PyTree, int, Any], Result], inputs: PyTree, width: int) -> Result:
    """`solve(inputs, lanes, limit)` with no limit on its steps. It has no derivative.

    `width` is the size of the largest array that one lane makes.
    """
    group = max(_LEAST, _ENTRIES // width)
    treedef = jax.tree.structure(inputs)
    call = jax.custom_batching.custom_vmap(lambda leaves: solve(jax.tree.unflatten(treedef, leaves), 1, _UNLIMITED))

    @call.def_vmap
    def rule(lanes: int, batched: list[list[bool]], leaves: list[Any]) -> tuple[Result, Result]:
        varying = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if batched[0][i]}

        whole = lanes <= 2 * group or jax.default_backend() != "cpu" or sharding.is_spread(leaves)

        def one(own: dict[int, Any], limit: Any) -> Result:
            inputs = jax.tree.unflatten(treedef, [own.get(i, leaf) for i, leaf in enumerate(leaves)])
            return solve(inputs, max(lanes, 1) if whole else group, limit)

        together = jax.jit(jax.vmap(one, (0, None)))
        if whole:
            results = together(varying, _UNLIMITED)
        else:
            results = _queue(lambda rows, limit: together(_at(varying, rows), limit), lanes, group)
        return results, jax.tree.map(lambda _: True, results)

    return call(jax.tree.leaves(inputs))


def _queue(solve: Callable[[Array, Any], Result], lanes: int, group: int) -> Result:
    """A lane that takes far more steps than those before it is cut short, and starts anew among others like it."""

    def next_group(carry: tuple[Array, Array, Array, Array, Result]) -> tuple[Array, Array, Array, Array, Result]:
        queue, head, end, limit, results = carry
        first_try = head < lanes
        places = head + jnp.arange(group, dtype="int32")
        last = jnp.where(first_try, lanes, end) - 1
        rows = queue[jnp.minimum(places, last)]  # The last group is filled up with copies of its last lane.
        limit = jnp.where(first_try, limit, _UNLIMITED)
        new = solve(rows, limit)
        cut = (new.steps >= limit) & (places <= last)
        queue = queue.at[jnp.where(cut, end - 1 + jnp.cumsum(cut), len(queue))].set(rows, mode="drop")
        results = jax.tree.map(lambda column, part: column.at[rows].set(part), results, new)
        usual = jnp.minimum(jnp.mean(new.steps.astype("float32")), 2**29).astype("int32")
        return queue, jnp.minimum(places[-1], last) + 1, end + cut.sum(dtype="int32"), 8 + 2 * usual, results

    queue = jnp.arange(2 * lanes, dtype="int32")
    shapes = jax.eval_shape(solve, queue[:group], _UNLIMITED)
    blank = jax.tree.map(lambda leaf: jnp.zeros((lanes, *leaf.shape[1:]), leaf.dtype), shapes)
    start = queue, jnp.int32(0), jnp.int32(lanes), jnp.asarray(_UNLIMITED), blank
    return jax.lax.while_loop(lambda carry: carry[1] < carry[2], next_group, start)[-1]


def _at(arrays: PyTree, rows: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], arrays)

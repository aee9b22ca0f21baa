"""Under `vmap`, a loop runs until its slowest lane ends. On a CPU it pays to run the lanes in groups."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import programs, sharding
from gdjax._core.result import Result
from gdjax._core.tree import PyTree

_ENTRIES = 2**12
"""A group's arrays have about this many entries, so that they stay in the cache."""
_LEAST = 64
_UNLIMITED = np.int32(2**31 - 1)


Solve = Callable[[PyTree, int, Any], Result]


def in_groups(solve: Solve, inputs: PyTree, width: int) -> Result:
    """`solve(inputs, lanes, limit)` with no limit on its steps. It has no derivative.

    `width` is the size of the largest array that one lane makes. Equal `solve`s share a compiled program.
    """
    group = max(_LEAST, _ENTRIES // width)
    treedef = jax.tree.structure(inputs)
    call = jax.custom_batching.custom_vmap(lambda leaves: _alone(solve, jax.tree.unflatten(treedef, leaves)))

    @call.def_vmap
    def rule(lanes: int, batched: list[list[bool]], leaves: list[Any]) -> tuple[Result, Result]:
        whole = lanes <= 2 * group or jax.default_backend() != "cpu" or sharding.is_spread(leaves)
        results = _batch(solve, treedef, tuple(batched[0]), lanes, lanes if whole else group, leaves)
        return results, jax.tree.map(lambda _: True, results)

    return call(jax.tree.leaves(inputs))


@functools.partial(programs.jit, static_argnums=(0,))
def _alone(solve: Solve, inputs: PyTree) -> Result:
    return solve(inputs, 1, _UNLIMITED)


@functools.partial(programs.jit, static_argnums=(0, 1, 2, 3, 4))
def _batch(solve: Solve, treedef: Any, batched: tuple[bool, ...], lanes: int, group: int, leaves: list[Any]) -> Result:
    """A lane that takes far more steps than those before it is cut short, and later starts anew on its own."""
    varying = {i: leaf for i, leaf in enumerate(leaves) if batched[i]}

    def inputs(own: dict[int, Any]) -> PyTree:
        return jax.tree.unflatten(treedef, [own.get(i, leaf) for i, leaf in enumerate(leaves)])

    def several(own: dict[int, Any], limit: Any) -> Result:
        return jax.vmap(lambda own: solve(inputs(own), max(group, 1), limit))(own)

    if group == lanes:
        return several(varying, _UNLIMITED)

    def next_group(limit: Array, rows: Array) -> tuple[Array, tuple[Result, Array]]:
        results = several(_at(varying, rows), limit)
        usual = jnp.minimum(jnp.mean(results.steps.astype("float32")), 2**29).astype("int32")
        return 8 + 2 * usual, (results, results.steps >= limit)

    # The last group is filled up with copies of the last lane.
    rows = jnp.minimum(jnp.arange(lanes + -lanes % group), lanes - 1).reshape(-1, group)
    grouped = jax.lax.scan(next_group, jnp.asarray(_UNLIMITED), rows)[1]
    results, cut = jax.tree.map(lambda leaf: leaf.reshape(rows.size, *leaf.shape[2:])[:lanes], grouped)
    slow = jnp.flatnonzero(cut, size=lanes)

    def again(i: Array, results: Result) -> Result:
        alone = _alone(solve, inputs(_at(varying, slow[i])))
        return jax.tree.map(lambda column, entry: column.at[slow[i]].set(entry), results, alone)

    return jax.lax.fori_loop(0, cut.sum(), again, results)


def _at(arrays: PyTree, rows: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], arrays)

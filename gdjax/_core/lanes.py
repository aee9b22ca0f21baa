"""Under `vmap`, a loop runs until its slowest lane ends. On a CPU it pays to run the lanes in groups."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import programs, sharding
from gdjax._core.result import Result, Status
from gdjax._core.tree import PyTree

_ENTRIES = 2**12
"""A group's arrays have about this many entries, so that they stay in the cache."""
_LEAST = 64


class Haste(NamedTuple):
    """When a lane gives up with MAX_STEPS, so as not to hold up the others."""

    steps: Any = np.int32(2**31 - 1)
    before_probing: Any = None
    """Whether it does so where it would have to look at values around its point."""


Results = tuple[Result, Array]
"""Of all lanes, and which of them are still to be run."""
Solve = Callable[[PyTree, int, Haste], Result]


def in_groups(solve: Solve, inputs: PyTree, width: int) -> Result:
    """`solve(inputs, lanes, haste)` with no haste. It has no derivative.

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
    return solve(inputs, 1, Haste())


@functools.partial(programs.jit, static_argnums=(0, 1, 2, 3, 4))
def _batch(solve: Solve, treedef: Any, batched: tuple[bool, ...], lanes: int, group: int, leaves: list[Any]) -> Result:
    """Lanes that would hold up their group are cut short. They start anew in groups of their own, and then alone."""
    varying = {i: leaf for i, leaf in enumerate(leaves) if batched[i]}

    def inputs(own: dict[int, Any]) -> PyTree:
        return jax.tree.unflatten(treedef, [own.get(i, leaf) for i, leaf in enumerate(leaves)])

    def several(own: dict[int, Any], haste: Haste) -> Result:
        return jax.vmap(lambda own: solve(inputs(own), max(group, 1), haste))(own)

    if group == lanes:
        return several(varying, Haste())

    def sweep(number: Array, carry: tuple[Results, Array]) -> tuple[Results, Array]:
        results, steps = carry
        cut = results[1]
        # The last group is filled up with copies of a lane.
        queue = jnp.flatnonzero(cut, size=lanes + -lanes % group, fill_value=jnp.argmax(cut)).reshape(-1, group)

        def next_group(i: Array, carry: tuple[Results, Haste]) -> tuple[Results, Haste]:
            results, haste = carry
            new = several(_at(varying, queue[i]), haste)
            probes = haste.before_probing & (new.status == int(Status.MAX_STEPS))
            usual = jnp.minimum(jnp.mean(new.steps.astype("float32")), 2**28).astype("int32")
            # Where many lanes probe, it is quicker to wait for them.
            following = Haste(8 + 2 * usual, haste.before_probing & (probes.sum() < group // 4))
            return _put(results, queue[i], (new, probes | (new.steps >= haste.steps))), following

        results, haste = jax.lax.fori_loop(0, -(-cut.sum() // group), next_group, (results, Haste(steps, number == 0)))
        return results, haste.steps

    shapes = jax.eval_shape(several, _at(varying, jnp.zeros(group, "int32")), Haste(before_probing=np.True_))
    blank = jax.tree.map(lambda leaf: jnp.zeros((lanes, *leaf.shape[1:]), leaf.dtype), shapes)
    (results, cut), _ = jax.lax.fori_loop(0, 2, sweep, ((blank, jnp.ones(lanes, bool)), Haste().steps))
    slow = jnp.flatnonzero(cut, size=lanes)

    def again(i: Array, results: Result) -> Result:
        return _put(results, slow[i], _alone(solve, inputs(_at(varying, slow[i]))))

    return jax.lax.fori_loop(0, cut.sum(), again, results)


def _put(arrays: PyTree, rows: Array, entries: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, entry: leaf.at[rows].set(entry), arrays, entries)


def _at(arrays: PyTree, rows: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], arrays)

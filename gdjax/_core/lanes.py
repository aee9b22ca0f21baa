"""Under `vmap`, a loop runs until its slowest lane ends. On a CPU it pays to run the lanes in groups."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._core import sharding
from gdjax._core.tree import PyTree

_ENTRIES = 2**11
"""A group's arrays have about this many entries, so that they stay in the cache."""
_LEAST = 64


def in_groups(fn: Callable[[PyTree], PyTree], inputs: PyTree, width: int) -> PyTree:
    """`fn(inputs)`, where `width` is the size of the largest array that one lane makes. It has no derivative."""
    group = max(_LEAST, _ENTRIES // width)
    treedef = jax.tree.structure(inputs)
    call = jax.custom_batching.custom_vmap(lambda leaves: fn(jax.tree.unflatten(treedef, leaves)))

    @call.def_vmap
    def rule(lanes: int, batched: list[list[bool]], leaves: list[Any]) -> tuple[PyTree, PyTree]:
        varying = {i: leaf for i, leaf in enumerate(leaves) if batched[0][i]}

        @jax.vmap
        def together(some: dict[int, Any]) -> PyTree:
            return fn(jax.tree.unflatten(treedef, [some.get(i, leaf) for i, leaf in enumerate(leaves)]))

        if lanes <= 2 * group or jax.default_backend() != "cpu" or sharding.is_spread(leaves):
            outputs = together(varying)
        else:
            # The last group is filled up with copies of the last lane.
            members = jnp.minimum(jnp.arange(-(-lanes // group) * group), lanes - 1).reshape(-1, group)
            outputs = jax.lax.map(
                lambda rows: together(jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], varying)), members
            )
            outputs = jax.tree.map(lambda leaf: leaf.reshape(members.size, *leaf.shape[2:])[:lanes], outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return call(jax.tree.leaves(inputs))

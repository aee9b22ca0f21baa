"""Fixed numbers with no pattern, for probing a matrix. A hash of the index is far cheaper than `jax.random`."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def noise(n: int, dtype: Any, seed: Array | int = 0) -> Array:
    """n numbers of random sign, between ½ and 1½ in size."""
    bits = jnp.arange(n, dtype="uint32") + jnp.int32(seed + 2).astype("uint32") * jnp.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    uniform = (bits >> 8).astype(dtype) / 2**24 - 0.5
    return uniform * 2 + jnp.sign(uniform) / 2

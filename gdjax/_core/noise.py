"""Fixed numbers with no pattern. A hash of the index is far cheaper than `jax.random`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def mix(x: Array) -> Array:
    """The finaliser of MurmurHash3: each bit of x flips about half of the bits. Stored runs draw batches by it."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise(n: int, dtype: Any, seed: Array | int = 0) -> Array:
    """n numbers of random sign, between ½ and 1½ in size."""
    bits = mix(jnp.arange(n, dtype="uint32") + jnp.int32(seed + 2).astype("uint32") * np.uint32(0x9E3779B9))
    uniform = (bits >> 8).astype(dtype) / 2**24 - 0.5
    return uniform * 2 + jnp.sign(uniform) / 2

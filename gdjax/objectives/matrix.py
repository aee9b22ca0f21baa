"""The data of the built-in objectives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks
from gdjax._core.tree import PyTree


def system(names: tuple[str, str], matrix: Any, right: Any) -> tuple[Array, Array]:
    """A real matrix, and a vector or several columns with as many rows."""
    matrix, right = checks.point(names[0], matrix), checks.point(names[1], right)
    if getattr(matrix, "ndim", None) != 2 or jnp.iscomplexobj(matrix):
        raise ValueError(f"`{names[0]}` must be a real matrix, but got {checks.describe(matrix)}.")
    if getattr(right, "ndim", None) not in (1, 2) or len(right) != len(matrix):
        raise ValueError(
            f"`{names[1]}` must have the {len(matrix)} rows of `{names[0]}`: got {checks.describe(right)}."
        )
    return matrix, right


def check_unknown(x: PyTree, shape: tuple[int, ...]) -> None:
    if getattr(x, "shape", None) != shape:
        raise ValueError(f"`x0` must be an array of shape {shape} to match the data, but got {checks.describe(x)}.")


@jax.jit
def spectral_norm(matrix: Array) -> Array:
    """‖matrix‖₂, rounded up."""
    return jnp.linalg.norm(matrix, 2) * (1 + 8 * jnp.finfo(matrix.dtype).eps)

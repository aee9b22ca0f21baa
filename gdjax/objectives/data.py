"""The data of the built-in objectives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, frames, sharding, tree
from gdjax._core.tree import PyTree
from gdjax.objectives import sparse
from gdjax.objectives.matrix import Dense, Matrix


def system(names: tuple[str, str], matrix: Any, right: Any, *, symmetrise: bool = False) -> tuple[Any, Array]:
    """A real matrix, as an array or a sparse layout, and a vector or several columns with as many rows."""
    if isinstance(matrix, Matrix):
        return matrix, right
    is_sparse = sparse.is_scipy(matrix) or sparse.is_jax(matrix)
    frames.check_aligned(dict(zip(names, (matrix, right), strict=True)))
    matrix, right = matrix if is_sparse else checks.point(names[0], matrix), checks.point(names[1], right)
    if getattr(matrix, "ndim", None) != 2 or matrix.dtype.kind == "c":
        raise ValueError(f"`{names[0]}` must be a real matrix, but got {checks.describe(matrix)}.")
    rows, columns = matrix.shape
    if getattr(right, "ndim", None) not in (1, 2) or len(right) != rows:
        raise ValueError(f"`{names[1]}` must have the {rows} rows of `{names[0]}`: got {checks.describe(right)}.")
    if symmetrise and rows != columns:
        raise ValueError(f"`{names[0]}` must be square, but has shape {matrix.shape}. Use `LeastSquares(A, b)`.")
    if not is_sparse:
        return sharding.automatic(_symmetric_part, matrix, like=matrix) if symmetrise else matrix, right
    dtype = jnp.promote_types(jax.dtypes.canonicalize_dtype(matrix.dtype if matrix.dtype.kind == "f" else float), "f4")
    if symmetrise:
        matrix = matrix * 0.5 + matrix.T * 0.5
    return sparse.layout(sparse.canonical(matrix), dtype, two_way=not symmetrise), right


def value(objective: Any, name: str, x: Any) -> Array:
    return sharding.automatic(lambda f, x: f.evaluate(x).value, objective, checks.point(name, x))


def as_matrix(A: Array | Matrix) -> Matrix:
    return A if isinstance(A, Matrix) else Dense(A)


def check_unknown(x: PyTree, shape: tuple[int, ...]) -> None:
    if getattr(x, "shape", None) != shape:
        raise ValueError(f"`x0` must be an array of shape {shape} to match the data, but got {checks.describe(x)}.")


@jax.jit
def spectral_norm(A: Array | Matrix) -> Array:
    """An upper bound on ‖A‖₂, which for a dense matrix is exact but for rounding."""
    margin = 1 + 8 * jnp.finfo(A.dtype).eps
    if not isinstance(A, Matrix):
        return jnp.linalg.norm(A, 2) * margin
    sizes = jax.tree.map(lambda leaf: abs(leaf) if leaf.dtype.kind == "f" else leaf, A)

    def power_step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # ‖A‖₂² ≤ max (|A|ᵀ|A|v)ᵢ / vᵢ for any positive v (Collatz and Wielandt).
        v, bound = carry
        image = sizes.tdot(sizes.dot(v))
        return image / tree.max_abs(image) + 1e-6, jnp.fmin(bound, jnp.max(image / v))

    start = jnp.ones(A.shape[1], A.dtype), jnp.array(jnp.inf, A.dtype)
    return jnp.sqrt(jax.lax.fori_loop(0, 20, power_step, start)[1]) * margin


@jax.jit
def _symmetric_part(A: Array) -> Array:
    return A / 2 + A.T / 2

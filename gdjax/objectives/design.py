"""The matrix of a least-squares problem: weighted, and centred if there is an intercept."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, tree
from gdjax.objectives import host, sparse
from gdjax.objectives.matrix import Dense, Matrix, per_row, power_of_two

_SAMPLE = 64
_FAR = 16
"""A column whose mean is this many times its spread would lose digits, unless it is centred in a copy."""
_SMALL = 2**14


class Design(Matrix):
    """(I − uuᵀ)·Z·diag(unit), where Z = diag(√weights)·(X − shift)/unit, and u is √weights at length 1.

    The projection eliminates the intercept. It is applied within each product, so sparse data stays sparse.
    `shift` need only be near the means, and `unit` keeps squares from overflowing.
    """

    Z: Matrix
    shift: Array
    unit: Array
    root: Array | None = None
    """√weights."""
    means: Array | None = None
    """Zᵀu, or None if there is no intercept."""

    @property
    def shape(self) -> Any:
        return self.Z.shape

    @property
    def full(self) -> bool:
        return self.Z.full

    @property
    def mass(self) -> Any:
        """‖√weights‖."""
        return self.shape[0] ** 0.5 if self.root is None else tree.norm(self.root)

    def axis(self, like: Array) -> Any:
        """u, shaped to scale the rows of `like`."""
        return 1 / self.mass if self.root is None else per_row(self.root / self.mass, like)

    def dot(self, x: Array) -> Array:
        x = per_row(self.unit, x) * x
        image = self.Z.dot(x)
        if self.means is None:
            return image
        u = self.axis(image)
        image -= u * jnp.sum(per_row(self.means, x) * x, 0, keepdims=True)
        # Projecting once more removes the rounding error of `means`, which would hide a dependence among columns.
        return image - u * jnp.sum(u * image, 0, keepdims=True)

    def tdot(self, y: Array) -> Array:
        image = self.Z.tdot(y)
        if self.means is not None:
            image -= per_row(self.means, y) * jnp.sum(self.axis(y) * y, 0, keepdims=True)
        return per_row(self.unit, y) * image

    def dense(self) -> Array:
        Z = self.Z.dense()
        return (Z if self.means is None else Z - self.axis(Z) * self.means[None]) * self.unit[None]

    def norms(self, squares: Array | None = None) -> Array:
        """The lengths of the columns before the projection: the scale of their rounding errors."""
        return jnp.sqrt(self.Z.squares(0) if squares is None else squares) * self.unit


class Source(NamedTuple):
    """A design whose `means` are yet to be found, and its Z as a NumPy array if there is one."""

    design: Design
    array: np.ndarray | None = None


def prepare(X: Any, weights: Any, intercept: bool, dtype: Any) -> Source:
    """The design for an array, a canonical sparse matrix or a `Matrix`. It makes at most one copy of X."""
    n = X.shape[1]
    if isinstance(X, Dense):
        X = X.array
    if isinstance(X, np.ndarray) and checks.is_traced(weights):
        return _reweighted(prepare(X, None, intercept, dtype).design, weights)
    if isinstance(X, np.ndarray):
        return _from_host(X, None if weights is None else np.asarray(weights), intercept, dtype)
    if isinstance(X, jax.Array):
        return Source(_from_device(X, weights, intercept, np.dtype(dtype)))
    shift, unit = np.zeros(n, dtype), np.ones(n, dtype)
    if sparse.is_scipy(X):
        X = X.astype(np.promote_types(X.dtype, dtype))  # a copy
        counts = np.bincount(X.indices, minlength=n)
        if intercept:  # Only a column without zeros can be far from the origin, and centring it fills nothing in.
            shift[X.indices[: X.indptr[1]]] = X.data[: X.indptr[1]]
            shift[counts < X.shape[0]] = 0
            X.data -= shift[X.indices]
        unit = _host_unit(np.bincount(X.indices, abs(X.data), n) / np.maximum(counts, 1), dtype)
        X.data /= unit[X.indices]
        X = sparse.layout(X, dtype, two_way=True)
    elif isinstance(X, sparse.Entries):
        X = sparse.layout(X, dtype)
    design = Design(X, shift, unit)  # type: ignore[arg-type]
    return Source(design) if weights is None else _reweighted(design, weights)


def complete(design: Design, y: Array, intercept: bool) -> tuple[Array | None, Array, Array | None]:
    """The design's `means`, the target that goes with it, and the weighted mean of y."""
    root = 1 if design.root is None else per_row(design.root, y)
    if not intercept:
        return None, root * y, None
    u = design.axis(y)
    means = design.Z.tdot(jnp.ones(len(y), y.dtype) if design.root is None else design.root) / design.mass
    rough = jax.lax.stop_gradient(jnp.sum(u * root * y, 0, keepdims=True) / design.mass)
    target = root * (y - rough)
    rest = jnp.sum(u * target, 0, keepdims=True)
    return means, target - u * rest, (rough + rest / design.mass)[0]


def minus(X: Any, shift: Any) -> Array:
    """X − shift. Large integers, such as timestamps, are subtracted before they are rounded to floats."""
    if X.dtype.kind not in "iu" or X.dtype.itemsize < 4:
        return X.astype(shift.dtype) - shift[None]
    low = X & 0xFFF
    return (X - low).astype(shift.dtype) - shift[None] + low.astype(shift.dtype)


class _Weighted(Matrix):
    """A matrix whose rows are scaled within each product."""

    inner: Matrix
    root: Array

    @property
    def shape(self) -> Any:
        return self.inner.shape

    @property
    def full(self) -> bool:
        return self.inner.full

    def dot(self, x: Array) -> Array:
        return per_row(self.root, x) * self.inner.dot(x)

    def tdot(self, y: Array) -> Array:
        return self.inner.tdot(per_row(self.root, y) * y)


def _reweighted(design: Design, weights: Any) -> Source:
    root = jnp.sqrt(jnp.asarray(weights, design.unit.dtype))
    return Source(design.replace(Z=_Weighted(design.Z, root), root=root))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _from_device(X: Array, weights: Array | None, intercept: bool, dtype: Any) -> Design:
    values = jax.lax.stop_gradient(X).astype(dtype)
    share = jnp.ones(len(X), dtype) if weights is None else jax.lax.stop_gradient(weights).astype(dtype)
    counted = None if weights is None else share[:, None] > 0
    low, high = jnp.min(values, 0, where=counted, initial=jnp.inf), jnp.max(values, 0, where=counted, initial=-jnp.inf)
    # Clipping makes a constant column exactly 0.
    shift = jnp.clip(Dense(values).tdot(share / jnp.sum(share)), low, high) if intercept else jnp.zeros_like(low)
    unit = power_of_two(jnp.maximum(high - shift, shift - low))
    Z = minus(X, shift) / unit[None]
    root = None if weights is None else jnp.sqrt(weights.astype(dtype))
    return Design(Dense(Z if root is None else root[:, None] * Z), shift, unit, root)


def _from_host(X: np.ndarray, weights: np.ndarray | None, intercept: bool, dtype: Any) -> Source:
    rows, n = X.shape
    if weights is None:
        chosen = np.arange(min(rows, _SAMPLE)) * rows // min(rows, _SAMPLE)
    else:  # rows at equal steps of weight, which include the heavy ones and none of weight 0
        total = np.cumsum(weights, dtype=float)
        chosen = np.searchsorted(total, (np.arange(_SAMPLE) + 0.5) * (total[-1] / _SAMPLE))
    sample = np.asarray(X)[chosen].astype(float)
    sample.sort(0)
    shift = sample[len(sample) // 2].astype(dtype) if intercept else np.zeros(n, dtype)
    spread = np.maximum(sample[-1] - shift, shift - sample[0])
    unit = _host_unit(spread, dtype)
    far = intercept and (X.size <= _SMALL or np.any(abs(shift) > _FAR * spread))
    if not far and weights is None and X.dtype == dtype and X.flags.forc and np.all(unit == 1):
        return Source(Design(host.share(X, dtype), np.zeros(n, dtype), unit), X)  # type: ignore[arg-type]
    mine = isinstance(X, host.Scratch) and X.dtype == dtype
    Z = X if mine else host.empty(X.shape, dtype, fortran=X.flags.f_contiguous)
    if X.dtype == np.int64 and np.all(abs(shift) < 2**62):  # nanoseconds have more digits than a float
        np.subtract(X, shift.astype(np.int64), out=Z, casting="unsafe")
    else:
        np.subtract(X, shift, out=Z, dtype=np.promote_types(X.dtype, dtype), casting="unsafe")
    if np.any(unit != 1):
        Z /= unit
    root = None if weights is None else np.sqrt(weights.astype(dtype))
    if root is not None:
        Z *= root[:, None]
    return Source(Design(host.share(Z, dtype), shift, unit, root), Z)  # type: ignore[arg-type]


def _host_unit(size: np.ndarray, dtype: Any) -> np.ndarray:
    """1, or a power of two near a size whose square is at risk."""
    exponent, limit = np.frexp(size)[1], np.finfo(dtype).maxexp
    return np.ldexp(1.0, np.clip(exponent, 4 - limit, limit - 4) * (abs(exponent) > limit // 5)).astype(dtype)

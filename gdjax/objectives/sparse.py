"""Layouts of sparse matrices whose products XLA turns into one tight loop, and the choice among them."""

import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks
from gdjax._core.node import static
from gdjax.objectives import host
from gdjax.objectives.matrix import Matrix, per_row

_MOST_DIAGONALS = 27
_WIDEST_PIECE = 24


class Diagonals(Matrix):
    """A square matrix with A[i, i + offsets[k]] = bands[k][i]. Its products need no indices."""

    bands: tuple[Array, ...]
    offsets: tuple[int, ...] = static()

    @property
    def shape(self) -> Any:
        return self.bands[0].shape * 2

    def dot(self, x: Array) -> Array:
        reach = max(map(abs, self.offsets))
        padded = jnp.pad(x, [(reach, reach)] + [(0, 0)] * (x.ndim - 1))
        terms = [
            per_row(band, x) * padded[reach + offset : reach + offset + len(x)]
            for band, offset in zip(self.bands, self.offsets, strict=True)
        ]
        return functools.reduce(jnp.add, terms)

    def diagonal(self) -> Array:
        return self.bands[self.offsets.index(0)]


class Pieces(Matrix):
    """Rows cut into pieces of one width, so that padding is bounded however long the longest row is.

    `values[:, k]` and `columns[:, k]` are piece k. The first pieces begin the rows, in order; the others belong
    to `owners`.
    """

    values: Array
    columns: Array
    owners: Array
    width: int = static()
    """The number of columns of the matrix."""

    @property
    def shape(self) -> Any:
        return self.values.shape[1] - len(self.owners), self.width

    def dot(self, x: Array) -> Array:
        # One gather is fastest, but for many columns it would take too much memory.
        gathered = _at(x, self.columns) if x.ndim == 1 else [_at(x, columns) for columns in self.columns]
        terms = [per_row(self.values[k], x) * gathered[k] for k in range(len(self.values))]
        return self._collect(jax.lax.optimization_barrier(functools.reduce(jnp.add, terms)))

    def diagonal(self) -> Array:
        rows = jnp.concatenate([jnp.arange(self.shape[0], dtype=self.owners.dtype), self.owners])
        return self._collect(jnp.sum(jnp.where(self.columns == rows[None], self.values, 0), 0))

    def _collect(self, sums: Array) -> Array:
        rows = self.shape[0]
        return sums[:rows].at[self.owners].add(sums[rows:], mode="promise_in_bounds", wrap_negative_indices=False)


class TwoWay(Matrix):
    """A matrix stored by rows and by columns, since gathering is several times faster than scattering."""

    rows: Matrix
    columns: Matrix

    @property
    def shape(self) -> Any:
        return self.rows.shape

    def dot(self, x: Array) -> Array:
        return self.rows.dot(x)

    def tdot(self, y: Array) -> Array:
        return self.columns.dot(y)

    def diagonal(self) -> Array:
        return self.rows.diagonal()


class Entries(Matrix):
    """A list of entries in any order: the layout for a traced matrix, which cannot be rearranged."""

    values: Array
    rows: Array
    columns: Array
    extent: tuple[int, int] = static()

    @property
    def shape(self) -> Any:
        return self.extent

    def dot(self, x: Array) -> Array:
        terms = per_row(self.values, x) * _at(x, self.columns)
        return jax.ops.segment_sum(terms, self.rows, self.extent[0])

    def diagonal(self) -> Array:
        return jax.ops.segment_sum(jnp.where(self.rows == self.columns, self.values, 0), self.rows, self.extent[0])


def _at(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def is_scipy(A: Any) -> bool:
    # A caller who holds such a matrix has imported its module. The package need not.
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(A)


def is_jax(A: Any) -> bool:
    module = sys.modules.get("jax.experimental.sparse")
    return module is not None and isinstance(A, module.BCOO | module.BCSR)


def canonical(A: Any) -> Any:
    """A SciPy or JAX sparse matrix as SciPy's CSR without duplicates, or as `Entries` if it is traced."""
    if is_jax(A):
        A = A.to_bcoo() if hasattr(A, "to_bcoo") else A
        if A.n_batch or A.n_dense:
            A = A.update_layout(n_batch=0, n_dense=0)
        xp: Any = jnp if checks.is_traced(A) else np
        rows, columns = xp.asarray(A.indices).T
        real = (rows < A.shape[0]) & (columns < A.shape[1])  # the others are padding
        values, rows, columns = (xp.where(real, part, 0) for part in (xp.asarray(A.data), rows, columns))
        if xp is jnp:
            return Entries(values, rows, columns, A.shape)
        import scipy.sparse  # which JAX's sparse module has loaded

        A = scipy.sparse.coo_array((values.astype(np.promote_types(values.dtype, "float32")), (rows, columns)), A.shape)
    A = A.tocsr()
    if not A.has_canonical_format:
        A = A.copy()
        A.sum_duplicates()
    return A


def layout(A: Any, dtype: Any, *, two_way: bool = False) -> Matrix:
    """The fastest layout for a canonical matrix. `two_way` makes products with its transpose fast too."""
    if isinstance(A, Entries):
        return A.replace(values=A.values.astype(dtype))
    if two_way:
        return TwoWay(layout(A, dtype), layout(A.T.tocsr(), dtype))
    lengths = np.diff(A.indptr)
    return _diagonals(A, lengths, dtype) or _pieces(A, lengths, dtype)


def _diagonals(A: Any, lengths: np.ndarray, dtype: Any) -> Diagonals | None:
    n = A.shape[0]
    if n != A.shape[1] or lengths.max() > _MOST_DIAGONALS:
        return None
    rows = np.repeat(np.arange(n), lengths)
    place = A.indices - rows
    place += n
    present = np.zeros(2 * n, bool)
    present[place] = present[n] = True
    used = np.flatnonzero(present)
    if len(used) > _MOST_DIAGONALS or len(used) * n > 3 * A.nnz + n:
        return None
    stride = -(-n // 16) * 16  # so that every band is aligned
    start = np.empty(2 * n, np.intp)
    start[used] = stride * np.arange(len(used))
    bands = np.asarray(host.empty((len(used), stride), dtype))
    bands.fill(0)
    rows += start[place]
    bands.reshape(-1)[rows] = A.data
    return Diagonals(jax.device_put(tuple(bands[:, :n])), tuple((used - n).tolist()))


def _pieces(A: Any, lengths: np.ndarray, dtype: Any) -> Pieces:
    n = A.shape[0]
    # A row wastes half a piece, and adding up a piece costs about as much as three entries.
    width = min(max(2 * round(math.sqrt(1.5 * A.nnz / n)), 2), _WIDEST_PIECE)
    further = np.maximum(lengths - 1, 0) // width
    count = int(further.sum())
    # The number of pieces is rounded up, so that similar matrices share a compiled program.
    grain = 2 ** max((n + count).bit_length() - 3, 5)
    owners = np.full(-(-(count + 1) // grain) * grain, n - 1, np.int32)
    owners[:count] = np.repeat(np.arange(n), further)
    rank = np.arange(1, count + 1) - np.repeat(np.cumsum(further) - further, further)
    first, end = np.zeros((2, n + len(owners)), np.intp)
    first[:n], first[n : n + count] = A.indptr[:-1], A.indptr[owners[:count]] + width * rank
    end[:n], end[n : n + count] = A.indptr[1:], A.indptr[owners[:count] + 1]
    source = first + np.arange(width)[:, None]
    np.putmask(source, source >= end, A.nnz)  # padding comes from a zero after the last entry

    def gather(entries: np.ndarray, dtype: Any) -> np.ndarray:
        entries = np.concatenate([entries, [0]], dtype=dtype, casting="unsafe")
        return np.take(entries, source, out=np.asarray(host.empty(source.shape, dtype)), mode="clip")

    arrays = jax.device_put((gather(A.data, dtype), gather(A.indices, np.int32), owners))
    return Pieces(arrays[0], arrays[1], arrays[2], A.shape[1])

"""Data as users hold it, for `solve` and `linear_regression`: what it is, and what precision it gets."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core import checks, tracing
from gdjax._core.result import Result, Status
from gdjax.objectives import host, sparse


class Precision(NamedTuple):
    dtype: Any
    """That of the computation."""
    output: Any
    on_host: bool
    """Whether all data is the host's, so that it is solved in float64 and answered in NumPy."""

    @classmethod
    def of(cls, *given: Any) -> "Precision":
        """`given` holds data as the caller passed it, or as `read` returned it."""
        data = [item for item in given if item is not None]
        floats = [item.dtype for item in data if jnp.issubdtype(item.dtype, jnp.floating)]
        is_host = all(isinstance(item, np.ndarray) or sparse.is_scipy(item) for item in data)
        if is_host and np.float32 not in floats and not tracing.is_tracing():
            return cls(np.dtype("float64"), np.dtype("float64"), True)
        output = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, floats), float)
        return cls(jnp.promote_types(output, "float32"), output, False)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))  # NaN in the data is reported by `refuse_bad_start`
            if self.on_host:
                stack.enter_context(jax.enable_x64(True))
                if jax.default_backend() == "tpu":
                    stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            yield

    def put(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return host.copy(array, self.dtype)
        return array if array is None or array.dtype == self.dtype else array.astype(self.dtype)

    def give(self, outputs: Any) -> Any:
        return jax.tree.map(lambda leaf: np.array(leaf)[()], outputs) if self.on_host else outputs


def read(name: str, data: Any) -> Any:
    """Real numbers as a NumPy or JAX array, or as a sparse matrix. Arrays are not copied."""
    if sparse.is_scipy(data) and data.ndim == 1 or sparse.is_jax(data) and data.ndim == 1:
        data = data.todense()
    if isinstance(data, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(data)):
        data = jnp.asarray(data)
    if not (isinstance(data, jax.Array) or sparse.is_scipy(data) or sparse.is_jax(data)):
        data = _from_frame(name, data) if hasattr(data, "iloc") else _from_array(name, data)
    if data.dtype.kind == "c":
        raise TypeError(f"`{name}` is complex. Stack the real and imaginary parts into a real problem.")
    if 0 in data.shape:
        raise ValueError(f"`{name}` is empty: its shape is {data.shape}.")
    return data


def read_dense(name: str, data: Any) -> Any:
    data = read(name, data)
    return data.toarray() if sparse.is_scipy(data) else data.todense() if sparse.is_jax(data) else data


def column_names(data: Any) -> tuple[Any, ...] | None:
    return tuple(data.columns) if hasattr(data, "columns") else None


def check_rows(name: str, data: Any, other: str, rows: int) -> None:
    if data.ndim not in (1, 2) or data.shape[0] != rows:
        raise ValueError(
            f"`{name}` must be a vector or a matrix with the {rows} rows of `{other}`, but has shape {data.shape}."
        )


def refuse_bad_start(result: Result, **given: Any) -> None:
    """Name the entry that is not finite. Looking only after a failure saves every other call a pass over its data."""
    if checks.is_traced(result.status) or int(result.status) != Status.BAD_START:
        return
    for name, original in given.items():
        if original is None or checks.is_traced(original):
            continue
        data = read(name, original)
        if sparse.is_scipy(data) or sparse.is_jax(data):
            entries = sparse.canonical(data).tocoo()
            bad = ~np.isfinite(entries.data)
            places, values = np.c_[entries.row[bad], entries.col[bad]], entries.data[bad]
        else:
            data = np.atleast_1d(data)
            places, values = np.argwhere(~np.isfinite(data)), data[~np.isfinite(data)]
        if len(values):
            more = f" (the first of {len(values)} such entries)" if len(values) > 1 else ""
            raise ValueError(
                f"`{name}` has {str(values[0]).replace('nan', 'NaN')} in {_place(places[0], column_names(original))}"
                f"{more}. Drop those rows, or fill in finite values."
            )


def _place(index: Any, names: tuple[Any, ...] | None) -> str:
    if len(index) == 1:
        return f"row {index[0]}"
    return f"row {index[0]}, column {int(index[1]) if names is None else names[index[1]]!r}"


def _from_array(name: str, data: Any) -> np.ndarray:
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(np.result_type(data.dtype, 1.0)), np.nan)
    try:
        array = np.asarray(data)
    except ValueError:
        row = next((i for i, row in enumerate(data) if np.size(row) != np.size(data[0])), 0)
        raise ValueError(f"`{name}` has rows of different lengths: row {row} does not match row 0.") from None
    if array.dtype.names:
        raise TypeError(f"`{name}` is an array of records. Pass `pandas.DataFrame({name})`, or a plain matrix.")
    if array.dtype.kind in "Mm":
        raise TypeError(f"`{name}` holds dates or durations. Convert them to numbers, such as days since a date.")
    if array.dtype.kind not in "OSU":
        return array
    if array.ndim == 0:
        raise TypeError(f"`{name}` must be an array of numbers, but got {checks.describe(data)}.")
    return _numbers(name, np.asarray(data, object), column_names(data))


def _numbers(name: str, array: np.ndarray, names: tuple[Any, ...] | None) -> np.ndarray:
    out = np.empty(array.shape)
    for index, entry in np.ndenumerate(array):
        if entry is not None and (isinstance(entry, str | bytes) or not hasattr(entry, "__float__")):
            raise _NotNumeric(
                f"`{name}` has {entry!r}, which is not a number, in {_place(index, names)}. Drop the column, or "
                "encode it, as `pandas.get_dummies` does."
            )
        out[index] = entry
    return out


class _NotNumeric(TypeError, ValueError):
    """Callers catch text among numbers as either."""


def _from_frame(name: str, frame: Any) -> Any:
    """A pandas DataFrame or Series. A frame of sparse columns stays sparse."""
    dtypes = set(frame.dtypes) if frame.ndim == 2 else {frame.dtype}
    fills = [getattr(dtype, "fill_value", None) for dtype in dtypes]
    if frame.ndim == 2 and frame.size and all(isinstance(fill, int | float) and fill == 0 for fill in fills):
        return frame.sparse.to_coo()
    if len(dtypes) <= 1 and all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in dtypes):
        return frame.to_numpy()
    table = frame if frame.ndim == 2 else frame.to_frame()
    out = host.empty(table.shape, float, fortran=True)
    for j, (label, column) in enumerate(table.items()):
        if column.dtype.kind in "biuf":
            out[:, j] = column.to_numpy(float, na_value=np.nan)
        elif column.dtype.kind in "Mm":
            raise _NotNumeric(
                f"Column {label!r} of `{name}` holds dates or durations. Convert them to numbers, such as days "
                "since a date."
            )
        else:
            out[:, j : j + 1] = _numbers(name, column.to_numpy(object, na_value=None)[:, None], (label,))
    return out if frame.ndim == 2 else out[:, 0]

"""What `np.asarray` would lose without a word: a mask, and the labels of pandas' rows."""

from typing import Any

import jax
import numpy as np


def as_array(name: str, data: Any) -> Any:
    """A JAX array as it is, and anything else in NumPy. Columns of several numeric types become floats."""
    if isinstance(data, jax.Array):
        return data
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        raise ValueError(f"`{name}` has masked entries. Drop them, or fill in numbers with `.filled(value)`.")
    array = np.asarray(data)
    if array.dtype != object or not hasattr(data, "iloc"):
        return array
    dtypes = data.dtypes if data.ndim == 2 else [data.dtype]
    return data.astype(float).to_numpy() if all(dtype.kind in "biuf" for dtype in dtypes) else array


def check_aligned(given: dict[str, Any]) -> None:
    """Refuse pandas objects with the same rows in different orders, which could be paired by label or by place."""
    indices = [(name, data.index) for name, data in given.items() if hasattr(data, "iloc")]
    for i, (name, index) in enumerate(indices):
        for other, labels in indices[:i]:
            if len(index) == len(labels) and not index.equals(labels) and set(index) == set(labels):
                raise ValueError(
                    f"`{name}` has the row labels of `{other}` in another order. To pair rows by label, pass "
                    f"`{name}.loc[{other}.index]`; to pair them by position, pass `{name}.to_numpy()`."
                )

"""Refuse before the run what can be seen to be wrong before the run. Traced values pass unchecked."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._core import frames, tree
from gdjax._core.tree import PyTree


def is_traced(x: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def number(name: str, value: Any, *, least: float = 0.0, strict: bool = False, finite: bool = True) -> Any:
    """A real scalar ≥ least (or > least, if strict), as a Python float unless it is traced."""
    is_array = hasattr(value, "dtype") and np.ndim(value) == 0 and not np.iscomplexobj(value)
    if isinstance(value, bool) or not (is_array or isinstance(value, numbers.Real)):
        raise TypeError(f"`{name}` must be one real number, but got {describe(value)}.")
    if is_traced(value):
        return value * 1.0
    value = float(value)
    if not (value > least if strict else value >= least) or (finite and np.isinf(value)):
        bound = "" if least == -np.inf else f" {'>' if strict else '≥'} {least:g}"
        raise ValueError(f"`{name}` must be a {'finite ' * finite}number{bound}, but got {value:g}.")
    return value


def count(name: str, value: Any, *, least: int = 0) -> int:
    """A whole number that fits a 32-bit counter. `1e6` is one."""
    if is_traced(value):
        raise TypeError(f"`{name}` sets the length of a loop and cannot be traced. Make it a static argument.")
    whole = number(name, value, least=least)
    if whole != int(whole) or whole >= 2**31:
        raise ValueError(f"`{name}` must be a whole number below 2**31, but got {value}.")
    return int(whole)


def point(name: str, x: PyTree) -> PyTree:
    """A pytree of floating-point JAX arrays. Integers are promoted, and a list of numbers is one array."""

    def convert(path: Any, leaf: Any) -> jax.Array:
        where = name + jax.tree_util.keystr(path)
        if not isinstance(leaf, jax.Array | numbers.Number):
            if isinstance(leaf, list) and len({np.shape(row) for row in leaf}) > 1:
                raise ValueError(f"`{where}` has rows of different lengths. Pass a tuple of arrays.")
            leaf = frames.as_array(where, leaf)
            if leaf.dtype.kind in "OSUMm":
                raise TypeError(
                    f"`{where}` is not numeric. Pass only the numbers to optimise, and close over the rest "
                    "(for an Equinox model, use `eqx.partition(model, eqx.is_inexact_array)`)."
                )
        dtype = jnp.result_type(leaf)
        return jnp.asarray(leaf, dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(float))

    x = jax.tree.map_with_path(convert, x, is_leaf=is_number_list)
    if tree.size(x) == 0:
        raise ValueError(f"`{name}` holds no numbers. Pass an array, or a pytree of arrays.")
    return x


def is_number_list(x: Any) -> bool:
    """Whether x is an array written as (nested) Python lists."""
    return isinstance(x, list) and bool(x) and all(isinstance(v, numbers.Number) or is_number_list(v) for v in x)


def describe(value: Any) -> str:
    """A short account of a value, for an error message."""
    if getattr(value, "shape", ()):
        return f"an array of shape {value.shape}"
    if isinstance(value, type):
        return f"the class {value.__name__} itself (call it: {value.__name__}(...))"
    return repr(value) if isinstance(value, numbers.Number | str | None) else f"a {type(value).__name__}"

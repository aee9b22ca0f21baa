"""Bounds on each entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.node import static
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics
from gdjax.sets.base import BuiltIn


class Box(BuiltIn):
    """{x : lower ≤ x ≤ upper}. A bound is a number, an array that broadcasts, or a partial pytree of them.

    >>> Box(0, 1).project([-3, 0.5, 2])
    Array([0. , 0.5, 1. ], dtype=float32)
    """

    lower: PyTree = None
    upper: PyTree = None
    finite: bool = static(default=False, init=False, repr=False)

    separable = True
    takes_l1 = True

    def __post_init__(self) -> None:
        lower = layout.data("lower", self.lower, finite=False)
        upper = layout.data("upper", self.upper, finite=False)
        bounds = jax.tree.leaves((lower, upper), is_leaf=lambda bound: bound is None)
        finite = all(b is not None and (checks.is_traced(b) or np.isfinite(b).all()) for b in bounds)
        self._set(lower=lower, upper=upper, finite=finite)
        if len({jax.tree.structure(lower), jax.tree.structure(upper)}) == 1:
            _check_order(jax.tree.leaves(lower), jax.tree.leaves(upper))

    def spread(self, x: PyTree) -> tuple[list[Any], list[Any]]:
        """Both bounds of each leaf of x, as they were given."""
        return layout.spread("lower", self.lower, x, -np.inf), layout.spread("upper", self.upper, x, np.inf)

    def bounds(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """Both bounds, in the structure and dtypes of x."""
        lower, upper = (tree.cast_like(jax.tree.unflatten(jax.tree.structure(x), b), x) for b in self.spread(x))
        return lower, upper

    def bind(self, x: PyTree) -> "Box":
        layout.check_real(self, x)
        _check_order(*self.spread(x))
        return self

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        def clip(leaf: Array, lower: Array, upper: Array) -> Array:
            ordered = _ordered(lower, upper)
            # One operation gives the value, but would have derivative 0 on a bound.
            value = jax.lax.clamp(*jnp.broadcast_arrays(jnp.where(ordered, lower, jnp.nan), leaf, upper))
            return numerics.with_derivative(value, numerics.nan_unless(ordered, numerics.clip(leaf, lower, upper)))

        return jax.tree.map(clip, x, *self.bounds(x))

    def support(self, v: PyTree) -> Array:
        v = tree.widen(v)
        return tree.total(jax.tree.map(support, v, *self.bounds(v)))

    @property
    def bounded(self) -> bool:
        return self.finite


class NonNegative(Box):
    """{x : x ≥ 0}.

    >>> NonNegative().project([-3, 2])
    Array([0., 2.], dtype=float32)
    """

    def __init__(self) -> None:
        self._set(finite=False, lower=None, upper=None)

    def spread(self, x: PyTree) -> tuple[list[Any], list[Any]]:
        count = len(jax.tree.leaves(x))
        return [0.0] * count, [np.inf] * count

    def __repr__(self) -> str:
        return "NonNegative()"


def support(v: Array, lower: Array, upper: Array) -> Array:
    """The largest vᵢuᵢ within the bounds, for each entry."""
    return v * jnp.where(v > 0, upper, jnp.where(v < 0, lower, 0))


def _ordered(lower: Any, upper: Any) -> Any:
    return (lower <= upper) & (lower < np.inf) & (upper > -np.inf)


def _check_order(lowers: list[Any], uppers: list[Any]) -> None:
    for lower, upper in zip(lowers, uppers, strict=True):
        try:
            np.broadcast_shapes(np.shape(lower), np.shape(upper))
        except ValueError:
            raise ValueError(f"`lower` has shape {np.shape(lower)}, but `upper` has {np.shape(upper)}.") from None
        if not checks.is_traced((lower, upper)) and not np.all(_ordered(np.asarray(lower), np.asarray(upper))):
            raise ValueError("The Box is empty: `lower` exceeds `upper` somewhere. The order is Box(lower, upper).")

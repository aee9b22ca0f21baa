"""Penalties: terms of the objective that are handled by their proximal map, which gives exact zeros."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.node import static
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics
from gdjax.sets.base import Extensible

__all__ = ["L1", "L2", "ElasticNet", "GroupL2", "Penalty"]


class Penalty(Extensible):
    """A convex penalty h. For one of your own, declare its numbers as fields and define `value` and `prox`.

    `prox(x, step)` is the u with the least h(u) + ‖u − x‖²/(2·step), for a scalar step ≥ 0.

    >>> import jax.numpy as jnp
    >>> class Hinge(Penalty):
    ...     weight: float
    ...     def value(self, x):
    ...         return self.weight * jnp.maximum(x, 0).sum()
    ...     def prox(self, x, step):
    ...         return x - jnp.clip(x, 0, step * self.weight)
    """

    def value(self, x: PyTree) -> Array:
        raise TypeError(f"{type(self).__name__} must define value(self, x).")


class ElasticNet(Penalty):
    """l1·‖x‖₁ + l2·‖x‖².

    >>> ElasticNet(1, 0.5).prox([-3, 0.5], 1)
    Array([-1.,  0.], dtype=float32)
    """

    l1: Any
    l2: Any

    separable = True

    def __post_init__(self) -> None:
        self._set(**{name: checks.number(name, w) for name, w in vars(self).items() if w is not None})

    @property
    def valid(self) -> Any:
        """Whether the weights are allowed. Traced ones could not be checked before."""
        return (self.l1 is None or self.l1 >= 0) & (self.l2 is None or self.l2 >= 0)

    def value(self, x: PyTree) -> Array:
        x = tree.widen(_point(x))
        value = jnp.zeros((), tree.real_dtype(x))
        if self.l1 is not None:
            value += jnp.asarray(self.l1, value.dtype) * tree.total(jax.tree.map(jnp.abs, x))
        if self.l2 is not None:
            value += jnp.asarray(self.l2, value.dtype) * tree.dot(x, x)
        return value

    def prox(self, x: PyTree, step: Any) -> PyTree:
        def shrink(leaf: Array, step: Array) -> Array:
            if self.l1 is not None:
                leaf = numerics.shrink(leaf, step * jnp.asarray(self.l1, step.dtype))
            return leaf if self.l2 is None else leaf / (1 + 2 * step * jnp.asarray(self.l2, step.dtype))

        x = _point(x)
        wide = tree.widen(x)
        return tree.cast_like(numerics.nan_unless(self.valid, jax.tree.map(shrink, wide, layout.steps(step, wide))), x)

    def metric(self, step: PyTree) -> PyTree:
        return step

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        excess = self.replace(l2=None).prox(tree.widen(v), 1.0)
        norm = tree.norm(excess)
        l2 = jnp.asarray(0.0 if self.l2 is None else self.l2, norm.dtype)
        return jnp.where(norm == 0, 0, norm * (norm / (4 * l2)))

    @property
    def bounded(self) -> bool:
        return self.l2 is not None


class L1(ElasticNet):
    """weight·‖x‖₁, the lasso.

    >>> L1(1).prox([-3, 0.5], 1)
    Array([-2.,  0.], dtype=float32)
    """

    def __init__(self, weight: Any) -> None:
        self._set(l1=checks.number("weight", weight), l2=None)

    @property
    def weight(self) -> Any:
        return self.l1

    def __repr__(self) -> str:
        return f"L1(weight={self.l1})"


class L2(ElasticNet):
    """weight·‖x‖², ridge.

    >>> L2(0.5).prox([-3, 0.5], 1)
    Array([-1.5 ,  0.25], dtype=float32)
    """

    def __init__(self, weight: Any) -> None:
        self._set(l1=None, l2=checks.number("weight", weight))

    @property
    def weight(self) -> Any:
        return self.l2

    def __repr__(self) -> str:
        return f"L2(weight={self.l2})"


class GroupL2(Penalty):
    """weight·Σ‖g‖₂ over the slices g along `axis` of each leaf, the group lasso. With None, all of x is one group.

    >>> GroupL2(2.5, axis=1).prox([[3, 4], [1, 1]], 1)
    Array([[1.5, 2. ],
           [0. , 0. ]], dtype=float32)
    """

    weight: Any
    axis: layout.Axis = static(default=-1)

    def __post_init__(self) -> None:
        self._set(weight=checks.number("weight", self.weight), axis=layout.axis(self.axis))

    def bind(self, x: PyTree) -> "GroupL2":
        layout.check_axis(self, self.axis, x)
        return self

    def value(self, x: PyTree) -> Array:
        norms = tree.total(layout.along(self.axis, tree.norm, tree.widen(_point(x))))
        return jnp.asarray(self.weight, norms.dtype) * norms

    def prox(self, x: PyTree, step: Any) -> PyTree:
        def shrink(group: PyTree, step: PyTree) -> PyTree:
            norm = tree.norm(group)
            amount = jnp.asarray(numerics.least(step) * self.weight, norm.dtype)
            kept = tree.scale(1 - amount / jnp.where(norm > amount, norm, 1), group)
            return tree.where((norm <= amount) & (amount > 0), tree.zeros_like(group), kept)

        x = _point(x)
        wide = tree.widen(x)
        shrunk = layout.along(self.axis, shrink, wide, layout.steps(step, wide))
        return tree.cast_like(numerics.nan_unless(self.weight >= 0, shrunk), x)

    def metric(self, step: PyTree) -> PyTree:
        return layout.along(self.axis, super().metric, step)

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        largest = numerics.most(layout.along(self.axis, tree.norm, tree.widen(v)))
        return jnp.where(largest <= self.weight, 0, jnp.inf).astype(largest.dtype)


def _point(x: PyTree) -> PyTree:
    """Lists and integers as users pass them. The solvers' own arrays may be empty."""
    return (
        x
        if all(isinstance(leaf, Array) and leaf.dtype.kind not in "iub" for leaf in jax.tree.leaves(x))
        else checks.point("x", x)
    )

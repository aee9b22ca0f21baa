"""The Euclidean ball."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.node import static
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics, scaling
from gdjax.sets.base import BuiltIn

_MAX_NEWTON_STEPS = 300


class L2Ball(BuiltIn):
    """{x : ‖x − center‖₂ ≤ radius}, over all leaves jointly, or for each slice along `axis`.

    >>> L2Ball(5).project([6, 8])
    Array([3., 4.], dtype=float32)
    """

    radius: Any = 1.0
    center: PyTree = None
    axis: layout.Axis = static(default=None)

    def __post_init__(self) -> None:
        center = layout.data("center", self.center, real=False)
        self._set(
            radius=checks.number("radius", self.radius, finite=False),
            center=center,
            axis=layout.axis(self.axis),
        )

    def bind(self, x: PyTree) -> "L2Ball":
        layout.check_axis(self, self.axis, x)
        for center, leaf in zip(layout.spread("center", self.center, x, 0.0), jax.tree.leaves(x), strict=True):
            if jnp.iscomplexobj(center) and not jnp.iscomplexobj(leaf):
                raise ValueError("`center` is complex, but x is real. Start from a complex x.")
        return self

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        center = None if self.center is None else layout.fit("center", self.center, x, 0.0)
        return layout.along(self.axis, self._nearest, x, step, center)

    def _nearest(self, x: PyTree, step: PyTree | None, center: PyTree | None) -> PyTree:
        offset = x if center is None else tree.sub(x, center)
        radius = jnp.asarray(self.radius, tree.real_dtype(x))
        norm, moved = scaling.resized(offset, _shrinkage, radius)
        inside = (norm <= radius) & (radius > 0)
        size = jnp.where(inside, 1, radius)  # the branch that is not taken must have finite derivatives
        if step is None:
            factor = numerics.quotient(size, jnp.where(inside | (norm == 0), 1, norm))
            moved = numerics.with_derivative(moved, tree.scale(jnp.where(radius >= 0, factor, jnp.nan), offset))
            if center is None:
                return moved
        else:
            moved = _weighted(offset, numerics.centred(step), size, inside)
        return tree.where(inside, x, moved if center is None else tree.add(center, moved))

    def support(self, v: PyTree) -> Array:
        v = tree.widen(v)
        reach = numerics.times(self.radius, tree.total(layout.along(self.axis, tree.norm, v)))
        return reach if self.center is None else reach + tree.dot(v, layout.fit("center", self.center, v, 0.0))

    @property
    def takes_l1(self) -> bool:  # type: ignore[override]
        return self.center is None


def _shrinkage(radius: Array, norm: Array) -> Array:
    return jnp.where(norm <= radius, 1, jnp.where(radius >= 0, radius / norm, jnp.nan))


def _weighted(x: PyTree, step: PyTree, radius: Array, inside: Array) -> PyTree:
    """x/(1 + λ·step) with the λ ≥ 0 that puts it on the sphere, by Newton's method on 1/‖u(λ)‖ (Moré–Sorensen)."""
    size = jnp.where(radius == 0, 1, radius)
    scaled = tree.scale(jnp.where(inside, 0, numerics.quotient(jnp.ones_like(size), size)), x)
    given = scaled, jax.tree.map(jnp.reciprocal, step)
    y, rate = fixed = jax.lax.stop_gradient(given)
    tolerance = 2 * tree.eps(x)

    def newton(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        multiplier, _, count = state
        squares = jax.tree.map(lambda u: jnp.abs(u) ** 2, _damp(multiplier, *fixed))
        norm = jnp.sqrt(tree.total(squares))
        slope = tree.total(jax.tree.map(lambda q, r: q / (r + multiplier), squares, rate))
        following = multiplier + jnp.where(norm > 1, (norm - 1) * norm**2 / slope, 0)
        return following, (norm > 1 + tolerance) & (following > multiplier), count + 1

    # From here on no entry exceeds the radius, so nothing overflows, and the iterates rise to the root.
    start = jnp.maximum(numerics.most(jax.tree.map(lambda v, r: (jnp.abs(v) - 1) * r, y, rate)), 0)
    state = start.astype(size.dtype), ~inside, jnp.zeros_like(start, jnp.int32)
    multiplier, unfinished, _ = jax.lax.while_loop(lambda s: s[1] & (s[2] < _MAX_NEWTON_STEPS), newton, state)
    multiplier = numerics.as_root(_excess, multiplier, given)
    nearest = tree.where(radius == 0, tree.zeros_like(x), _damp(multiplier, x, given[1]))
    # As the radius grows from 0, the point leaves the centre along x/step.
    ray = jax.tree.map(jnp.multiply, x, given[1])
    ray = tree.scale(1 / jnp.maximum(tree.norm(ray), jnp.finfo(size.dtype).tiny ** 0.5), ray)
    formula = tree.add(nearest, tree.scale(jnp.where(radius == 0, radius, 0), jax.lax.stop_gradient(ray)))
    return numerics.nan_unless((radius >= 0) & ~unfinished, numerics.with_derivative(nearest, formula))


def _damp(multiplier: Array, x: PyTree, rate: PyTree) -> PyTree:
    return jax.tree.map(lambda v, r: v * numerics.quotient(r, r + multiplier.astype(r.dtype)), x, rate)


def _excess(multiplier: Array, given: tuple[PyTree, PyTree]) -> Array:
    u = _damp(multiplier, *given)
    return tree.dot(u, u) - 1

"""The simplex and the l1 ball, which both subtract one threshold from every entry."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.node import static
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics
from gdjax.sets.base import BuiltIn


class Simplex(BuiltIn):
    """{x : x ≥ 0, Σx = total}, over all leaves jointly, or for each slice along `axis`.

    >>> Simplex().project([1, 0.5, -2])
    Array([0.75, 0.25, 0.  ], dtype=float32)
    """

    total: Any = 1.0
    axis: layout.Axis = static(default=None)

    takes_l1 = True

    def __post_init__(self) -> None:
        self._set(total=checks.number("total", self.total), axis=layout.axis(self.axis))

    def bind(self, x: PyTree) -> "Simplex":
        layout.check_real(self, x)
        layout.check_axis(self, self.axis, x)
        return self

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        return layout.along(self.axis, lambda y, s: threshold(y, s, self.total)[0], x, step)

    def support(self, v: PyTree) -> Array:
        return self.total * tree.total(layout.along(self.axis, numerics.most, tree.widen(v)))

    def prox_l1(self, x: PyTree, step: Any, weight: PyTree) -> PyTree:
        # Here the penalty is linear, and its part that is common to all entries is constant.
        common = numerics.least(weight)
        return self.prox(jax.tree.map(lambda v, s, w: v - s * (w - common), x, layout.steps(step, x), weight), step)

    def conjugate_l1(self, v: PyTree, x: PyTree, weight: PyTree) -> Array:
        return self.support(tree.sub(v, weight))


class L1Ball(BuiltIn):
    """{x : ‖x‖₁ ≤ radius}, over all leaves jointly, or for each slice along `axis`.

    >>> L1Ball(2).project([-3, 2, 0.5])
    Array([-1.5,  0.5,  0. ], dtype=float32)
    """

    radius: Any = 1.0
    axis: layout.Axis = static(default=None)

    takes_l1 = True

    def __post_init__(self) -> None:
        self._set(radius=checks.number("radius", self.radius, finite=False), axis=layout.axis(self.axis))

    def bind(self, x: PyTree) -> "L1Ball":
        layout.check_axis(self, self.axis, x)
        return self

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        return layout.along(self.axis, self._nearest, x, step)

    def _nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        sizes = jax.tree.map(jnp.abs, x)
        inside = (tree.total(sizes) <= self.radius) & (self.radius > 0)
        sizes, _ = threshold(sizes, step, jnp.where(inside, 0, self.radius), floor=0.0)
        signed = jax.tree.map(lambda v, size: numerics.sign(v) * size, x, sizes)
        unsigned_zeros = jax.tree.map(lambda v: jnp.where(v == 0, 0, v), signed)
        return tree.where(inside, x, numerics.with_derivative(unsigned_zeros, signed))

    def support(self, v: PyTree) -> Array:
        return numerics.times(self.radius, tree.total(layout.along(self.axis, tree.max_abs, v)))


def threshold(x: PyTree, step: PyTree | None, total: Any, floor: float | None = None) -> tuple[PyTree, Array]:
    """max(x − τ·step, 0) with the τ (≥ floor) at which it sums to `total`, and that τ.

    This is Michelot's iteration, which drops entries until those that are left stay positive. τ is held as its
    distance below a pivot, the least breakpoint xᵢ/stepᵢ that is left. The answer is then a sum of terms ≥ 0,
    and adds up to `total` however large x is.
    """
    dtype, slack = tree.real_dtype(x), 4 * tree.eps(x)
    given, structure = jax.tree.flatten(x)
    values, total = [leaf.astype(dtype) for leaf in given], jnp.asarray(total, dtype)
    weights = [dtype.type(1)] * len(values) if step is None else jax.tree.leaves(numerics.centred(step))
    ys, ss, mass = jax.lax.stop_gradient((values, weights, total))
    breaks = ys if step is None else [y / s for y, s in zip(ys, ss, strict=True)]
    pairs, top = list(zip(breaks, ss, strict=True)), numerics.most(breaks)

    def drop(state: Any) -> Any:
        pivot, rise, *_ = state
        left = [jnp.where(b - pivot >= rise * (1 - slack), b, top) for b in breaks]
        pivot = numerics.least(left)
        excess = tree.total([s * jnp.maximum(b - pivot, 0) for b, s in pairs]) - mass
        weight = tree.total([jnp.where(b >= pivot, s, 0) for b, s in pairs])
        rise = jnp.where(jnp.abs(excess) <= slack / 2 * mass, 0, excess / weight)
        return pivot, rise, (rise > 0) & (pivot < top)

    start = top - mass if step is None else numerics.most([b - mass / s for b, s in pairs])
    pivot, rise, _ = jax.lax.while_loop(lambda s: s[2], drop, (start, jnp.zeros_like(top), jnp.ones_like(top, bool)))
    rise = jnp.where(mass >= 0, rise if floor is None else jnp.maximum(rise, floor - pivot), jnp.nan)
    pivot = jnp.where(mass >= 0, pivot, jnp.nan)
    nearest = [jnp.where(b < pivot, 0, s * (jnp.where(b > pivot, b - pivot, 0) - rise)) for b, s in pairs]

    def kept(leaves: list[Any]) -> list[Array]:
        return [jnp.where(b < pivot, 0, leaf) for b, leaf in zip(breaks, leaves, strict=True)]

    tau = numerics.quotient(tree.total(kept(values)) - total, tree.total(kept(weights)))
    formula = kept([v - tau * s for v, s in zip(values, weights, strict=True)])
    result = numerics.with_derivative(nearest, numerics.nan_unless(mass >= 0, formula))
    return jax.tree.unflatten(structure, tree.cast_like(result, given)), pivot + rise

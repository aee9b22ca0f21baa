"""A set and a penalty on the same leaves, where the proximal map of their sum is known exactly."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import static
from gdjax._core.prox import Prox
from gdjax._core.tree import PyTree
from gdjax.penalties import ElasticNet, GroupL2
from gdjax.sets import layout, numerics
from gdjax.sets.box import NonNegative
from gdjax.sets.l2_ball import L2Ball


class Elastic(Prox):
    """A set plus Σ l1ᵢ|xᵢ| + l2ᵢxᵢ², with one `ElasticNet` for each leaf."""

    within: Any
    nets: tuple[ElasticNet, ...]
    uniform: bool = static()

    def _weights(self, name: str, x: PyTree) -> PyTree:
        weights = [0.0 if getattr(net, name) is None else getattr(net, name) for net in self.nets]
        return layout.steps(jax.tree.unflatten(jax.tree.structure(x), weights), x)

    def _has(self, name: str) -> bool:
        return any(getattr(net, name) is not None for net in self.nets)

    def prox(self, x: PyTree, step: Any) -> PyTree:
        point = tree.widen(x)
        l1 = self._weights("l1", point)
        if self._has("l2"):  # completing the square turns it into a shorter step from a shrunken point
            steps = layout.steps(step, point)
            factor = jax.tree.map(lambda s, w: 1 / (1 + 2 * s * w), steps, self._weights("l2", point))
            point = jax.tree.map(jnp.multiply, point, factor)
            if not layout.is_scalar(step):
                step = jax.tree.map(jnp.multiply, steps, factor)
            elif self.uniform:
                step = step * jax.tree.leaves(factor)[0]
            else:  # The factors are the metric. The step, which may be 0, goes into the weights.
                l1 = tree.scale(step, l1)
                step = jax.tree.map(lambda y, c: c + jnp.zeros_like(y.real), point, factor)
        nearest = self.within.prox_l1(point, step, l1) if self._has("l1") else self.within.prox(point, step)
        valid = functools.reduce(operator.and_, [net.valid for net in self.nets])
        return tree.cast_like(numerics.nan_unless(valid, nearest), x)

    def metric(self, step: PyTree) -> PyTree:
        return self.within.metric(step)

    def value(self, x: PyTree) -> Array:
        return tree.total([net.value(leaf) for net, leaf in zip(self.nets, jax.tree.leaves(x), strict=True)])

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        v, x = tree.widen((v, x))
        slope = jax.tree.map(jnp.multiply, self._weights("l2", x), x)  # the square lies above its tangent at x
        rest = tree.add_scaled(v, -2, slope)
        if self._has("l1"):
            bound = self.within.conjugate_l1(rest, x, self._weights("l1", x))
        else:
            bound = self.within.conjugate(rest, x)
        bound += tree.dot(slope, x)
        if not (self.uniform and self._has("l2") and self.convex):
            return bound
        # With a square on every leaf the supremum is attained, at a proximal point, even on an unbounded set.
        net = self.nets[0]
        step = 1 / (2 * jnp.where(net.l2 > 0, net.l2, 1))
        plain = self.replace(nets=tuple(net.replace(l2=None) for net in self.nets))
        best = plain.prox(tree.scale(step, v), step)
        attained = tree.dot(v, best) - self.value(best) + 4 * tree.eps(x) * tree.abs_dot(v, best)
        return jnp.where(net.l2 > 0, jnp.fmin(bound, attained), bound)

    @property
    def bounded(self) -> bool:
        return self.within.bounded or (self.uniform and self._has("l2") and self.convex)

    @property
    def convex(self) -> bool:
        return self.within.convex

    @property
    def separable(self) -> bool:
        return self.within.separable


class Grouped(Prox):
    """`GroupL2` on the non-negative orthant (project, then shrink) or on a ball about 0 (shrink, then project)."""

    within: NonNegative | L2Ball
    penalty: GroupL2

    def prox(self, x: PyTree, step: Any) -> PyTree:
        if isinstance(self.within, NonNegative):
            return self.penalty.prox(self.within.prox(x, step), step)
        return self.within.prox(self.penalty.prox(x, step), step)

    def metric(self, step: PyTree) -> PyTree:
        return self.penalty.metric(step)

    def value(self, x: PyTree) -> Array:
        return self.penalty.value(x)

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        if isinstance(self.within, NonNegative):
            return self.penalty.conjugate(self.within.prox(v, 1.0), x)
        return self.within.support(self.penalty.prox(v, 1.0))

    @property
    def bounded(self) -> bool:
        return self.within.bounded


def penalise(within: Prox, on_leaf: list[Any], whole: bool, x: PyTree) -> Prox:
    """The set plus the penalty (or None) on each of its leaves. `whole`: one penalty has the set's own subtree."""
    first = on_leaf[0]
    if all(penalty is None or isinstance(penalty, ElasticNet) for penalty in on_leaf):
        nets = tuple(ElasticNet(None, None) if penalty is None else penalty for penalty in on_leaf)
        term = Elastic(within, nets, all(penalty is first for penalty in on_leaf))
        l1_fits = not term._has("l1") or getattr(within, "takes_l1", False)
        if l1_fits and (not term._has("l2") or term.uniform or getattr(within, "weighted", False)):
            return term
    elif whole and isinstance(first, GroupL2):
        ball = isinstance(within, L2Ball) and within.center is None and within.axis in (None, first.axis)
        if ball or isinstance(within, NonNegative):
            return Grouped(within, first)  # type: ignore[arg-type]
    names = sorted({type(penalty).__name__ for penalty in on_leaf if penalty is not None})
    raise ValueError(
        f"`penalty` ({', '.join(names)}) and `constraint` ({type(within).__name__}) act on the same leaf of x, and "
        "their joint proximal map is not known exactly. Add the penalty to f instead, or put them on different leaves."
    )

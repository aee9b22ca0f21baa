"""Intersections of boxes, simplices, l1 balls and linear constraints, posed as one problem on one vector."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import tree
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics
from gdjax.sets.base import BuiltIn, surely_bounded
from gdjax.sets.box import Box
from gdjax.sets.dual_newton import Polytope
from gdjax.sets.simplex import L1Ball, Simplex

_MAX_SLICE_ENTRIES = 2**19  # of the matrix that has a row for each slice of a set with an axis


class Rows:
    """A set given by the rows of a matrix."""

    equal = False

    def blocks(self, x: PyTree) -> tuple[list[Any], Any]:
        """The coefficients of each leaf of x, with shape (rows, *leaf.shape), and the right-hand sides."""
        raise TypeError(f"{type(self).__name__} must define blocks(self, x).")

    def check(self, x: PyTree) -> Any:
        layout.check_real(self, x)
        self.blocks(x)
        return self

    def matrix(self, x: PyTree) -> tuple[Array, Array]:
        (blocks, limits), dtype = self.blocks(x), tree.real_dtype(x)
        flat = [jnp.asarray(block, dtype).reshape(len(block), np.prod(block.shape[1:], dtype=int)) for block in blocks]
        return jnp.concatenate(flat, axis=1), jnp.asarray(limits, dtype)


class Polyhedral(BuiltIn):
    """The intersection of sets that pass `is_polyhedral`."""

    members: tuple[Any, ...]

    takes_l1 = True

    def nearest(self, x: PyTree, step: PyTree | None, shift: PyTree | None = None) -> PyTree:
        """With `shift`, the term Σ shiftᵢ|uᵢ| / stepᵢ is added."""
        polytope, split = self._pose(x, shift is not None)
        point, metric = layout.ravel(x), None if step is None else layout.ravel(step)
        if split:
            amount = 0 if shift is None else _ravel_as(shift, x)
            tiny = jnp.finfo(point.dtype).tiny  # so that an entry at 0 moves one of its parts, not both
            point = jnp.concatenate([point - amount, point + amount + tiny])
            metric = None if metric is None else jnp.tile(metric, 2)
        if polytope.equal:
            u = polytope.nearest(point, metric)
        else:
            u = numerics.clip(point, polytope.lower, polytope.upper)
            u = numerics.nan_unless(jnp.all(polytope.lower <= polytope.upper), u)
        return layout.unravel(jnp.add(*jnp.split(u, 2)) if split else u, x)

    def support(self, v: PyTree, weight: PyTree | None = None) -> Array:
        v = tree.widen(v)
        polytope, split = self._pose(v, weight is not None)
        amount, direction = 0 if weight is None else _ravel_as(weight, v), layout.ravel(v)
        return polytope.support(jnp.concatenate([direction - amount, direction + amount]) if split else direction)

    def prox_l1(self, x: PyTree, step: Any, weight: PyTree) -> PyTree:
        steps = layout.steps(step, x)
        return self.nearest(x, None if layout.is_scalar(step) else steps, jax.tree.map(jnp.multiply, steps, weight))

    def conjugate_l1(self, v: PyTree, x: PyTree, weight: PyTree) -> Array:
        return self.support(v, weight)

    @property
    def bounded(self) -> bool:
        """Only the numbers decide it. One set alone, or equalities alone, speak for themselves."""
        return len(self.members) > 1 and not all(getattr(m, "equal", False) for m in self.members)

    @property
    def may_be_unbounded(self) -> bool:
        return not any(map(surely_bounded, self.members))

    def _pose(self, x: PyTree, has_l1: bool) -> tuple[Polytope, bool]:
        """The problem, and whether it is split: with |u| in it, u is the sum of a part ≥ 0 and a part ≤ 0."""
        n, dtype = tree.size(x), tree.real_dtype(x)
        split = has_l1 or any(isinstance(member, L1Ball) for member in self.members)
        boxes: list[Any] = [[_ravel_as(b, x) for b in m.bounds(x)] for m in self.members if isinstance(m, Box)]
        boxes += [[0, np.inf] for member in self.members if isinstance(member, Simplex)]
        lower = functools.reduce(numerics.larger, [b[0] for b in boxes], jnp.full(n, -np.inf, dtype))
        upper = -functools.reduce(numerics.larger, [-b[1] for b in boxes], jnp.full(n, -np.inf, dtype))
        if split:
            lower, upper = (jnp.concatenate([jnp.where(b > 0, b, 0), jnp.where(b > 0, 0, b)]) for b in (lower, upper))
        rows, limits, equal = [jnp.zeros((0, len(lower)), dtype)], [jnp.zeros(0, dtype)], []
        for member in self.members:
            if isinstance(member, Rows):
                block, limit = member.matrix(x)
            elif isinstance(member, Simplex | L1Ball):
                block = _slices(member.axis, x)
                limit = jnp.full(len(block), member.total if isinstance(member, Simplex) else member.radius, dtype)
            else:
                continue
            mirror = -block if isinstance(member, L1Ball) else block
            rows.append(jnp.concatenate([block, mirror], axis=1) if split else block)
            limits.append(limit)
            equal += [isinstance(member, Simplex) or getattr(member, "equal", False)] * len(block)
        # XLA would take seconds to fold sums over long rows that it knows to be constant.
        matrix = jax.lax.optimization_barrier(jnp.concatenate(rows))
        return Polytope(lower, upper, matrix, jnp.concatenate(limits), tuple(equal)), split


def is_polyhedral(member: Any, x: PyTree) -> bool:
    if any(map(jnp.iscomplexobj, jax.tree.leaves(x))):
        return False
    if isinstance(member, Simplex | L1Ball):
        return member.axis is None or _labels(member.axis, x)[1] * tree.size(x) <= _MAX_SLICE_ENTRIES
    return isinstance(member, Box | Rows)


def _ravel_as(values: PyTree, x: PyTree) -> Array:
    return layout.ravel(jax.tree.map(lambda v, leaf: jnp.broadcast_to(v, leaf.shape), values, x))


def _labels(axis: layout.Axis, x: PyTree) -> tuple[list[np.ndarray], int]:
    """For each leaf, the numbers of its slices along the axis (to be broadcast), and the count of them all."""
    labels, count = [], 0
    for leaf in jax.tree.leaves(x):
        inner = layout.axes(axis, leaf)
        shape = [1 if a in inner else size for a, size in enumerate(leaf.shape)]
        labels.append(count + np.arange(np.prod(shape, dtype=int)).reshape(shape))
        count += labels[-1].size
    return labels, count


def _slices(axis: layout.Axis, x: PyTree) -> Array:
    """A row of ones for each slice."""
    if axis is None:
        return jnp.ones((1, tree.size(x)), tree.real_dtype(x))
    labels, count = _labels(axis, x)
    return (_ravel_as(labels, jax.tree.leaves(x)) == jnp.arange(count)[:, None]).astype(tree.real_dtype(x))

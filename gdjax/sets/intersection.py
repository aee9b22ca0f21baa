"""`K1 & K2`: the choice of an algorithm for the projection on an intersection."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.node import static
from gdjax._core.prox import Prox
from gdjax._core.tree import PyTree
from gdjax.sets import custom, layout, numerics
from gdjax.sets.base import BuiltIn, Set
from gdjax.sets.box import Box
from gdjax.sets.l2_ball import L2Ball
from gdjax.sets.polyhedral import Polyhedral, Rows, is_polyhedral
from gdjax.sets.simplex import L1Ball, Simplex
from gdjax.sets.splitting import Splitting
from gdjax.sets.with_ball import WithBall


class Intersection(BuiltIn):
    """The points that lie in every member. Write it as `K1 & K2`.

    >>> (Simplex() & Box(upper=0.5)).project([3, 1, 0.75]).round(5)
    Array([0.5  , 0.375, 0.125], dtype=float32)
    """

    members: tuple[Any, ...]

    def bind(self, x: PyTree) -> Any:
        # Linear members are only checked: what they prepare is of use only if they are projected on alone.
        members = [m.check(x) if isinstance(m, Rows) else custom.prepare("constraint", m, x) for m in self.members]
        _refuse_if_empty(members, x)
        return _plan(members, x)

    def prox(self, x: PyTree, step: Any) -> PyTree:
        return self.bind(x).prox(x, step)

    def metric(self, step: PyTree) -> PyTree:
        return self.bind(step).metric(step)

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        return self.bind(x).conjugate(v, x)

    def support(self, v: PyTree) -> Array:
        return self.conjugate(v, self.project(v))

    def __repr__(self) -> str:
        return " & ".join(map(repr, self.members))


def intersect(*parts: Any) -> Intersection:
    for part in parts:
        if not isinstance(part, Set) and (isinstance(part, Prox | type) or not callable(part)):
            raise TypeError(
                f"`&` joins sets and projection functions, but got {checks.describe(part)}. Pass a penalty as "
                '`penalty`, and write `&` inside a partial pytree: {"w": K1 & K2}.'
            )
    return Intersection(sum((p.members if isinstance(p, Intersection) else (p,) for p in parts), ()))


class Boxes(Box):
    """Several boxes as one."""

    members: tuple[Box, ...] = ()

    may_be_unbounded = True

    def __init__(self, members: list[Box]) -> None:
        self._set(lower=None, upper=None, finite=True, members=tuple(members))

    def bounds(self, x: PyTree) -> tuple[PyTree, PyTree]:
        lowers, uppers = zip(*(member.bounds(x) for member in self.members), strict=True)
        tightest = functools.partial(functools.reduce, numerics.larger)
        return (
            jax.tree.map(lambda *each: tightest(each), *lowers),
            jax.tree.map(lambda *each: -tightest([-b for b in each]), *uppers),
        )


class Sliced(BuiltIn):
    """A box and sets that share an axis: each slice is a problem of its own."""

    box: Box
    members: tuple[Any, ...]
    axis: layout.Axis = static()

    bounded = True

    def _within(self, x: Array, lower: Array, upper: Array) -> Any:
        box = Box().replace(lower=lower, upper=upper)
        return _plan([box, *(member.replace(axis=None) for member in self.members)], x)

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        def nearest(y: Array, s: Array | None, *bounds: Array) -> Array:
            return self._within(y, *bounds).nearest(y, s)

        whole = jax.tree.map(layout.gather, (x, step, *self.box.bounds(x)))
        return jax.tree.map(layout.scatter, layout.along(self.axis, nearest, *whole), x)

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        def conjugate(w: Array, y: Array, *bounds: Array) -> Array:
            return self._within(y, *bounds).conjugate(w, y)

        v, x = tree.widen((v, x))
        whole = jax.tree.map(layout.gather, (v, x, *self.box.bounds(x)))
        return tree.total(layout.along(self.axis, conjugate, *whole))


def _plan(members: list[Any], x: PyTree) -> Any:
    """The most exact algorithm that these members allow."""
    boxes, others = [m for m in members if isinstance(m, Box)], [m for m in members if not isinstance(m, Box)]
    if len(boxes) > 1:
        return _plan([Boxes(boxes), *others], x)
    if len(members) == 1:
        return members[0].bind(x)
    axes = {_axis(member) for member in others}
    if len(axes) == 1 and None not in axes and not any(map(jnp.iscomplexobj, jax.tree.leaves(x))):
        return Sliced(boxes[0] if boxes else Box(), tuple(others), axes.pop())
    flat, curved = [m for m in members if is_polyhedral(m, x)], [m for m in members if not is_polyhedral(m, x)]
    if not curved:
        return Polyhedral(tuple(flat))
    ball = next((m for m in curved if isinstance(m, L2Ball) and m.axis is None), None)
    if ball is not None:
        at = next(i for i, member in enumerate(members) if member is ball)
        rest = _plan(members[:at] + members[at + 1 :], x)
        if rest.convex and not isinstance(rest, Splitting):
            return WithBall(ball, rest)
    return Splitting((*([_plan(flat, x)] if flat else []), *curved))


def _axis(member: Any) -> layout.Axis:
    """The axis along which a member is the same set on every slice, if there is one."""
    same = isinstance(member, Simplex | L1Ball) or (isinstance(member, L2Ball) and member.center is None)
    return member.axis if same else None


def _refuse_if_empty(members: list[Any], x: PyTree) -> None:
    """What a glance shows: bounds that cross, or that leave a simplex no room."""
    simplices = [m for m in members if isinstance(m, Simplex)]
    boxes = [m for m in members if isinstance(m, Box)]
    if not boxes or checks.is_traced((boxes, simplices)):
        return
    lowers, uppers = zip(*(box.spread(x) for box in boxes), strict=True)
    least = most = 0.0
    for i, leaf in enumerate(jax.tree.leaves(x)):
        lower = functools.reduce(np.maximum, [b[i] for b in lowers], 0.0 if simplices else -np.inf)
        upper = functools.reduce(np.minimum, [b[i] for b in uppers], np.inf)
        if np.any(lower > upper):
            raise ValueError(
                "The intersection is empty: a lower bound of one member exceeds an upper bound of another."
            )
        if simplices and leaf.size:
            least, most = least + np.mean(lower) * leaf.size, most + np.mean(upper) * leaf.size
    for simplex in simplices:
        if simplex.axis is None and not least * (1 - 1e-6) <= simplex.total <= most * (1 + 1e-6):
            raise ValueError(
                f"The intersection is empty: within the bounds x sums to between {least:g} and {most:g}, but the "
                f"Simplex has total {simplex.total:g}. Widen the bounds."
            )

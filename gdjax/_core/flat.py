"""A problem on a pytree, seen as a problem on one real vector."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core.node import Node, static
from gdjax._core.problem import Objective, Point, Problem
from gdjax._core.prox import Prox
from gdjax._core.traits import Traits
from gdjax._core.tree import PyTree


class Layout(Node):
    """Where each leaf lies in the vector. A complex leaf takes its real parts, then its imaginary parts."""

    treedef: Any = static()
    leaves: tuple[tuple[tuple[int, ...], bool], ...] = static()
    """The shape of each, and whether it is complex."""

    @classmethod
    def of(cls, x: PyTree) -> "Layout":
        leaves, treedef = jax.tree.flatten(x)
        return cls(treedef, tuple((leaf.shape, jnp.iscomplexobj(leaf)) for leaf in leaves))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * (1 + is_complex) for shape, is_complex in self.leaves)

    def ravel(self, x: PyTree) -> Array:
        parts = []
        for leaf, (_, is_complex) in zip(jax.tree.leaves(x), self.leaves, strict=True):
            parts += [leaf.real, leaf.imag] if is_complex else [leaf]
        return jnp.concatenate([part.ravel() for part in parts])

    def unravel(self, vector: Array) -> PyTree:
        leaves, at = [], 0
        for shape, is_complex in self.leaves:
            size = math.prod(shape)
            parts = [vector[at + i * size : at + (i + 1) * size].reshape(shape) for i in range(1 + is_complex)]
            leaves.append(jax.lax.complex(*parts) if is_complex else parts[0])
            at += size * len(parts)
        return jax.tree.unflatten(self.treedef, leaves)


class _FlatObjective(Objective):
    inner: Objective
    layout: Layout

    def evaluate(self, x: Array) -> Point:
        point = self.inner.evaluate(self.layout.unravel(x))
        return Point(x, point.value.astype(x.dtype), self.layout.ravel(point.grad))

    @property
    def traits(self) -> Traits:
        return self.inner.traits


class _FlatProx(Prox):
    inner: Prox
    layout: Layout

    def _steps(self, step: Array) -> PyTree:
        """One real step for each entry, complex entries included."""
        steps = self.layout.unravel(step)
        return jax.tree.map(lambda s: jnp.minimum(s.real, s.imag) if jnp.iscomplexobj(s) else s, steps)

    def prox(self, x: Array, step: Any) -> Array:
        return self.layout.ravel(self.inner.prox(self.layout.unravel(x), self._steps(step) if jnp.ndim(step) else step))

    def project(self, x: Array) -> Array:
        return self.layout.ravel(self.inner.project(self.layout.unravel(x)))

    def value(self, x: Array) -> Array:
        return self.inner.value(self.layout.unravel(x))

    def metric(self, step: Array) -> Array:
        steps = zip(jax.tree.leaves(self.inner.metric(self._steps(step))), self.layout.leaves, strict=True)
        return self.layout.ravel([jax.lax.complex(s, s) if is_complex else s for s, (_, is_complex) in steps])

    @property
    def convex(self) -> bool:
        return self.inner.convex

    @property
    def separable(self) -> bool:
        return self.inner.separable


def flatten(problem: Problem, layout: Layout) -> Problem:
    term = problem.term if problem.free else _FlatProx(problem.term, layout)
    return problem.replace(objective=_FlatObjective(problem.objective, layout), term=term)

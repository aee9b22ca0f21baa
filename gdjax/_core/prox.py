"""The one protocol through which methods see sets and penalties."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import Node
from gdjax._core.tree import PyTree


class Prox(Node):
    """A term h(x) of the objective that is handled by its proximal map. A set is 0 inside and ∞ outside."""

    def prox(self, x: PyTree, step: Any) -> PyTree:
        """argmin over u of h(u) + Σ (uᵢ − xᵢ)² / (2 stepᵢ), in the dtypes of x.

        `step` is a scalar ≥ 0, or a positive pytree like x that `metric` returned. The result is NaN where it
        cannot be had: the set is empty, or an inner iteration did not finish.
        """
        raise TypeError(f"{type(self).__name__} must define prox(self, x, step).")

    def project(self, x: PyTree) -> PyTree:
        """The nearest point at which h is finite."""
        return self.prox(x, 0.0)

    def value(self, x: PyTree) -> Array:
        """h(x), for x in the set."""
        return jnp.zeros((), tree.real_dtype(x))

    def slope(self, x: PyTree) -> PyTree:
        """A subgradient of `value` at x."""
        return jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), jax.grad(self.value)(x))

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        """An upper bound on sup over u of ⟨v, u⟩ − h(u), tight when v is a subgradient of h at x."""
        return jnp.array(jnp.inf, tree.real_dtype(x))

    def metric(self, step: PyTree) -> PyTree:
        """Steps, one for each entry of x and no larger than the given ones, that `prox` honours exactly."""
        least = functools.reduce(jnp.minimum, [jnp.min(s, initial=jnp.inf) for s in jax.tree.leaves(step)])
        return jax.tree.map(lambda s: jnp.full_like(s, least), step)

    def bind(self, x: PyTree) -> "Prox":
        """The term ready to run on points like x. Raises ValueError if it does not fit them."""
        return self

    @property
    def bounded(self) -> bool:
        """Whether `conjugate` can be finite. Known without looking at any number."""
        return False

    @property
    def convex(self) -> bool:
        """Whether h is known to be convex, so that the segment between two feasible points is feasible."""
        return True

    @property
    def separable(self) -> bool:
        """Whether `prox` treats each entry of x by itself."""
        return False


class Free(Prox):
    """No constraint and no penalty."""

    def prox(self, x: PyTree, step: Any) -> PyTree:
        return x

    def metric(self, step: PyTree) -> PyTree:
        return step

    @property
    def separable(self) -> bool:
        return True

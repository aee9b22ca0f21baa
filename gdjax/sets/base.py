"""What all sets share: `project`, `&`, and the handling of dtypes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, programs, sharding, tracing, tree
from gdjax._core.prox import Prox
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics


class Extensible(Prox):
    """Users' subclasses may declare fields, or write an `__init__` that sets attributes as usual."""

    def __init_subclass__(cls) -> None:
        has_init = "__init__" in vars(cls)
        super().__init_subclass__()
        if has_init and not is_built_in(cls):
            cls.__setattr__ = object.__setattr__  # type: ignore[method-assign, assignment]


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("gdjax.")


class Set(Extensible):
    """A closed convex set. For one of your own, declare its numbers as fields and define `project`.

    Define `support` too if the set is bounded, and `Result.gap` works on it. Write `convex = False` in the
    class if it is not convex.

    >>> import jax.numpy as jnp
    >>> class Cube(Set):
    ...     size: float
    ...     def project(self, x):
    ...         return jnp.clip(x, -self.size, self.size)
    ...     def support(self, v):
    ...         return self.size * jnp.abs(v).sum()
    """

    def project(self, x: PyTree) -> PyTree:
        """The point of the set that is nearest to x."""
        raise TypeError(f"{type(self).__name__} must define project(self, x).")

    def support(self, v: PyTree) -> Array:
        """The largest ⟨v, u⟩ over u in the set, or an upper bound on it."""
        return jnp.array(jnp.inf, tree.real_dtype(v))

    def prox(self, x: PyTree, step: Any) -> PyTree:
        return self.project(x)

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        return self.support(v)

    @property
    def bounded(self) -> bool:
        return type(self).support is not Set.support

    def __and__(self, other: Any) -> "Set":
        from gdjax.sets.intersection import intersect  # which is built from the subclasses of this class

        return intersect(self, other)

    def __rand__(self, other: Any) -> "Set":
        return self & other


class BuiltIn(Set):
    """A set of this package. Subclasses define `nearest`, and see no half precision."""

    weighted = True
    """Whether `nearest` honours any diagonal metric."""
    takes_l1 = False
    """Whether `prox_l1` and `conjugate_l1` are exact."""

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        """The u in the set with the least Σ (uᵢ − xᵢ)² / stepᵢ. A step of None is the Euclidean metric."""
        raise TypeError(f"{type(self).__name__} must define nearest(self, x, step).")

    def project(self, x: PyTree) -> PyTree:
        """The point of the set that is nearest to x, with the structure and dtypes of x.

        If the set is empty it raises ValueError, or returns NaN under a JAX transformation.
        """
        x = checks.point("x", x)
        bound = self.bind(x)
        nearest, failed = sharding.automatic(_project, bound, x, like=x)
        if not (tracing.is_tracing() or checks.is_traced(failed)) and failed:
            raise ValueError(
                f"No nearest point was found in this {type(self).__name__}: it is empty, or too thin for "
                f"{tree.real_dtype(x)}. Check that its constraints can all hold at once."
            )
        return nearest

    def prox(self, x: PyTree, step: Any) -> PyTree:
        wide = tree.widen(x)
        metric = layout.steps(step, wide) if self.weighted and not layout.is_scalar(step) else None
        return tree.cast_like(self.nearest(wide, metric), x)

    def metric(self, step: PyTree) -> PyTree:
        return step if self.weighted else super().metric(step)

    def prox_l1(self, x: PyTree, step: Any, weight: PyTree) -> PyTree:
        """`prox` with Σ weightᵢ|uᵢ| added. Thresholding first is right for boxes and for balls about 0."""
        return self.prox(
            jax.tree.map(lambda v, s, w: numerics.shrink(v, s * w), x, layout.steps(step, x), weight), step
        )

    def conjugate_l1(self, v: PyTree, x: PyTree, weight: PyTree) -> Array:
        """`conjugate` with Σ weightᵢ|uᵢ| added: the set answers for what the penalty's subgradient leaves."""

        def rest(v: Array, x: Array, w: Array) -> Array:
            return jnp.where(x == 0, numerics.shrink(v, w), v - w * numerics.sign(x))

        return self.conjugate(jax.tree.map(rest, v, x, weight), x)


def surely_bounded(term: Prox) -> bool:
    """Whether `bounded` is a fact, where for a polyhedron it is a possibility."""
    return term.bounded and not getattr(term, "may_be_unbounded", False)


@programs.jit
def _project(bound: Prox, x: PyTree) -> tuple[PyTree, Array]:
    nearest = bound.prox(x, 0.0)
    return nearest, tree.all_finite(x) & ~tree.all_finite(nearest)

"""The two quadratics that conjugate gradients minimises, and what counts as solved for each.

Quantities that belong to a column of b have the shape (1,) or (1, columns). The solver divides each column by
its `unit`, so that nothing overflows.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import Node, static
from gdjax._core.noise import noise
from gdjax.objectives.matrix import Matrix, per_row


def dots(u: Array, v: Array) -> Array:
    return jnp.sum(u * v, 0, keepdims=True)


def length(v: Array) -> Array:
    return jnp.sqrt(dots(v, v))


def relative(a: Array, b: Array) -> Array:
    """a/b, with 0/0 = 0."""
    return jnp.where(a == 0, 0, a / b)


class Equations(Node):
    """Ax = b for a symmetric positive semidefinite A, as the minimum of ½xᵀAx − bᵀx."""

    A: Matrix
    b: Array
    preconditioner: Any
    """A function that is near to multiplication by the inverse of the Hessian."""
    tol: Any
    """On ‖b − Ax‖/‖b‖."""
    slack: Any
    """What is accepted in place of `tol` where rounding allows no better."""

    @property
    def eps(self) -> float:
        return tree.eps(self.b)

    @property
    def growth(self) -> float:
        """The error may grow by the inverse of this before the method is taken not to apply."""
        return self.eps**0.5 / 16

    def size(self) -> Array:
        return jnp.max(abs(self.b), 0, keepdims=True)

    def start(self, unit: Array) -> Array:
        return jnp.zeros((self.A.shape[1], *self.b.shape[1:]), self.b.dtype)

    def applies(self) -> Array:
        """Whether A looks symmetric and has no negative diagonal entry. The true residual guards the rest."""
        diagonal = self.A.diagonal()
        scale = 1 / jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.inf))
        u, v = (scale * noise(len(scale), scale.dtype, seed) for seed in (1, 2))
        there, back = u * self.A.dot(v), v * self.A.dot(u)
        close = abs(jnp.sum(there - back)) <= self.eps**0.5 * (length(there) + length(back))[0]
        return close & jnp.all(diagonal >= 0)

    def descent(self, x: Array, r: Array, unit: Array) -> Any:
        """Minus the gradient, or None where that is r."""
        return None

    def curvature(self, p: Array, q: Array) -> Array:
        """The second derivative along p, given q = Ap."""
        return dots(p, q)

    def value(self, x: Array, r: Array, unit: Array) -> Array:
        return -dots(x, self.b / unit + r) / 2

    def residual(self, r: Array, g: Any, unit: Array) -> Array:
        """What `Result.residual` reports."""
        return relative(length(r), length(self.b / unit))

    def error(self, x: Array, r: Array, g: Any, unit: Array) -> Array:
        """At most 1 where the tolerance is met."""
        return relative(length(r), jnp.maximum(self.tol, self.eps**2) * length(self.b / unit))

    def excuses(self, x: Array, r: Array, g: Any, unit: Array, claimed: Array, stuck: Array) -> Array:
        """Whether the error is due to rounding.

        `claimed` says that the recurrence met its goal, and `stuck` that the true error did not follow.
        """
        return stuck & (length(r) <= self.slack * length(self.b / unit))

    def polish(self, x: Array, g: Any) -> Array:
        return x


class NormalEquations(Equations):
    """The minimum of ‖b − Ax‖² + ridge·‖x‖² − 2·tiltᵀx. AᵀA is never formed: residuals come from A.

    Here `slack` is the tolerance on the cosine of the angle between the residual and the columns of A.
    """

    ridge: Any = None
    tilt: Array | None = None
    reports_gradient: bool = static(default=False)

    @property
    def growth(self) -> float:
        return 0.0

    def size(self) -> Array:
        if self.tilt is None:
            return super().size()
        return jnp.max(abs(self.tilt / per_row(self.preconditioner.norms, self.tilt)), 0, keepdims=True)

    def start(self, unit: Array) -> Array:
        zero = super().start(unit)
        return self.polish(zero, self.descent(zero, self.b / unit, unit))

    def applies(self) -> Array:
        return jnp.array(True)

    def descent(self, x: Array, r: Array, unit: Array) -> Array:
        g = self.A.tdot(r) if self.ridge is None else self.A.tdot(r) - self.ridge * x
        return g if self.tilt is None else g + self.tilt / unit

    def curvature(self, p: Array, q: Array) -> Array:
        return dots(q, q) if self.ridge is None else dots(q, q) + dots(p, self.ridge * p)

    def value(self, x: Array, r: Array, unit: Array) -> Array:
        return self.curvature(x, r) if self.tilt is None else self.curvature(x, r) - 2 * dots(x, self.tilt / unit)

    def residual(self, r: Array, g: Array, unit: Array) -> Array:
        if not self.reports_gradient:
            return super().residual(r, g, unit)
        largest = jnp.max(abs(g), 0, keepdims=True)
        return 2 * length(relative(g, largest)) * largest * unit

    def error(self, x: Array, r: Array, g: Array, unit: Array) -> Array:
        # The two tests of LSQR (Paige and Saunders, 1982), on columns of length 1 or on orthonormal ones.
        misfit = jnp.sqrt(self.curvature(x, r))
        angle = relative(self.preconditioner.measure(g), self._cosine() * misfit)
        return (
            angle if self.tilt is not None else jnp.minimum(angle, relative(misfit, self.tol * length(self.b / unit)))
        )

    def excuses(self, x: Array, r: Array, g: Array, unit: Array, claimed: Array, stuck: Array) -> Array:
        terms = length(per_row(self.preconditioner.norms, x) * x)
        allowance = jnp.where(stuck, 16 * len(x) ** 0.5, 4) * self.eps * terms
        allowance += jnp.where(stuck, 16, 1) * self._cosine() * jnp.sqrt(self.curvature(x, r))
        # A small gradient bounds the error only if the columns are orthonormal.
        return (claimed | self.preconditioner.exact) & (self.preconditioner.measure(g) <= allowance)

    def polish(self, x: Array, g: Array) -> Array:
        """A Newton step, where that is free."""
        return x + self.preconditioner(g) if self.preconditioner.exact else x

    def _cosine(self) -> Array:
        return self.slack + 2 * self.eps * self.preconditioner.gain

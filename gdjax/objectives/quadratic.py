"""The quadratic whose minimiser solves Ax = b."""

from typing import Any

import jax
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.problem import Objective, Point
from gdjax.objectives import matrix


class Quadratic(Objective):
    """f(x) = ½xᵀAx − bᵀx, whose gradient is ½(A + Aᵀ)x − b.

    For symmetric positive semidefinite A its minimisers solve Ax = b; pass `convex=True` to get a proved gap.
    For any other A they do not: use `gdjax.solve`.

    >>> float(Quadratic([[2, 0], [0, 4]], [2, 4])(jax.numpy.ones(2)))
    -3.0
    """

    A: Any
    b: Any

    def __post_init__(self) -> None:
        A, b = matrix.system(("A", "b"), self.A, self.b)
        if A.shape[0] != A.shape[1]:
            raise ValueError(f"`A` must be square, but has shape {A.shape}. Use `LeastSquares(A, b)`.")
        # f depends on the symmetric part only, and with it one product gives both value and gradient.
        self._set(A=_symmetric_part(A), b=b)

    def __call__(self, x: Any) -> Array:
        return self.evaluate(checks.point("x", x)).value

    def evaluate(self, x: Array) -> Point:
        product = tree.matmul(self.A, x)
        return Point(x, tree.dot(x, product / 2 - self.b), (product - self.b).astype(x.dtype))

    def lipschitz(self, radius: Any) -> Array:
        """A bound on ‖∇f(x)‖ for ‖x‖ ≤ radius: the L of `theory.plan`."""
        return matrix.spectral_norm(self.A) * checks.number("radius", radius) + tree.norm(self.b)

    def check(self, x: Any) -> None:
        matrix.check_unknown(x, self.b.shape)

    @property
    def quadratic(self) -> bool:
        return True


@jax.jit
def _symmetric_part(A: Array) -> Array:
    return A / 2 + A.T / 2

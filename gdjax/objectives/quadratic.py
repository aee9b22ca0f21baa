"""The quadratic whose minimiser solves Ax = b."""

from typing import Any

from jax import Array

from gdjax._core import checks, sharding, tree
from gdjax._core.problem import Objective, Point
from gdjax.objectives import data


class Quadratic(Objective):
    """f(x) = ½xᵀAx − bᵀx, whose gradient is ½(A + Aᵀ)x − b.

    For symmetric positive semidefinite A its minimisers solve Ax = b; pass `convex=True` to get a proved gap.
    For any other A they do not: use `gdjax.solve`. A may be dense, SciPy sparse or BCOO.

    >>> float(Quadratic([[2, 0], [0, 4]], [2, 4])([1, 1]))
    -3.0
    """

    A: Any
    b: Any

    def __post_init__(self) -> None:
        # f depends on the symmetric part only, and with it one product gives both value and gradient.
        A, b = data.system(("A", "b"), self.A, self.b, symmetrise=True)
        self._set(A=A, b=b)

    def __call__(self, x: Any) -> Array:
        return data.value(self, "x", x)

    def evaluate(self, x: Array) -> Point:
        product = data.as_matrix(self.A).dot(x)
        return Point(x, tree.dot(x, product / 2 - self.b), (product - self.b).astype(x.dtype))

    def lipschitz(self, radius: Any) -> Array:
        """A bound on ‖∇f(x)‖ for ‖x‖ ≤ radius: the L of `theory.plan`."""
        norm, offset = sharding.automatic(lambda A, b: (data.spectral_norm(A), tree.norm(b)), self.A, self.b)
        return norm * checks.number("radius", radius) + offset

    def check(self, x: Any) -> None:
        data.check_unknown(x, self.b.shape)

    @property
    def quadratic(self) -> bool:
        return True

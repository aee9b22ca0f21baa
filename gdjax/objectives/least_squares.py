"""The sum of squared errors of a linear model."""

from typing import Any

import jax
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.problem import Objective, Point
from gdjax.objectives import matrix


class LeastSquares(Objective):
    """f(w) = ‖Xw − y‖², which is convex. y is a vector or has one column for each target.

    >>> float(LeastSquares([[1, 0], [1, 1], [1, 2]], [1, 2, 4])(jax.numpy.ones(2)))
    1.0
    """

    X: Any
    y: Any

    def __post_init__(self) -> None:
        X, y = matrix.system(("X", "y"), self.X, self.y)
        self._set(X=X, y=y)

    def __call__(self, w: Any) -> Array:
        return self.evaluate(checks.point("w", w)).value

    def evaluate(self, x: Array) -> Point:
        errors = tree.matmul(self.X, x) - self.y
        return Point(x, tree.dot(errors, errors), 2 * tree.matmul(errors.T, self.X).T.astype(x.dtype))

    def lipschitz(self, radius: Any) -> Array:
        """A bound on ‖∇f(w)‖ for ‖w‖ ≤ radius: the L of `theory.plan`."""
        moment = tree.norm(tree.matmul(self.y.T, self.X))
        return 2 * (matrix.spectral_norm(self.X) ** 2 * checks.number("radius", radius) + moment)

    def check(self, x: Any) -> None:
        matrix.check_unknown(x, self.X.shape[1:] + self.y.shape[1:])

    def prepare(self, steps: int) -> Objective:
        rows, columns = self.X.shape
        # Forming XᵀX costs about as much as one gradient for every eight columns.
        return _Reduced(self, *_moments(self.X, self.y)) if rows >= 2 * columns and 4 * steps >= columns else self

    @property
    def convex(self) -> bool:
        return True

    @property
    def quadratic(self) -> bool:
        return True

    @property
    def width(self) -> int:
        return self.y.size


class _Reduced(Objective):
    """A tall problem whose gradient comes from XᵀX, at a cost that does not depend on the number of rows.

    Values still come from X, where they do not cancel. Steps that use no value do not compute one.
    """

    full: LeastSquares
    hessian: Array
    moment: Array

    def evaluate(self, x: Array) -> Point:
        return Point(x, self.full.evaluate(x).value, (tree.matmul(self.hessian, x) - self.moment).astype(x.dtype))

    @property
    def quadratic(self) -> bool:
        return True


@jax.jit
def _moments(X: Array, y: Array) -> tuple[Array, Array]:
    return 2 * tree.matmul(X.T, X), 2 * tree.matmul(y.T, X).T

"""The sum of squared errors of a linear model."""

from typing import Any

import jax
from jax import Array

from gdjax._core import checks, sharding, tree
from gdjax._core.problem import Objective, Point
from gdjax._core.traits import Traits
from gdjax.objectives import data


class LeastSquares(Objective):
    """f(w) = ‖Xw − y‖², which is convex. y is a vector or has one column for each target.

    X may be dense, SciPy sparse or BCOO.

    >>> float(LeastSquares([[1, 0], [1, 1], [1, 2]], [1, 2, 4])(jax.numpy.ones(2)))
    1.0
    """

    X: Any
    y: Any

    def __post_init__(self) -> None:
        X, y = data.system(("X", "y"), self.X, self.y)
        self._set(X=X, y=y)

    def __call__(self, w: Any) -> Array:
        return data.value(self, "w", w)

    def evaluate(self, x: Array) -> Point:
        X = data.as_matrix(self.X)
        errors = X.dot(x) - self.y
        return Point(x, tree.dot(errors, errors), 2 * X.tdot(errors).astype(x.dtype))

    def lipschitz(self, radius: Any) -> Array:
        """A bound on ‖∇f(w)‖ for ‖w‖ ≤ radius: the L of `theory.plan`."""

        def norms(X: Any, y: Array) -> tuple[Array, Array]:
            return data.spectral_norm(X), tree.norm(data.as_matrix(X).tdot(y))

        norm, moment = sharding.automatic(norms, self.X, self.y)
        return 2 * (norm**2 * checks.number("radius", radius) + moment)

    def check(self, x: Any) -> None:
        data.check_unknown(x, self.X.shape[1:] + self.y.shape[1:])

    def prepare(self, steps: int) -> Objective:
        rows, columns = self.X.shape
        # Forming XᵀX costs about as much as one gradient for every eight columns.
        pays = isinstance(self.X, jax.Array) and rows >= 2 * columns and 4 * steps >= columns
        return _Reduced(self, *_moments(self.X, self.y)) if pays else self

    @property
    def convex(self) -> bool:
        return True

    @property
    def quadratic(self) -> bool:
        return True

    @property
    def traits(self) -> Traits:
        X = data.as_matrix(self.X)
        return Traits(width=self.y.size, products=2 * X.full * X.shape[1] * self.y.size)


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

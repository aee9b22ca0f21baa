"""`linear_regression`: a linear model, in one call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax import penalties
from gdjax._api import constrained_fit, solve, tables
from gdjax._core import checks, frames, sharding, tree
from gdjax._core.node import Node, static
from gdjax._core.result import Result, Status, warn_of_failure
from gdjax.objectives import design, sparse
from gdjax.objectives.matrix import per_row

_ADVICE = {
    Status.MAX_STEPS: "the weights are not yet the best. Raise `max_steps`, or loosen `tol`.",
    Status.STALLED: "the columns of X are too nearly dependent for this precision to determine the weights. Use "
    "float64 (NumPy data gets it), drop some columns, or add `penalty=penalties.L2(...)`.",
    Status.DIVERGED: "the iterates blew up. Check the constraint and the penalty, or use float64.",
    Status.BAD_START: "the squared errors overflow. Rescale the data, or use float64.",
    Status.INFEASIBLE: "no weights satisfy `constraint`. Check that the set is not empty.",
}
_complete = jax.jit(design.complete, static_argnums=2)


class LinearModel(Node):
    """What `linear_regression` returns: y ≈ X·weights + intercept. It is a pytree."""

    weights: Array
    """One row for each column of X, and one column for each column of y."""
    intercept: Array
    result: Result
    """How the fit ended. Its `x` is the weights, and its `value` the sum of squared errors plus any penalty."""
    center: Array
    """A point among the data. Predictions are made from there, where the intercept does not cancel."""
    level: Array
    """The prediction at `center`."""
    columns: tuple[Any, ...] | None = static()
    """The names of X's columns, if it had any."""

    def predict(self, X: Any) -> Any:
        """X·weights + intercept. Named columns are matched by name. A vector is one row, unless X had one column."""
        names = tables.column_names(X)
        if hasattr(X, "iloc") and X.ndim == 1 and self.columns:
            is_row = len(self.columns) > 1 and tuple(X.index) != tuple(range(len(X)))
            names = tuple(X.index) if is_row or set(X.index) == set(self.columns) else None
        if names is not None and self.columns is not None and names != self.columns:
            if unmatched := [name for name in self.columns if names.count(name) != 1]:
                raise ValueError(
                    f"`X` must have each column that the model was fitted on once, but not so {unmatched}."
                )
            X = X.loc[list(self.columns)] if X.ndim == 1 else X[list(self.columns)]
        X, n = tables.read("X", X), len(self.center)
        if X.ndim > 2 or (X.shape[-1:] != (n,) and (n > 1 or X.ndim == 2)):
            raise ValueError(f"`X` must have the {n} columns that the model was fitted on, but has shape {X.shape}.")
        if X.ndim < 2:
            predictions = self.predict(X.reshape(-1, n))
            return predictions if n == 1 and X.ndim else predictions[0]
        if isinstance(self.weights, np.ndarray) and isinstance(X, np.ndarray):
            return (X - self.center if self.center.any() else X) @ self.weights + self.level
        if isinstance(self.weights, np.ndarray) and sparse.is_scipy(X):
            return X @ self.weights + self.intercept
        weights, center, level = map(jnp.asarray, (self.weights, self.center, self.level))
        if isinstance(X, np.ndarray) and not checks.is_traced(center):
            return tree.matmul(X - np.asarray(center, float), weights) + level
        if isinstance(X, np.ndarray | jax.Array):
            return tree.matmul(design.minus(jnp.asarray(X), center), weights) + level
        return sparse.layout(sparse.canonical(X), weights.dtype).dot(weights) + self.intercept

    def __repr__(self) -> str:
        with np.printoptions(precision=6, threshold=8, edgeitems=3):
            return f"LinearModel\n  weights    {self.weights}\n  intercept  {self.intercept}\n{self.result}"


def linear_regression(
    X: Any,
    y: Any,
    *,
    constraint: Any = None,
    penalty: Any = None,
    intercept: bool = True,
    sample_weight: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool | int = False,
    progress: bool = False,
) -> LinearModel:
    """Minimise Σ sample_weightᵢ·(xᵢ·w + w₀ − yᵢ)² + penalty(w), over w in the constraint and any w₀.

    Features need no scaling. If several w fit equally well and there is no constraint or penalty, the one of least
    norm is returned. NumPy, SciPy and pandas data that is not float32 is fitted in float64 and answered in NumPy.

    Args:
        X: one row for each sample: an array, a DataFrame or a sparse matrix. A vector is one column.
        y: a vector, or one column for each target.
        constraint: a set from `sets` or a projection function, for the weights.
        penalty: a penalty from `penalties`. It is added to the sum of squared errors, not to their mean.
        intercept: whether to fit w₀, which is never constrained or penalised.
        sample_weight: one number ≥ 0 for each row.
        tol: the relative error allowed. By default 1e-10 in float64 and 1e-5 in float32; with a constraint, or a
            penalty other than `L2`, that of `minimize`.
        max_steps: the most steps of the method.
        history: record every step (True) or every so many steps (a number) in `result.history`.
        progress: show a progress bar.

    Returns:
        A `LinearModel`, which can be differentiated with respect to the data, the constraint and the penalty.

    >>> model = linear_regression([2000, 2001, 2002], [5, 7, 9])
    >>> model.weights.round(6), model.predict([2010]).round(6)
    (array([2.]), array([25.]))
    """
    options = solve.read_options(tol, max_steps, history, progress)
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"`intercept` must be True or False, but got {checks.describe(intercept)}.")
    given = {"X": X, "y": y}
    frames.check_aligned({**given, "sample_weight": sample_weight})
    X, y = tables.read("X", X), tables.read_dense("y", y)
    if X.ndim not in (1, 2):
        raise ValueError(f"`X` must be a matrix or a vector, but has shape {X.shape}. For a batch, use `vmap`.")
    X = X[:, None] if X.ndim == 1 else X
    tables.check_rows("y", y, "X", X.shape[0])
    weights = None if sample_weight is None else _sample_weights(sample_weight, X.shape[0])
    precision = tables.Precision.of(X, y, weights)
    with precision.scope():
        fit = functools.partial(_fit, bool(intercept), precision)
        model = precision.give(sharding.automatic(fit, X, y, weights, constraint, penalty, options))
    tables.refuse_bad_start(model.result, **given)
    warn_of_failure(model.result, _ADVICE)
    return model.replace(columns=tables.column_names(given["X"]))


def _fit(
    intercept: bool,
    precision: tables.Precision,
    X: Any,
    y: Any,
    weights: Any,
    constraint: Any,
    penalty: Any,
    options: Any,
) -> LinearModel:
    X = X if isinstance(X, np.ndarray | jax.Array) else sparse.canonical(X)
    source = design.prepare(X, weights, intercept, precision.dtype)
    means, target, mean = _complete(source.design, precision.put(y), intercept)
    source = source._replace(design=source.design.replace(means=means))
    if constraint is None and (penalty is None or isinstance(penalty, penalties.L2)):
        ridge = None if penalty is None else penalty.weight
        ridge = ridge.astype(precision.dtype) if isinstance(ridge, jax.Array) else ridge
        result = solve.least_squares(source, target, ridge, None, options.replace(reports_gradient=True))
    else:
        result = constrained_fit.fit(source, target, constraint, penalty, options)
    w, w0, level = _coefficients(source.design, result.x, mean, precision.output)
    return LinearModel(w, w0, result, source.design.shift, level, None)


@functools.partial(jax.jit, static_argnums=3)
def _coefficients(A: design.Design, w: Array, mean: Array | None, dtype: Any) -> tuple[Array, Array, Array]:
    """The weights, the intercept, and the prediction at A's shift."""
    level = jnp.zeros(w.shape[1:], w.dtype)
    if A.means is not None and mean is not None:
        level = mean - jnp.sum(per_row(A.means / A.mass * A.unit, w) * w, 0)
    return w.astype(dtype), (level - jnp.sum(per_row(A.shift, w) * w, 0)).astype(dtype), level


def _sample_weights(given: Any, rows: int) -> Any:
    weights = tables.read_dense("sample_weight", given)
    if weights.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"`sample_weight` must have one entry for each of the {rows} rows, but is {weights.shape}.")
    weights = (jnp if isinstance(weights, jax.Array) else np).broadcast_to(weights.reshape(-1), (rows,))
    if not checks.is_traced(weights):
        seen = np.asarray(weights)
        if not (allowed := (seen >= 0) & (seen < np.inf)).all():
            row = np.argmin(allowed)
            raise ValueError(f"`sample_weight` must be finite and ≥ 0, but is {seen[row]} in row {row}.")
        if not seen.any():
            raise ValueError("`sample_weight` is zero in every row. Give some row a positive weight.")
    return weights

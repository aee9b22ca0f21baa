"""`linear_regression` as a scikit-learn estimator. Install it with `pip install gdjax[sklearn]`."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gdjax._api.regression import linear_regression

__all__ = ["GDRegressor"]

_FORMATS = {"accept_sparse": ("csr", "csc", "coo"), "dtype": np.float64}


class GDRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Linear regression with any constraint or penalty. The arguments are those of `gdjax.linear_regression`.

    Attributes:
        coef_: the weights, with one row for each target if y is a matrix, as in `LinearRegression`.
        intercept_: the intercept.
        n_iter_: the steps taken, counting the first solve.
        result_: the `gdjax.Result`.

    >>> from gdjax import sets
    >>> GDRegressor(constraint=sets.L2Ball(1)).fit([[0], [1], [2]], [0, 2, 4]).coef_.round(6)
    array([1.])
    """

    def __init__(
        self,
        constraint: Any = None,
        penalty: Any = None,
        *,
        fit_intercept: bool = True,
        tol: float | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.constraint = constraint
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_steps = max_steps

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_FORMATS)
        model = linear_regression(
            X,
            y.astype(np.float64),
            constraint=self.constraint,
            penalty=self.penalty,
            intercept=self.fit_intercept,
            sample_weight=None if sample_weight is None else np.asarray(sample_weight, np.float64),
            tol=self.tol,
            max_steps=self.max_steps,
        )
        self.coef_, self.intercept_ = model.weights.T, model.intercept
        self.result_, self.n_iter_ = model.result, int(model.result.steps) + 1
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_FORMATS) @ self.coef_.T + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

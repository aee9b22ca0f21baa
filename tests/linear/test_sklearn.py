import numpy as np
import pytest
from sklearn import linear_model, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import check_estimator

from gdjax import penalties
from gdjax.sklearn import GDRegressor


@pytest.mark.slow
def test_it_is_a_scikit_learn_estimator():
    check_estimator(GDRegressor(), on_skip=None)


def test_a_grid_search_over_a_pipeline_agrees_with_ridge():
    rng = np.random.default_rng(0)
    X, strengths = rng.normal(size=(30, 8)), [0.1, 10.0, 1000.0]
    y = X @ rng.normal(size=8) / 2 + 2 * rng.normal(size=30)

    def scores(estimator, grid):
        steps = pipeline.Pipeline([("scale", preprocessing.StandardScaler()), ("fit", estimator)])
        return model_selection.GridSearchCV(steps, grid, cv=3).fit(X, y).cv_results_["mean_test_score"]

    ours = scores(GDRegressor(), {"fit__penalty": [penalties.L2(s) for s in strengths]})
    np.testing.assert_allclose(ours, scores(linear_model.Ridge(), {"fit__alpha": strengths}))

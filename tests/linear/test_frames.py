"""pandas' labels and NumPy's masks are honoured or refused, wherever data comes in."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from gdjax import Minibatches, linear_regression, objectives, sets, solve

X = pd.DataFrame({"a": [1, 4, 2, 8], "b": [True, False, False, True]}, index=list("pqrs"))
Y = 2.0 * X.a - X.b + 3
MASKED = np.ma.masked_equal([[1, -999], [0, 1]], -999)


@pytest.mark.parametrize(
    "call",
    [
        lambda y: linear_regression(X, y),
        lambda y: linear_regression(X.to_numpy(float), Y, sample_weight=y),
        lambda y: solve(X, y),
        lambda y: objectives.LeastSquares(X, y),
        lambda y: Minibatches((X, y), size=2, key=0),
    ],
)
def test_the_same_rows_in_another_order_are_refused(call):
    with pytest.raises(ValueError, match="row labels of .* in another order"):
        call(Y[::-1])


def test_other_labels_pair_by_position_and_a_row_is_read_by_name():
    model = linear_regression(X, Y.reset_index(drop=True))
    np.testing.assert_allclose(model.weights, [2, -1])
    assert model.predict(pd.Series({"b": 1, "name": "text", "a": 5})) == pytest.approx(12)
    assert model.predict(pd.Series([5, 1])) == pytest.approx(12)
    with pytest.raises(ValueError, match=r"not so \['a'\]"):
        model.predict(pd.Series({"b": 1, "c": 5}))


@pytest.mark.parametrize("frame", [X, X.convert_dtypes()], ids=["mixed", "nullable"])
def test_columns_of_several_types_are_numbers_everywhere(frame):
    assert objectives.LeastSquares(frame, Y - 3)([2, -1]) == 0
    assert Minibatches(frame, size=4, key=0).batch(0).sum(0).tolist() == [15, 2]
    np.testing.assert_array_equal(sets.Polyhedron(frame, 1).G, X.to_numpy(float))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: objectives.LeastSquares(MASKED, [1, 2]), "`X` has masked"),
        (lambda: Minibatches(MASKED, size=1, key=0), "`arrays` has masked"),
        (lambda: sets.Box(MASKED), "`lower` has masked"),
        (lambda: sets.Affine(np.eye(2), MASKED[0]), "`b` has masked"),
        (lambda: Minibatches(np.arange(2) + 2**40, size=1, key=0), "overflow int32"),
        (lambda: linear_regression(X.to_records(index=False), Y), "records"),
    ],
)
def test_what_an_array_cannot_hold_is_refused(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()


def test_a_frame_of_sparse_columns_stays_sparse():
    group = np.arange(50_000) % 200
    dummies = pd.get_dummies(group, sparse=True)
    fit = lambda: linear_regression(dummies, group, intercept=False)  # noqa: E731
    np.testing.assert_allclose(fit().weights, np.arange(200), atol=1e-8)
    tracemalloc.start()
    fit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * dummies.size / 4

import re
import tracemalloc

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets, linear_model

from gdjax import ConvergenceWarning, linear_regression, penalties, sets

YEARS = np.arange(2000.0, 2025)


def table(seed=0, rows=25, n=2):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, n))
    return X, X @ rng.normal(size=n) + 3 + 0.1 * rng.normal(size=rows)


def least_norm(X, y, weights=None):
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    center, mean = np.average(X, 0, weights), np.average(y, 0, weights)
    w = np.linalg.lstsq(root[:, None] * (X - center), (root * (y - mean).T).T, rcond=1e-11)[0]
    return w, mean - center @ w


def assert_fits(model, w, intercept, tol):
    assert model.result.converged
    np.testing.assert_allclose(model.weights, w, atol=tol * np.abs(w).max())
    np.testing.assert_allclose(model.intercept, intercept, atol=tol * np.abs(intercept).max())


def test_a_line_far_from_the_origin(dtype):
    model = linear_regression(jnp.asarray(YEARS), jnp.asarray(2 * (YEARS - 2000) + 5))
    assert model.weights.dtype == dtype
    assert_fits(model, [2], -3995, 8 * np.finfo(dtype).eps)
    assert model.predict(2030) == pytest.approx(65)


def test_the_bound_includes_a_column_of_ones(dtype):
    X, y = jnp.asarray(np.c_[np.ones(25), YEARS]), 2 * (YEARS - 2000) + 5
    model = linear_regression(X, y, intercept=False, constraint=sets.L2Ball(100))
    np.testing.assert_allclose(model.weights, [-99.99998, 0.06414], rtol=1e-4)
    assert model.intercept == 0 and model.result.value / 25 == pytest.approx(194.875, rel=1e-5)
    assert 0 <= model.result.gap < (1e-2 if dtype == "float32" else 1e-9) * model.result.value


def test_tiny_data_with_a_bound():
    X, y = 1e-8 * jnp.array([[1, 2], [3, 4], [5, 7]]), 1e-8 * jnp.array([3, 1, 0])
    model = linear_regression(X, y, intercept=False, constraint=sets.NonNegative())
    np.testing.assert_allclose(model.weights, [0, 10 / 69], rtol=1e-4)


@pytest.mark.parametrize("scale", [1e4, 1e15])
def test_units_of_features_do_not_matter(dtype, scale):
    X, y = table()
    model = linear_regression(jnp.asarray(X * [scale, 1 / scale]), jnp.asarray(y))
    np.testing.assert_allclose(model.weights, least_norm(X, y)[0] / [scale, 1 / scale], rtol=50 * np.finfo(dtype).eps)


def test_collinear_features_far_from_the_origin_share_the_weight(dtype):
    celsius = 1000 + table()[0][:, 0]
    model = linear_regression(jnp.asarray(np.c_[celsius, 1.8 * celsius + 32]), jnp.asarray(3 * celsius))
    np.testing.assert_allclose(model.weights, np.array([1, 1.8]) * 3 / (1 + 1.8**2), rtol=1e-3)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        lambda t: t * 10**9,
        np.float32,
        jnp.asarray,
        lambda t: jnp.float32(t * 1e9),
        lambda t: sp.csr_array(t[:, None]),
    ],
    ids=["int64", "nanoseconds", "float32", "int32", "float32 nanoseconds", "sparse"],
)
def test_unix_timestamps(form):
    t = form(1_700_000_000 + 86_400 * np.arange(25))
    y = 2.0 * np.arange(25) + 5
    np.testing.assert_allclose(linear_regression(t, y).predict(t), y, atol=1e-2 if t.dtype == "float32" else 1e-5)


@given(st.integers(0, 10**6), st.integers(1, 6), st.booleans(), st.sampled_from([25, 5]))
def test_any_rank_gets_the_least_norm_fit(seed, rank, weighted, rows):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, 7)) * 10 ** rng.uniform(-1, 1, 7) + rng.normal(size=7)
    X[:, 0], y = 0.1, rng.normal(size=(rows, 2))
    weights = np.r_[1, 1, rng.integers(0, 4, rows - 2)] if weighted else None
    assert_fits(linear_regression(X, y, sample_weight=weights), *least_norm(X, y, weights), 1e-8)


def test_a_repeated_column_is_split_evenly_beside_a_tiny_one(dtype):
    a, b = table()[0].T
    model = linear_regression(jnp.asarray(np.c_[1e4 * a, 1e-4 * b, 1e4 * a]), jnp.asarray(a + b))
    np.testing.assert_allclose(model.weights, [5e-5, 1e4, 5e-5], rtol=1e-4)


def test_forms_of_data():
    X = np.c_[np.arange(25) % 4, np.arange(25) % 3 == 0]
    y = X @ [2, -1] + 7
    frame = pd.DataFrame({"count": pd.array(X[:, 0], "Int64"), "flag": X[:, 1].astype(bool)})
    for data, target in ((X.tolist(), y.tolist()), (X.astype("uint8"), y), (frame, pd.Series(y)), (X[::-1], y[::-1])):
        model = linear_regression(data, target)
        assert isinstance(model.weights, np.ndarray)
        assert_fits(model, [2, -1], 7, 1e-13)
    assert linear_regression(X, y[:, None]).predict(X).shape == (25, 1)
    model = linear_regression(frame, y)
    np.testing.assert_allclose(model.predict(frame[["flag", "count"]]), y)
    assert model.predict([1, 1]) == pytest.approx(8)
    with pytest.raises(ValueError, match="flag"):
        model.predict(frame.rename(columns={"flag": "other"}))
    with pytest.raises(ValueError, match="2 columns"):
        model.predict(np.ones((4, 3)))


@pytest.mark.parametrize(("order", "offset", "copies"), [("C", 0, 0.3), ("F", 0, 0.3), ("C", 1e6, 1.2)])
def test_a_large_table_is_copied_at_most_once(order, offset, copies):
    X, y = table(rows=10_000, n=60)
    X = np.asarray(X + offset, order=order)
    original = X.copy()
    assert_fits(linear_regression(X, y), *least_norm(X, y), 1e-9)
    tracemalloc.start()
    linear_regression(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < copies * X.nbytes
    np.testing.assert_array_equal(X, original)


def test_many_columns_need_no_factor():
    X, y = table(rows=12_000, n=400)
    model = linear_regression(X, y)
    assert 5 < model.result.steps < 20
    assert_fits(model, *least_norm(X, y), 1e-9)


def test_large_sparse_data_with_weights_and_a_ridge():
    rng = np.random.default_rng(0)
    X = sp.random_array((20_000, 5000), density=1e-3, format="csr", rng=rng)
    y, weights = rng.normal(size=20_000) + 4, rng.random(20_000)
    peer = linear_model.Ridge(0.5, solver="lsqr", tol=1e-13).fit(X, y, weights)
    model = linear_regression(X, y, sample_weight=weights, penalty=penalties.L2(0.5))
    assert_fits(model, peer.coef_, peer.intercept_, 1e-8)
    np.testing.assert_allclose(model.predict(X), peer.predict(X))


def nist(folder, name, degree):
    lines = (folder / "nist_linear" / f"{name}.dat").read_text().splitlines()
    certified = [float(line.split()[1]) for line in lines if re.match(r"\s*B\d+\s", line)]
    data = np.loadtxt(lines[60:])
    return data[:, 1:] ** np.arange(1, degree + 1), data[:, 0], np.array(certified)


@pytest.mark.parametrize(
    ("name", "degree"),
    [("Norris", 1), ("NoInt1", 1), ("Pontius", 2), ("Longley", 1), ("Wampler1", 5), ("Wampler4", 5), ("Filip", 10)],
)
@pytest.mark.slow
def test_nist_sets_come_within_a_digit_of_qr(reference_data, name, degree):
    X, y, certified = nist(reference_data, name, degree)
    intercept = name != "NoInt1"

    def error_of_qr(rows):
        Q, R = np.linalg.qr((np.c_[np.ones(len(y)), X] if intercept else X.reshape(len(y), -1))[rows])
        return max(abs(np.linalg.solve(R, Q.T @ y[rows]) / certified - 1))

    # QR's own error varies by more than a digit with the order of the rows, so take its typical one.
    typical = np.median([error_of_qr(np.random.default_rng(seed).permutation(len(y))) for seed in range(21)])
    model = linear_regression(X, y, intercept=intercept)
    found = np.r_[model.intercept, model.weights][-len(certified) :]
    assert max(abs(found / certified - 1)) <= 10 * typical


def test_float32_is_right_on_longley_and_owns_up_on_filip(reference_data):
    X, y, certified = nist(reference_data, "Longley", 1)
    np.testing.assert_allclose(linear_regression(jnp.asarray(X), y).weights, certified[1:], rtol=1e-3)
    X, y, _ = nist(reference_data, "Filip", 10)
    with pytest.warns(ConvergenceWarning, match="float64"):
        assert not linear_regression(jnp.asarray(X), y).result.converged


@pytest.mark.slow
def test_one_hot_and_wide_tables(reference_data):
    X, y = datasets.load_svmlight_file(str(reference_data / "tables" / "a9a.libsvm.gz"))
    expected = least_norm(X.toarray(), y)
    for data in (X, X.toarray()):
        assert_fits(linear_regression(data, y), *expected, 1e-9)
    colon = pd.read_csv(reference_data / "tables" / "colon_alon.csv.gz")
    X, y = colon.iloc[:, 1:], colon.iloc[:, 0] == "t"
    peer = linear_model.Ridge(1e4).fit(X, y)
    assert_fits(linear_regression(X, y, penalty=penalties.L2(1e4)), peer.coef_, peer.intercept_, 1e-9)


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"constraint": sets.L2Ball(1.0)}, lambda w: (0, [cp.norm2(w) <= 1])),
        ({"constraint": sets.L1Ball(1.5)}, lambda w: (0, [cp.norm1(w) <= 1.5])),
        ({"penalty": penalties.L1(20.0)}, lambda w: (20 * cp.norm1(w), [])),
    ],
    ids=["l2 ball", "l1 ball", "lasso"],
)
@pytest.mark.slow
def test_constrained_fits_on_a_raw_table_agree_with_cvxpy(reference_data, options, rule):
    data = pd.read_csv(reference_data / "tables" / "winequality-red.csv", sep=";").to_numpy()
    X, y, w, w0 = data[:, :-1], data[:, -1], cp.Variable(11), cp.Variable()
    term, constraints = rule(w)
    least = cp.Problem(cp.Minimize(cp.sum_squares(X @ w + w0 - y) + term), constraints).solve(cp.CLARABEL)
    model = linear_regression(X, y, **options)
    assert_fits(model, w.value, w0.value, 1e-3)
    assert model.result.value == pytest.approx(least, rel=1e-7)
    assert "penalty" in options or 0 <= model.result.gap < 1e-4 * least


def test_a_wide_lasso_with_weights_agrees_with_scikit_learn():
    X, y = table(rows=20, n=50)
    weights = np.arange(20) % 3 + 1.0
    peer = linear_model.Lasso(10 / (2 * weights.sum()), tol=1e-14, max_iter=10**5).fit(X, y, weights)
    model = linear_regression(X, y, penalty=penalties.L1(10.0), sample_weight=weights)
    assert_fits(model, peer.coef_, peer.intercept_, 1e-6)
    np.testing.assert_array_equal(model.weights == 0, peer.coef_ == 0)


def test_a_float32_lasso_on_raw_correlated_features_converges():
    """Against the conditions for a minimum: on the support, solved exactly, no other column pulls hard enough."""
    rng = np.random.default_rng(3)
    X = np.float32((0.02 * rng.normal(size=(400, 100)).cumsum(1) + 5) * 10 ** rng.uniform(-2, 3, 100))
    y = np.float32(X @ (rng.normal(size=100) / X.std(0)) / 30 + rng.normal(size=400))
    model = linear_regression(X, y, penalty=penalties.L1(5), intercept=False)
    assert model.result.converged and model.weights.dtype == np.float32 and not jax.config.jax_enable_x64
    X, y, w = (np.asarray(v, float) for v in (X, y, model.weights))
    used = X[:, w != 0]
    exact = np.linalg.solve(used.T @ used, used.T @ y - 2.5 * np.sign(w[w != 0]))
    assert np.abs(2 * X.T @ (used @ exact - y)).max() < 5.01
    assert np.linalg.norm(X @ w - used @ exact) < 1e-4 * np.linalg.norm(y)


def test_new_data_and_a_new_ridge_do_not_recompile(compilations):
    linear_regression(*table(), penalty=penalties.L2(1))
    with compilations() as seen:
        model = linear_regression(*table(1), penalty=penalties.L2(2.0), tol=None)
    assert not seen
    assert jax.tree.map(lambda leaf: leaf, model).result.converged


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda X, y: (X.assign(b=X.b.mask(X.index == 3)), y), "`X` has NaN in row 3, column 'b'"),
        (lambda X, y: (X, np.r_[y[:-1], np.inf]), "`y` has inf in row 24"),
        (lambda X, y: (X.assign(b="north"), y), "'north'.*row 0, column 'b'"),
        (lambda X, y: (X.assign(b=pd.Timestamp(0)), y), "Column 'b'.*dates"),
        (lambda X, y: ([[1, 2], [3, "x"]], [1, 2]), "row 1, column 1"),
        (lambda X, y: ([[1, 2], [3]], [1, 2]), "row 1"),
        (lambda X, y: (X, y[1:]), r"25 rows.*\(24,\)"),
        (lambda X, y: (X[:0], y[:0]), "empty"),
    ],
)
def test_bad_data_is_refused_by_name(change, words):
    X, y = table()
    with pytest.raises(ValueError, match=words):
        linear_regression(*change(pd.DataFrame(X, columns=["a", "b"]), y))


@pytest.mark.parametrize(("weights", "words"), [(-np.ones(25), "row 0"), (np.zeros(25), "zero"), ([1, 2], "25 rows")])
def test_bad_sample_weights_are_refused(weights, words):
    with pytest.raises(ValueError, match=words):
        linear_regression(*table(), sample_weight=weights)


def test_a_constant_column_under_a_one_sided_constraint_is_left_out():
    for seed in range(12):
        X, y = table(seed, 60, 6)
        X[:, 3] = 1
        model = linear_regression(X, y, constraint=sets.NonNegative())
        np.testing.assert_allclose(model.weights, scipy.optimize.nnls(X - X.mean(0), y - y.mean())[0], atol=1e-7)


@pytest.mark.parametrize("apart", [3e-5, 1e-5])
@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
@pytest.mark.slow
def test_nearly_equal_float32_columns_in_a_ball_are_right_or_not_converged(apart):
    statuses = []
    for seed in range(8):
        X, y = table(seed, 60, 6)
        X[:, 1] = X[:, 0] + apart * X[:, 1]
        X, y = X.astype("float32"), (X.sum(1) + np.sin(y) / 10).astype("float32")
        A, b = X - X.mean(0, dtype=float), y - y.mean(dtype=float)
        expected = np.linalg.solve(A.T @ A + 10 * apart**2 * np.eye(6), A.T @ b)
        result = linear_regression(X, y, constraint=sets.L2Ball(np.linalg.norm(expected))).result
        statuses.append(bool(result.converged))
        assert not result.converged or np.linalg.norm(result.x - expected) < 0.1 * np.linalg.norm(expected)
    assert all(statuses) or apart < 2e-5


def test_a_new_radius_or_tol_compiles_nothing(compilations):
    X, y = table()
    linear_regression(X, y, constraint=sets.L1Ball(0.1))
    with compilations() as seen:
        assert linear_regression(X, y, constraint=sets.L1Ball(0.2), tol=1e-3).result.converged
    assert not seen

"""Whole problems, against independent solvers and published answers."""

import contextlib
import warnings

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from benchmarks import datasets
from gdjax import ConvergenceWarning, methods, penalties, sets


def logistic(w, X, y):
    return jnp.mean(jnp.logaddexp(0, -y * (X @ w)))


def newton_logistic(X, y, ridge):
    w = np.zeros(X.shape[1])
    for _ in range(60):
        p = (1 - np.tanh(y * (X @ w) / 2)) / 2
        hessian = X.T * (p * (1 - p)) @ X / len(y) + 2 * ridge * np.eye(len(w))
        w -= np.linalg.solve(hessian, 2 * ridge * w - X.T @ (y * p) / len(y))
    return np.mean(np.logaddexp(0, -y * (X @ w))) + ridge * w @ w


@pytest.mark.parametrize("name", ["breast_cancer", "spambase"])
@pytest.mark.parametrize("as_penalty", [False, True])
def test_logistic_regression_on_raw_features(request, name, as_penalty):
    X, y = datasets.table(request.getfixturevalue("reference_data") if name == "spambase" else None, name)
    X, ridge = datasets.with_ones(X), 1e-5
    f = logistic if as_penalty else lambda w, X, y: logistic(w, X, y) + ridge * w @ w
    r = gdjax.minimize(f, np.zeros(X.shape[1]), args=(X, y), penalty=penalties.L2(ridge) if as_penalty else None)
    assert r.converged and r.value == pytest.approx(newton_logistic(X, y, ridge), rel=1e-5)


@pytest.mark.parametrize("name", ["BoxBOD", "Gauss3", "Hahn1", "Lanczos2", "MGH10", "Rat42", "Roszman1"])
@pytest.mark.slow
def test_nist_nonlinear_regression(x64, reference_data, name):
    fit = datasets.nist_fit(reference_data, name)
    for start in fit.starts:
        r = gdjax.minimize(fit.loss, start)
        assert r.converged and fit.reaches(r.value)


@pytest.mark.parametrize("number", [1, 5])
@pytest.mark.slow
def test_portfolio_frontiers(reference_data, number):
    mean, covariance, frontier = datasets.portfolio(reference_data, number)
    for least_return, variance in frontier[1::111]:
        constraint = sets.Simplex() & sets.Halfspace(-mean, -least_return)
        r = gdjax.minimize(lambda w: w @ covariance @ w, np.ones(len(mean)), constraint=constraint, convex=True)
        assert r.converged and r.x.dtype == "float32"
        assert r.value == pytest.approx(variance, rel=1e-3) and r.gap < r.value / 100


TERMS = {
    "orthant": ({"constraint": sets.NonNegative()}, lambda w: (0, [w >= 0])),
    "ball": ({"constraint": sets.L2Ball(0.5)}, lambda w: (0, [cp.norm(w) <= 0.5])),
    "l1 ball": ({"constraint": sets.L1Ball(0.5)}, lambda w: (0, [cp.norm1(w) <= 0.5])),
    "simplex": ({"constraint": sets.Simplex()}, lambda w: (0, [w >= 0, cp.sum(w) == 1])),
    "lasso": ({"penalty": penalties.L1(0.05)}, lambda w: (0.05 * cp.norm1(w), [])),
    "function": ({"constraint": lambda w: jnp.clip(w, -0.1, 0.1)}, lambda w: (0, [cp.abs(w) <= 0.1])),
}


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize(("n", "precision"), [(12, "float32"), (12, "float64"), (270, "float32")])
@pytest.mark.slow
def test_sets_and_penalties_on_correlated_features_in_mixed_units(term, n, precision):
    options, describe = TERMS[term]
    for seed in range(3 if n < 100 else 1):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(2 * n, n)) + 3 * rng.normal(size=(2 * n, 1))
        y = X @ rng.normal(size=n) / n**0.5 + rng.normal(size=2 * n)
        X, w = X * 10 ** rng.uniform(-2, 2, n), cp.Variable(n)
        penalty, region = describe(w)
        least = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) / (2 * n) + penalty), region).solve(cp.CLARABEL)
        with jax.enable_x64(precision == "float64"):
            r = gdjax.minimize(
                lambda w, X, y: jnp.mean((X @ w - y) ** 2), np.zeros(n), args=(X, y), convex=True, **options
            )
            assert r.converged and float(r.value) == pytest.approx(least, rel=2e-5 if precision == "float32" else 1e-7)
            assert float(r.value) - least <= r.gap + 1e-7 * least
            assert term not in ("orthant", "l1 ball", "lasso") or np.any(r.x == 0)


def raw_lasso(seed):
    rng = np.random.default_rng(seed)
    X = np.cumsum(rng.normal(size=(400, 100)), axis=1) / 3 + rng.uniform(0, 10, 100)
    y = X @ (rng.normal(size=100) * (rng.random(100) < 0.3)) + rng.normal(size=400)
    X = X * 10 ** rng.uniform(-2, 3, 100)
    return X, y, gdjax.minimize(gdjax.objectives.LeastSquares(X, y), np.zeros(100), penalty=penalties.L1(5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
def test_a_lasso_that_products_alone_cannot_solve_in_float32():
    assert sum(bool(raw_lasso(seed)[2].converged) for seed in range(30)) >= 26
    (X, y, r), w = raw_lasso(3), cp.Variable(100)
    least = cp.Problem(cp.Minimize(cp.sum_squares(X @ w - y) + 5 * cp.norm1(w))).solve(cp.CLARABEL)
    assert r.converged and r.value == pytest.approx(least, rel=1e-4)


def test_a_set_that_is_not_convex():
    A = np.diag([3.0, 1.0, 2.0])
    r = gdjax.minimize(lambda x: -x @ A @ x, [0, 1, 1], constraint=lambda x: x / jnp.linalg.norm(x))
    assert r.converged
    np.testing.assert_allclose(abs(r.x), [1, 0, 0], atol=1e-4)


@contextlib.contextmanager
def kinks():
    """The minimum of a kinked f may be reached without being confirmed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def test_the_corner_of_a_kinked_function():
    with kinks():
        r = gdjax.minimize(lambda x: abs(x[0] - 1) + 10 * abs(x[1] - 2), [0, 0])
    np.testing.assert_allclose(r.x, [1, 2], rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "term", "n", "method"),
    [
        ("deviations", None, 20, None),
        ("hinge", None, 20, None),
        ("deviations", "ball", 20, None),
        ("deviations", "orthant", 20, None),
        ("hinge", "lasso", 20, None),
        ("deviations", None, 300, None),
        ("deviations", "ball", 20, methods.Subgradient()),
    ],
)
@pytest.mark.slow
def test_kinked_objectives_come_within_a_thousandth(loss, term, n, method):
    options, describe = TERMS.get(term, ({}, lambda w: (0, [])))
    rng = np.random.default_rng(1)
    X = rng.normal(size=(200 + n, n)) + rng.normal(size=(200 + n, 1))
    y, w = X @ rng.normal(size=n) + 3 * rng.normal(size=200 + n), cp.Variable(n)
    X = X if method else X * 10 ** rng.uniform(-1, 1, n)
    f, expression = {
        "deviations": (lambda w: jnp.mean(abs(X @ w - y)), cp.abs(X @ w - y)),
        "hinge": (
            lambda w: jnp.mean(jnp.maximum(1 - np.sign(y) * (X @ w), 0)),
            cp.pos(1 - cp.multiply(np.sign(y), X @ w)),
        ),
    }[loss]
    penalty, region = describe(w)
    least = cp.Problem(cp.Minimize(cp.mean(expression) + penalty), region).solve(cp.CLARABEL)
    with kinks():
        r = gdjax.minimize(f, np.zeros(n), method=method, **options)
    assert r.value == pytest.approx(least, rel=1e-5 if r.converged else 1e-3)


@pytest.mark.parametrize("constraint", [None, sets.NonNegative()])
@pytest.mark.slow
def test_a_minimax_fit_to_raw_features_does_not_stop_on_the_first_kink(constraint):
    for seed in range(12):
        rng, w = np.random.default_rng(seed), cp.Variable(4, nonneg=constraint is not None)
        X = np.column_stack([np.ones(99), rng.uniform(20, 80, 99), rng.lognormal(10, 0.5, 99), rng.random(99) < 0.4])
        y = X @ [5e4, 800, 2, 1e4] + 1e4 * rng.standard_t(2, 99)
        least = 1e4 * cp.Problem(cp.Minimize(cp.norm_inf(X / X.max(0) @ w - y / 1e4))).solve(cp.CLARABEL)
        with kinks():
            r = gdjax.minimize(lambda w, X, y: abs(X @ w - y).max(), np.zeros(4), args=(X, y), constraint=constraint)
        assert r.value == pytest.approx(least, rel=1e-3) and r.steps < 5000, seed


def precision(n, seed, **options):
    """The likelihood of a Gaussian's precision matrix, on raw columns: a run, and the least value."""

    def f(x, S):
        T = jnp.zeros_like(S).at[np.tril_indices(n)].set(x)
        T += jnp.tril(T, -1).T
        return jnp.sum(S * T) - 2 * jnp.sum(jnp.log(jnp.diag(jnp.linalg.cholesky(T))))

    rng = np.random.default_rng(seed)
    S = np.cov((rng.normal(size=(60, n)) @ (np.eye(n) + 0.3 * rng.normal(size=(n, n))) * 10 ** rng.uniform(-1, 3, n)).T)
    x0 = np.eye(n)[np.tril_indices(n)]
    return gdjax.minimize(f, x0, args=(S,), max_steps=2000, **options), n + np.linalg.slogdet(S)[1]


@pytest.mark.parametrize("penalty", [None, penalties.L2(1e-9)])
@pytest.mark.slow
def test_a_run_keeps_clear_of_a_barrier(dtype, penalty):
    for seed in range(6):
        r, least = precision(8, seed, penalty=penalty)
        assert r.converged and r.value == pytest.approx(least, abs=0.01) and r.steps < 1000, seed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
def test_a_run_that_is_caught_on_a_barrier_claims_nothing():
    for seed in range(16):
        r, least = precision(16, seed)
        assert not r.converged or r.value == pytest.approx(least, abs=0.01), seed


@pytest.mark.slow
def test_a_lasso_on_dependent_one_hot_columns(x64):
    def f(w, X, y):
        return jnp.mean(jnp.logaddexp(0, -y * (X @ w)))

    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = np.hstack([np.eye(5)[rng.choice(5, 400, p=[0.5, 0.3, 0.1, 0.07, 0.03])] for _ in range(8)])
        y = np.sign(X @ rng.normal(size=40) + rng.logistic(size=400))
        r = gdjax.minimize(f, np.zeros(40), args=(X, y), penalty=gdjax.penalties.L1(1e-3))
        w = np.asarray(r.x)
        grad = -X.T @ (y / (1 + np.exp(y * (X @ w)))) / 400
        assert np.all(abs(grad + 1e-3 * np.sign(w)) <= 1e-3 * (w == 0) + 1e-7), seed
        assert r.converged, seed

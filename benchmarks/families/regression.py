"""`linear_regression` against scikit-learn, cvxpy and jaxopt, in plain calls on host arrays."""

import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import pandas as pd
from sklearn import datasets, linear_model

import gdjax
from benchmarks import harness
from gdjax import penalties, sets

ACCURACY = 1e-8
"""On f − f*, relative to its value at w = 0."""
TOLERANCES = tuple(10.0**-k for k in range(2, 13, 2))


def synthetic(rows, n, raw=False):
    """Raw features are correlated, of many sizes and off centre, and stored by columns as a DataFrame's are."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, n))
    if raw:
        X += rng.standard_normal((rows, 1)) + 3
    y = X @ rng.standard_normal(n) + rng.standard_normal(rows) + 1
    return np.asfortranarray(X * np.geomspace(0.1, 10, n)) if raw else X, y


def real(path):
    if path.name.startswith("a9a"):
        X, y = datasets.load_svmlight_file(str(path))
        return X.toarray(), y
    header = None if path.name.startswith("spambase") else 0
    table = pd.read_csv(path, sep=";" if path.name.startswith("wine") else ",", header=header)
    table = table.select_dtypes("number").dropna().to_numpy(float)
    return table[:, :-1].copy(), table[:, -1].copy()


def problems(options, shapes, files):
    found = {f"{s[0]:,} x {s[1]:,}{' raw' * (len(s) > 2)}": functools.partial(synthetic, *s) for s in shapes}
    if folder := harness.reference_data():
        found |= {name.split(".")[0]: functools.partial(real, folder / "tables" / name) for name in files}
    return ((name, *build()) for name, build in found.items() if options.only in name)


def judge(X, y, candidates, ridge=0.0, feasible=lambda w: True):
    """A test of weights against the best of the candidates, with the best intercept for each."""

    def value(w):
        return len(y) * np.var(y - X @ np.asarray(w)) + ridge * np.sum(np.square(w))

    least = min(value(w) for w in candidates)
    return lambda w: w is not None and feasible(w) and value(w) - least <= ACCURACY * (len(y) * np.var(y) - least)


def race(table, name, solvers, accurate):
    ours, *peers = harness.race(solvers, accurate, TOLERANCES).values()
    times = [1e3 * entry.seconds for entry in (ours, *peers)]
    table.row(name, ours.first_call, *times, ratio=min(times[1:]) / times[0])


def unconstrained(table, name, X, y, ridge):
    peer = linear_model.Ridge(ridge, solver="cholesky") if ridge else linear_model.LinearRegression()
    penalty = penalties.L2(ridge) if ridge else None
    solvers = {
        "gdjax": lambda tol: gdjax.linear_regression(X, y, penalty=penalty, tol=tol).weights,
        "peer": lambda tol: peer.fit(X, y).coef_,
    }
    race(table, name, solvers, judge(X, y, [solver(1e-12) for solver in solvers.values()], ridge))


@functools.partial(jax.jit, static_argnums=0)
def projected_gradient(order, X, y, radius, tol):
    X, y = X - X.mean(0), y - y.mean()
    project = {1: jaxopt.projection.projection_l1_ball, 2: jaxopt.projection.projection_l2_ball}[order]
    solver = jaxopt.ProjectedGradient(lambda w: jnp.mean((X @ w - y) ** 2), project, tol=tol, maxiter=5000)
    return solver.run(jnp.zeros(X.shape[1]), radius).params


def bounded(table, name, X, y, order):
    radius = np.linalg.norm(linear_model.Ridge().fit(X, y).coef_, order) / 2
    ball = {1: sets.L1Ball, 2: sets.L2Ball}[order](radius)

    def inside(w):
        return w * min(1, radius / np.linalg.norm(w, order))

    def conic(tol):
        w, w0, unit = cp.Variable(X.shape[1]), cp.Variable(), np.std(y)
        problem = cp.Problem(cp.Minimize(cp.sum_squares(X @ w + w0 - y / unit)), [cp.norm(w, order) <= radius / unit])
        try:
            problem.solve(cp.CLARABEL, tol_gap_rel=tol, tol_gap_abs=tol, tol_feas=tol)
        except cp.SolverError:
            return None
        return None if w.value is None else inside(w.value * unit)

    solvers = {
        "gdjax": lambda tol: gdjax.linear_regression(X, y, constraint=ball, tol=tol).weights,
        "cvxpy": conic,
        "jaxopt": lambda tol: projected_gradient(order, X, y, radius, tol),
    }
    candidates = [inside(w) for w in (solvers["gdjax"](None), conic(1e-10)) if w is not None]
    accurate = judge(X, y, candidates, feasible=lambda w: np.linalg.norm(w, order) <= radius * (1 + 1e-9))
    race(table, f"{name}, l{order} ball", solvers, accurate)


def run(options):
    if options.confirm:
        shapes, files = [(50_000, 30, True), (200_000, 60, True), (10_000, 800, True)], ["a9a.libsvm.gz"]
        small, small_files = [(3000, 30, True), (1000, 150)], ["spambase.data.gz"]
    else:
        shapes = [(20_000, 10), (100_000, 50), (500_000, 100), (20_000, 500), (20_000, 2000)]
        files = ["california_housing.csv.gz"]
        small, small_files = [(2000, 20), (5000, 50)], ["winequality-red.csv", *files]
    for title, ridge, target in (("LinearRegression", 0.0, "4"), ("Ridge with Cholesky", 1.0, "1, and aim for 2")):
        table = harness.Table(f"Regression, against {title}", "problem", "first call s", "gdjax ms", "peer ms")
        for name, X, y in problems(options, shapes, files):
            unconstrained(table, name, X, y, ridge)
        table.summary(target)

    table = harness.Table("Regression with ‖w‖ ≤ B", "problem", "first call s", "gdjax ms", "cvxpy ms", "jaxopt ms")
    with jax.enable_x64(True):
        for name, X, y in problems(options, small, small_files):
            for order in (2, 1):
                bounded(table, name, X, y, order)
    table.summary("5")

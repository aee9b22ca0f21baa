"""`minimize` under `vmap` and `grad`: many curve fits, a hypergradient, and a path of radii."""

import functools

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optimistix

import gdjax
from benchmarks import datasets, harness, peers, problems

TIMES = np.linspace(0, 4, 30)
CURVES = {
    "decay": (lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2], [1, 1, 0], [(1, 3), (0.5, 2), (-1, 1)]),
    "peak": (lambda p, t: p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2)), [1, 2, 1], [(1, 3), (1.5, 2.5), (0.5, 1.5)]),
    "saturation": (lambda p, t: p[0] * t / (p[1] + t), [1, 1], [(1, 3), (0.3, 2)]),
    "growth": (lambda p, t: p[0] / (1 + jnp.exp(p[1] * (p[2] - t))), [1, 1, 2], [(1, 3), (1.5, 3), (1.5, 2.5)]),
}


def row(table, name, entries, *cells):
    ours = entries.pop("gdjax")
    peer, theirs = min(entries.items(), key=lambda item: item[1].seconds)
    table.row(
        name, *cells, 1e3 * ours.seconds, theirs.tol and peer, 1e3 * theirs.seconds, ratio=theirs.seconds / ours.seconds
    )


def fit_curves(table, name, dtype):
    curve, start, ranges = CURVES[name]

    def model(p):
        return curve(p, TIMES.astype(p.dtype))

    rng = np.random.default_rng(0)
    truth = rng.uniform(*np.transpose(ranges), size=(10_000, len(start)))

    def residuals(p, y):
        return model(p) - y

    def f(p, y):
        return jnp.sum(residuals(p, y) ** 2)

    def batched(solver):
        return jax.jit(jax.vmap(solver, (None, 0, None)))

    levenberg = peers.from_optimistix(optimistix.LevenbergMarquardt, residuals)
    with jax.enable_x64(True):
        y = (np.asarray(jax.vmap(model)(truth)) + rng.normal(size=(10_000, len(TIMES))) / 20).astype(dtype)
        # The reference is Levenberg-Marquardt in float64, started at the truth.
        reference = jax.jit(jax.vmap(levenberg, (0, 0, None)))(truth, (y.astype(float),), 1e-10)[0]
        values = jax.jit(jax.vmap(f))
        least, first = (np.asarray(values(p, y.astype(float))) for p in (reference, 0 * truth + start))

    def right(x):
        with jax.enable_x64(True):
            excess = np.asarray(values(np.asarray(x, float), y.astype(float))) - least
        return excess <= (1e-8 if dtype == "float64" else 1e-4) * (first - least)

    with jax.enable_x64(dtype == "float64"):
        x0, data = jnp.array(start, dtype), (jnp.asarray(y),)
        solvers = {"gdjax": peers.ours(f), "BFGS": peers.from_optimistix(optimistix.BFGS, f), "LM": levenberg}
        calls = {key: functools.partial(batched(solver), x0, data) for key, solver in solvers.items()}
        entries = harness.race(calls, lambda result: right(result[0]).mean() >= 0.999)
        default = jax.jit(jax.vmap(lambda y: gdjax.minimize(f, x0, args=(y,))))
        result = default(*data)
        seconds = harness.best_times({"default": lambda: default(*data)})["default"]
    good = right(result.x)
    row(table, name, entries, dtype, f"{good.mean():.2%}", int(np.sum(result.converged & ~good)), 1e3 * seconds)


def hypergradient(table, name, problem):
    """Of the held-out loss with respect to the logarithm of the ridge weight."""
    X, y, _ = jax.tree.map(jnp.asarray, problem.data)
    train, held, f, x0 = (X[::2], y[::2]), (X[1::2], y[1::2]), problem.f, jnp.asarray(problem.x0)

    def differentiated(solver):
        def loss(log_ridge, train, held, tol):
            return f(solver(x0, (*train, jnp.exp(log_ridge)), tol)[0], *held, 0.0)

        return functools.partial(jax.jit(jax.grad(loss)), np.log(1e-3), train, held)

    @functools.cache
    def jaxopt_at(tol, linear_tol):
        # The solver is built anew inside the derivative, where a traced tolerance cannot be captured.
        solve = functools.partial(jaxopt.linear_solve.solve_cg, tol=linear_tol)
        solver = jaxopt.LBFGS(f, tol=tol, maxiter=peers.MAX_STEPS, implicit_diff_solve=solve)
        return differentiated(lambda x0, data, _: solver.run(x0, *data))

    calls = {"gdjax": differentiated(peers.ours(f))}
    calls |= {f"jaxopt, CG to {k} tol": lambda tol, k=k: jaxopt_at(tol, k * tol)(tol) for k in (1, 100)}
    kinds = {"optimistix BFGS": optimistix.BFGS, "optimistix LBFGS": optimistix.LBFGS}
    calls |= {key: differentiated(peers.from_optimistix(kind, f)) for key, kind in kinds.items()}

    x = peers.from_scipy(f)(x0, (*train, 1e-3), 0.0)[0]
    hessian = jax.jit(jax.hessian(f))(x, *train, 1e-3)
    x = x - np.linalg.solve(hessian, jax.grad(f)(x, *train, 1e-3))
    exact = -jax.grad(f)(x, *held, 0.0) @ np.linalg.solve(hessian, 2e-3 * x)
    row(table, name, harness.race(calls, lambda result: abs(result / exact - 1) <= 1e-5), x0.size)


def path(table, name, problem, largest):
    f, (x0, data), radii = (
        problem.f,
        jax.tree.map(jnp.asarray, (problem.x0, problem.data)),
        jnp.linspace(0, largest, 50),
    )

    def over_radii(solver):
        return functools.partial(jax.jit(jax.vmap(solver, (0, None, None))), radii, data)

    def ours(radius, data, tol):
        return peers.ours(f, constraint=gdjax.sets.L1Ball(radius))(x0, data, tol)[0]

    def theirs(radius, data, tol):
        projection = jaxopt.projection.projection_l1_ball
        radius = jnp.where(radius > 0, radius, radii[1])  # Its projection is NaN at 0, which is not held against it.
        return peers.from_jaxopt(jaxopt.ProjectedGradient, f, radius, projection=projection)(x0, data, tol)[0]

    calls = {"gdjax": over_radii(ours), "jaxopt": over_radii(theirs)}
    values = jax.jit(jax.vmap(lambda x: f(x, *data)))
    # The tangent plane at any point bounds the least value from below, whoever found the point.
    near = calls["gdjax"](0.0)
    slopes = jax.vmap(jax.grad(lambda x: f(x, *data)))(near)
    least = values(near) - jnp.sum(slopes * near, 1) - radii * abs(slopes).max(1)

    def accurate(x):
        close = (values(x) - least <= 1e-8 * (f(x0, *data) - least)) & (abs(x).sum(1) <= radii * (1 + 1e-12))
        return bool(np.all(close[1:]))

    row(table, name, harness.race(calls, accurate), x0.size)


def run(options):
    columns = ("gdjax ms", "fastest peer", "its ms")
    if options.only in "curve fits":
        defaults = ("right by default", "converged but off", "ms by default")
        table = harness.Table("10,000 curve fits", "curve", "dtype", *defaults, *columns)
        for name in ("saturation", "growth") if options.confirm else ("decay", "peak"):
            for dtype in ("float32", "float64"):
                fit_curves(table, name, dtype)
        table.summary("at least 2, with 99.9% right and no false success")
    with jax.enable_x64(True):
        if options.only in "hypergradient":
            table = harness.Table("A solve and its hypergradient, to 1e-5", "problem", "n", *columns)
            for name in ("wine",) if options.confirm else ("breast_cancer", "digits"):
                hypergradient(table, name, problems.classifier(None, name))
            shape = (2000, 400) if options.confirm else (4000, 100)
            hypergradient(table, "synthetic", problems.synthetic_classifier(*shape, 3))
            table.summary("at least 2")
        if options.only in "path":
            table = harness.Table("A path of 50 l1 balls", "problem", "n", *columns)
            if options.confirm:
                path(table, "breast cancer", problems.classifier(None, "breast_cancer", ridge=0.0), 10.0)
            else:
                path(table, "diabetes", problems.regression(None, "diabetes"), 2.0)
            X, y = problems.correlated(*((300, 1000) if options.confirm else (500, 100)), 4)
            path(
                table,
                "synthetic",
                problems.Problem(problems.squares, np.zeros(X.shape[1]), (datasets.standardised(X), y)),
                3.0,
            )
            table.summary("at least 5")

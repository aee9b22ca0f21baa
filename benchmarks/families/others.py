"""Features that have no target, each beside what a user would write instead."""

import functools

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import scipy.optimize
from jax.scipy.sparse.linalg import cg
from optax import projections

import gdjax
from benchmarks import harness
from benchmarks.families import descent
from gdjax import sets

# Each job takes a generator and a size, and gives gdjax's function, the peer's, and their arguments.


def affine(rng, n):
    def peer(x, A, b):
        return x - A.T @ jnp.linalg.solve(A @ A.T, A @ x - b)

    return lambda x, A, b: sets.Affine(A, b).project(x), peer, [rng.normal(size=s) for s in (10 * n, (n, 10 * n), n)]


def polyhedron(rng, n):
    def peer(x, G, h):
        rows = jnp.zeros((1, n)), jnp.zeros(1), G, h
        return jaxopt.projection.projection_polyhedron(x, rows, check_feasible=False)

    arguments = rng.normal(size=n), rng.normal(size=(n // 2, n)), np.ones(n // 2)
    return lambda x, G, h: sets.Polyhedron(G, h).project(x), peer, arguments


def semidefinite(rng, n):
    def peer(x):
        values, vectors = jnp.linalg.eigh(x)
        return vectors * jnp.maximum(values, 0) @ vectors.T

    return sets.PSDCone().project, peer, [rng.normal(size=(n, n))]


def nuclear(rng, n):
    def peer(x):
        left, values, right = jnp.linalg.svd(x, full_matrices=False)
        return left * projections.projection_l1_ball(values, n) @ right

    return sets.NuclearBall(n).project, peer, [rng.normal(size=(2 * n, n))]


def rows(rng, n):
    return sets.Simplex(axis=1).project, jax.vmap(projections.projection_simplex), [rng.normal(size=(1000, n))]


def system(rng, n):
    root = rng.normal(size=(2 * n, n))
    return root.T @ root / n


SOLVERS = lambda A, b: gdjax.solve(A, b, tol=1e-4).x, lambda A, b: cg(A, b, tol=1e-4)[0]


def systems(rng, n):
    return *map(jax.vmap, SOLVERS), ([system(rng, n) for _ in range(50)], rng.normal(size=(50, n)))


def regressions(rng, n):
    ours, peer = (
        lambda X, y: gdjax.linear_regression(X, y, intercept=False).weights,
        lambda X, y: jnp.linalg.lstsq(X, y)[0],
    )
    return jax.vmap(ours), jax.vmap(peer), (rng.normal(size=(20, 5 * n, n)), rng.normal(size=(20, 5 * n)))


def system_gradient(rng, n):
    def of_length(solve):
        return jax.grad(lambda b, A: jnp.sum(solve(A, b) ** 2))

    return *map(of_length, SOLVERS), (rng.normal(size=5 * n), system(rng, 5 * n))


def descent_gradient(rng, n):
    def by_size(loop):
        return jax.grad(lambda size, X, y: loop(descent.errors, 1000, size, jnp.zeros(n), (X, y)).sum())

    return by_size(descent.ours), by_size(descent.hand_written), (1e-5, *(rng.normal(size=s) for s in ((500, n), 500)))


def adam_in_a_ball(rng, n):
    """The ball is never reached, or the peer's answer would be wrong."""

    def train(optimizer, project, centre):
        def step(_, carry):
            updates, state = optimizer.update(jax.grad(descent.bowl)(carry[0], centre), carry[1], carry[0])
            return project(optax.apply_updates(carry[0], updates)), state

        return jax.lax.fori_loop(0, 100, step, (0 * centre, optimizer.init(0 * centre)))[0]

    ours = functools.partial(train, gdjax.transforms.constrain(optax.adam(1e-3), sets.L2Ball(1e3)), lambda x: x)
    peer = functools.partial(train, optax.adam(1e-3), lambda x: projections.projection_l2_ball(x, 1e3))
    return jax.jit(ours), peer, [rng.normal(size=100 * n)]


def deviations(rng, n):
    def ours(X, y):
        return gdjax.minimize(descent.deviations, jnp.zeros(n), args=(X, y)).value

    def dual(X, y):
        return np.float32(-scipy.optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(n), bounds=(-1, 1)).fun / len(y))

    def peer(X, y):
        return jax.pure_callback(dual, jax.ShapeDtypeStruct((), "float32"), X, y)

    X = rng.normal(size=(10 * n, n))
    return ours, peer, (X, X @ rng.normal(size=n) + rng.laplace(size=10 * n))


JOBS = {
    "Affine, n × 10n": (affine, "normal equations"),
    "Polyhedron, n/2 × n": (polyhedron, "jaxopt"),
    "PSDCone, n × n": (semidefinite, "eigh"),
    "NuclearBall, 2n × n": (nuclear, "svd, optax"),
    "Simplex on 1,000 rows of n": (rows, "optax"),
    "vmap of 50 solves, n × n": (systems, "JAX's cg"),
    "vmap of 20 regressions, 5n × n": (regressions, "JAX's lstsq"),
    "grad of solve, 5n × 5n": (system_gradient, "JAX's cg"),
    "grad of 1,000 steps, 500 × n": (descent_gradient, "scan"),
    "100 Adam steps in a ball, 100n": (adam_in_a_ball, "optax"),
    "absolute deviations, 10n × n": (deviations, "HiGHS"),
}


def run(options):
    rng = np.random.default_rng(int(options.confirm))
    columns = ("job", "n", "gdjax ms", "plain call ms", "peer", "its ms", "relative difference")
    table = harness.Table("Other features, float32", *columns)
    for name, (job, peer_name) in JOBS.items():
        for n in ((30, 120) if options.confirm else (10, 200)) if options.only in name else ():
            ours, peer, arguments = job(rng, n)
            arguments = [jnp.asarray(np.asarray(argument), "float32") for argument in arguments]
            functions = {"gdjax": jax.jit(ours), "plain": ours, "peer": jax.jit(peer)}
            calls = {key: functools.partial(function, *arguments) for key, function in functions.items()}
            results = {key: call() for key, call in calls.items()}
            difference = float(abs(results["gdjax"] - results["peer"]).max() / abs(results["peer"]).max())
            ms = {key: 1e3 * seconds for key, seconds in harness.best_times(calls).items()}
            cells = ms["gdjax"], ms["plain"], peer_name, ms["peer"], difference
            table.row(name, n, *cells, ratio=ms["peer"] / ms["gdjax"])
    table.summary("none")

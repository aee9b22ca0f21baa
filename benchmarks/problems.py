"""Problems for `minimize` and its peers, and the race on one of them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np

import gdjax
from benchmarks import datasets, harness, peers


def logistic(w, X, y, ridge):
    return jnp.mean(jnp.logaddexp(0, -y * (X @ w))) + ridge * jnp.sum(w**2)


def softmax(w, X, labels, ridge):
    scores = X @ w.reshape(X.shape[1], -1)
    return jnp.mean(jax.nn.logsumexp(scores, 1) - jnp.sum(scores * labels, 1)) + ridge * jnp.sum(w**2)


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def quadratic(x, A, b):
    return x @ (A @ x) / 2 - b @ x


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def denoising(x, image):
    """Smoothed total variation."""
    u = x.reshape(image.shape)
    edges = sum(jnp.sum(jnp.sqrt(jnp.diff(u, axis=axis) ** 2 + 1e-2)) for axis in (0, 1))
    return jnp.sum((u - image) ** 2) + 0.2 * edges


def membrane(x, load):
    u = jnp.pad(x.reshape(load.shape), 1)
    return (jnp.sum(jnp.diff(u, axis=0) ** 2) + jnp.sum(jnp.diff(u, axis=1) ** 2)) / 2 - jnp.sum(load.ravel() * x)


@dataclasses.dataclass
class Problem:
    f: object
    x0: np.ndarray
    data: tuple = ()
    term: tuple = ()
    """A set or a penalty, as a name and its numbers."""


def classifier(folder, name, scaled=True, ridge=1e-4, term=()):
    X, y = datasets.table(folder, name)
    X = datasets.with_ones(datasets.standardised(X) if scaled else X)
    if np.unique(y).size == 2:
        return Problem(logistic, np.zeros(X.shape[1]), (X, y, ridge), term)
    labels = (y[:, None] == np.unique(y)).astype(float)
    return Problem(softmax, np.zeros(X.shape[1] * labels.shape[1]), (X, labels, ridge), term)


def regression(folder, name, term=(), scaled=True):
    X, y = datasets.table(folder, name)
    X = datasets.standardised(X) if scaled else X
    return Problem(squares, np.zeros(X.shape[1]), (X, datasets.standardised(y)), term)


def correlated(rows, columns, seed):
    """Features with a few common factors, and a noisy linear score of a tenth of them."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 5)) @ rng.normal(size=(5, columns)) / 2
    score = X @ (rng.normal(size=columns) * (rng.random(columns) < 0.1))
    return X, score / score.std() + rng.normal(size=rows) / 2


def synthetic_classifier(rows, columns, seed, ridge=1e-4, term=()):
    X, score = correlated(rows, columns, seed)
    return Problem(logistic, np.zeros(columns), (X, np.sign(score), ridge), term)


def photograph(name, side):
    from sklearn.datasets import load_sample_image

    grey = load_sample_image(name).mean(2) / 255
    image = np.tile(grey, (3, 2))[:side, :side] + np.random.default_rng(0).normal(size=(side, side)) / 10
    return Problem(denoising, image.ravel(), (image,))


def _contenders(problem, x0):
    """The options for gdjax, the peers, and a function of x that gives the penalty, or inf outside the set."""
    f, (kind, *numbers) = problem.f, problem.term or ("free",)
    if kind == "free":
        return {}, peers.unconstrained(f, x0.size), lambda x: 0.0
    if kind == "l1":
        solvers = {"jaxopt": peers.from_jaxopt(jaxopt.ProximalGradient, f, *numbers, prox=jaxopt.prox.prox_lasso)}
        return {"penalty": gdjax.penalties.L1(*numbers)}, solvers, lambda x: numbers[0] * abs(x).sum()
    constraint, projection, excess = {
        "box": (gdjax.sets.Box, "box", lambda x, low, high: max(np.max(low - x), np.max(x - high))),
        "l2 ball": (gdjax.sets.L2Ball, "l2_ball", lambda x, radius: np.linalg.norm(x) / radius - 1),
        "l1 ball": (gdjax.sets.L1Ball, "l1_ball", lambda x, radius: abs(x).sum() / radius - 1),
        "simplex": (gdjax.sets.Simplex, "simplex", lambda x, total: max(abs(x.sum() / total - 1), -x.min())),
    }[kind]
    parameter = tuple(numbers) if kind == "box" else numbers[0]
    projection = getattr(jaxopt.projection, f"projection_{projection}")
    solvers = {"jaxopt": peers.from_jaxopt(jaxopt.ProjectedGradient, f, parameter, projection=projection)}
    solvers |= peers.bounded(f, x0, *numbers) if kind == "box" else {}
    slack = 100 * np.finfo(x0.dtype).eps
    return {"constraint": constraint(*numbers)}, solvers, lambda x: 0.0 if excess(x, *numbers) <= slack else np.inf


def race(problem, dtype):
    """The harness's entries for gdjax and each peer, and gdjax's plain-call seconds and peak bytes."""
    with jax.enable_x64(True):
        exact = jax.tree.map(jnp.asarray, (problem.x0, problem.data))
        options, solvers, term = _contenders(problem, exact[0].astype(dtype))
        f = jax.jit(problem.f)
        # The least value is the lower of gdjax's and a peer's, both run to the limit of float64.
        referee = solvers.get("SciPy") or solvers["jaxopt"]
        answers = [gdjax.minimize(problem.f, exact[0], args=exact[1], tol=0, **options).x, referee(*exact, 1e-13)[0]]

    def value(x):
        with jax.enable_x64(True):
            return float(f(np.asarray(x, float), *exact[1])) + term(np.asarray(x, float))

    least = np.nanmin([value(x) for x in answers])
    allowed = (1e-8 if dtype == "float64" else 1e-4) * (value(problem.x0) - least)
    with jax.enable_x64(dtype == "float64"):
        x0, data = jax.tree.map(lambda v: jnp.asarray(v, dtype), (problem.x0, problem.data))
        plain = peers.ours(problem.f, **options)
        solvers = {"gdjax": jax.jit(plain), **_contenders(problem, x0)[1]}
        calls = {name: functools.partial(solver, x0, data) for name, solver in solvers.items()}
        entries = harness.race(calls, lambda result: value(result[0]) - least <= allowed)
        tol = entries["gdjax"].tol or 0.0
        plain(x0, data, tol)
        seconds = harness.best_times({"plain": lambda: plain(x0, data, tol)})["plain"]
        return entries, seconds, harness.peak_bytes(solvers["gdjax"], x0, data, tol)


def report(title, target, problems, options):
    """Race on each of the named problems, which are functions that build one."""
    columns = ("problem", "n", "dtype", "gdjax ms", "plain call ms", "gradients", "first call s", "peak MB")
    table = harness.Table(title, *columns, "fastest peer", "its ms", "its gradients", "its first call s")
    for name, (build, dtype) in problems.items():
        if options.only not in name:
            continue
        problem = build()
        entries, plain, memory = race(problem, dtype)
        ours = entries.pop("gdjax")
        peer, theirs = min(entries.items(), key=lambda item: item[1].seconds)
        gradients = [entry.result and int(entry.result[1]) for entry in (ours, theirs)]
        cells = (name, problem.x0.size, dtype, 1e3 * ours.seconds, 1e3 * plain, gradients[0], ours.first_call)
        rest = (memory / 1e6, theirs.tol and peer, 1e3 * theirs.seconds, gradients[1], theirs.first_call)
        table.row(*cells, *rest, ratio=theirs.seconds / ours.seconds)
        jax.clear_caches()
    table.summary(target)

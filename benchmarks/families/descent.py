"""`gradient_descent` for a fixed number of steps, beside the loops that one would write instead."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix

import gdjax
from benchmarks import harness
from benchmarks.problems import logistic, quadratic
from gdjax.objectives import LeastSquares, Quadratic


def deviations(w, X, y):
    return jnp.mean(jnp.abs(X @ w - y))


def errors(w, X, y):
    return jnp.sum((X @ w - y) ** 2)


def bowl(x, centre):
    return jnp.sum(jnp.sqrt(1 + (x - centre) ** 2))


def hand_written(f, steps, size, x, data):
    """The textbook's loop: steps, and a plain sum for the mean."""

    def step(carry, _):
        x, total = carry
        return (x - size * jax.grad(f)(x, *data), total + x), None

    return jax.lax.scan(step, (x, jnp.zeros_like(x)), length=steps)[0][1] / steps


def ours(f, steps, size, x, data):
    return gdjax.gradient_descent(f, x, steps=steps, step_size=size, args=data).x


def built_in(objective, steps, size, x, data):
    return gdjax.gradient_descent(objective(*data), x, steps=steps, step_size=size).x


def with_optax(f, steps, size, x, data):
    optimizer = optax.sgd(size)

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(f)(carry[0], *data), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (x, optimizer.init(x)), length=steps)[0][0]


def with_jaxopt(f, steps, size, x, data):
    return jaxopt.GradientDescent(f, stepsize=size, maxiter=steps, tol=-1.0, acceleration=False).run(x, *data).params


def with_optimistix(f, steps, size, x, data):
    solver = optimistix.GradientDescent(size, rtol=0.0, atol=0.0)
    return optimistix.minimise(lambda x, data: f(x, *data), solver, x, data, max_steps=steps, throw=False).value


def normal(rng, *shape):
    return jnp.asarray(rng.normal(size=shape), "float32")


def time_loops(loops, steps, size, x, data):
    """Microseconds a step. The loop named "plain" runs without an outer `jit`."""
    bound = {name: functools.partial(loop, steps, size) for name, loop in loops.items()}
    calls = {
        name: functools.partial(loop if name == "plain" else jax.jit(loop), x, data) for name, loop in bound.items()
    }
    results = {name: call() for name, call in calls.items()}
    np.testing.assert_allclose(results["gdjax"], results["scan"], atol=1e-3 * float(abs(results["scan"]).max()))
    return {name: 1e6 * seconds / steps for name, seconds in harness.best_times(calls, rounds=4).items()}


def any_function(rng, confirm):
    loops = {"gdjax": ours, "plain": ours, "scan": hand_written}
    loops |= {"optax": with_optax, "jaxopt": with_jaxopt, "optimistix": with_optimistix}
    table = harness.Table(
        "Descent on any f, against a scan: µs a step (the last three keep no mean)", "problem", *loops
    )
    shapes = [(50, 3), (1000, 30), (10_000, 500)] if confirm else [(200, 10), (2000, 100), (20_000, 200)]
    cases = [(f"deviations, {m} × {n}", deviations, n, (normal(rng, m, n), normal(rng, m))) for m, n in shapes]
    m, n = shapes[1]
    cases.append((f"logistic, {m} × {n}", logistic, n, (normal(rng, m, n), jnp.sign(normal(rng, m)), 1e-3)))
    cases += [(f"separable, {n}", bowl, n, (normal(rng, n),)) for n in ((5, 10**6) if confirm else (2, 10**5))]
    for name, f, n, data in cases:
        steps = int(np.clip(10 ** round(np.log10(2e8 / (data[0].size + 1000))), 200, 10**4))
        times = time_loops(
            {k: functools.partial(loop, f) for k, loop in loops.items()}, steps, 0.01, jnp.zeros(n), data
        )
        table.row(name, *times.values(), ratio=times["scan"] / times["gdjax"])
    table.summary("at least 0.91 against the scan where a step takes 10 µs or more, and 0.67 below that")


def structured(title, target, objective, formula, cases):
    table = harness.Table(f"{title}: µs a step, T = 1,000, setup included", "shape", "gdjax", "plain", "scan")
    loops = {name: functools.partial(built_in, objective) for name in ("gdjax", "plain")}
    for matrix, right, size in cases:
        x = jnp.zeros(matrix.shape[1])
        times = time_loops(loops | {"scan": functools.partial(hand_written, formula)}, 1000, size, x, (matrix, right))
        table.row(" × ".join(map(str, matrix.shape)), *times.values(), ratio=times["scan"] / times["gdjax"])
    table.summary(target)


def overheads(rng):
    def descend(f, *args):
        return gdjax.gradient_descent(
            f, jnp.zeros(args[0].shape[1] if args else 100), steps=1, step_size=0.1, args=args
        )

    def capture(X, y):
        return descend(lambda w: deviations(w, X, y))

    table = harness.Table("Plain calls", "measure", "value")
    small = [(normal(rng, 200, 100), normal(rng, 200)) for _ in range(2)]
    capture(*small[0])
    table.row("a second call, with a new lambda and new data, ms", 1e3 * harness.timed(lambda: capture(*small[1]))[1])
    big = [normal(rng, 250_000, 100), normal(rng, 250_000)]
    for name, call in (("in `args`", functools.partial(descend, deviations)), ("captured", capture)):
        jax.clear_caches()
        table.row(f"a first call with 100 MB {name}, s", harness.timed(functools.partial(call, *big))[1])
    reference = weakref.ref(big.pop(0))
    gc.collect()
    table.row("the captured array is still alive", reference() is not None)


def run(options):
    rng = np.random.default_rng(options.confirm)
    if options.only in "any f":
        any_function(rng, options.confirm)
    if options.only in "Quadratic":
        sizes = (1500, 3000) if options.confirm else (1000, 2000)
        cases = ((normal(rng, n, n) / n + jnp.eye(n), normal(rng, n), 0.1) for n in sizes)
        structured("Descent on Quadratic, against a scan", "at least 1.8", Quadratic, quadratic, cases)
    if options.only in "LeastSquares":
        shapes = [(3000, 30), (50_000, 200)] if options.confirm else [(1000, 10), (10_000, 100), (200_000, 20)]
        cases = ((normal(rng, m, n), normal(rng, m), 0.1 / m) for m, n in shapes)
        structured("Descent on LeastSquares, against a scan", "at least 10", LeastSquares, errors, cases)
    if options.only in "plain calls":
        overheads(rng)

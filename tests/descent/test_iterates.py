"""`gradient_descent` against the textbook's pseudocode, in NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import Status, sets, step_sizes

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 4)), RNG.normal(size=30)


def loss(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def gradient(w):
    return 2 * X.T @ (X @ w - Y) / len(Y)


def iterates(size, steps, radius=np.inf):
    """x(0) .. x(T), for a function `size(t, xs)`."""
    xs = [np.zeros(4)]
    for t in range(steps):
        x = xs[-1] - size(t, xs) * gradient(xs[-1])
        xs.append(x * min(1, radius / np.linalg.norm(x)))
    return np.array(xs)


def descend(**options):
    return gdjax.gradient_descent(loss, np.zeros(4), args=(X, Y), **options)


def close(actual, expected, dtype):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("radius", [np.inf, 0.1])
@pytest.mark.parametrize("steps", [1, 7, 601])
def test_retraces_the_pseudocode(dtype, radius, steps):
    xs = iterates(lambda t, xs: 0.01, steps, radius)
    r = descend(steps=steps, step_size=0.01, constraint=sets.L2Ball(radius))
    close(r.x, xs[:-1].mean(0), dtype)
    close(r.x_last, xs[-1], dtype)
    close(r.value, np.mean((X @ xs[:-1].mean(0) - Y) ** 2), dtype)
    assert (r.status, r.steps, r.grad_evals, r.x.dtype) == (Status.COMPLETED, steps, steps, dtype)
    assert not r.converged and r.gap == np.inf


def test_the_traced_loop_is_a_scan_with_the_same_answer(dtype):
    xs = iterates(lambda t, xs: 0.01, 601)
    run = jax.jit(lambda size: descend(steps=601, step_size=size))
    close(run(0.01).x, xs[:-1].mean(0), dtype)
    program = str(jax.make_jaxpr(run)(0.01))
    assert "scan" in program and "while" not in program


def test_other_outputs(dtype):
    xs = iterates(lambda t, xs: 0.05, 20)
    weighted = xs[0]
    for t, x in enumerate(xs[:-1], start=1):
        weighted = weighted + 9 / (t + 8) * (x - weighted)
    close(descend(steps=20, step_size=0.05, output="weighted").x, weighted, dtype)
    close(descend(steps=20, step_size=0.05, output="last").x, xs[-1], dtype)


def test_best_iterate():
    # x = 1, 0.7, 0.4, 0.1, -0.2, 0.1, -0.2
    r = gdjax.gradient_descent(jnp.abs, 1.0, steps=6, step_size=0.3, output="best")
    np.testing.assert_allclose([r.x, r.value, r.x_last], [0.1, 0.1, -0.2], atol=1e-6)
    assert gdjax.gradient_descent(jnp.abs, 1.0, steps=2, step_size=0.3, output="best").x == pytest.approx(0.4)


def test_no_steps_return_the_projected_start():
    r = gdjax.gradient_descent(jnp.abs, 5.0, steps=0, step_size=0.3, constraint=sets.Box(0, 1))
    assert (r.x, r.steps, r.status) == (1, 0, Status.COMPLETED)


@pytest.mark.parametrize("steps", [10**6, 10**7])
@pytest.mark.parametrize("transform", [lambda run: run, jax.jit], ids=["plain", "jit"])
def test_a_long_mean_is_right_in_float32(steps, transform):
    r = transform(lambda: gdjax.gradient_descent(lambda x: (x - 1.1) ** 2 / 2, 0.0, steps=steps, step_size=0.1))()
    assert r.x.dtype == np.float32
    assert r.x == pytest.approx(1.1 * (1 - 10 / steps), abs=1e-6)


def test_memory_does_not_grow_with_the_steps():
    def memory(steps):
        run = jax.jit(lambda x: gdjax.gradient_descent(lambda x: jnp.sum(jnp.cos(x)), x, steps=steps, step_size=0.1))
        return run.lower(jnp.ones(1000)).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**8) <= memory(10**4) + 1000


def test_schedule(dtype):
    xs = iterates(lambda t, xs: 0.125 / 2**t, 5)
    close(descend(steps=5, step_size=optax.exponential_decay(0.125, 1, 0.5)).x_last, xs[-1], "float32")


def test_dog_is_the_default(dtype):
    def size(t, xs):
        distance = max(1e-6, *(np.linalg.norm(x - xs[0]) for x in xs))
        return distance / np.sqrt(sum(gradient(x) @ gradient(x) for x in xs))

    close(descend(steps=150).x_last, iterates(size, 150)[-1], dtype)


def test_polyak(dtype):
    def size(t, xs):
        return (np.mean((X @ xs[-1] - Y) ** 2) - least) / np.sum(gradient(xs[-1]) ** 2)

    least = np.linalg.lstsq(X, Y)[1][0] / len(Y)
    r = descend(steps=3, step_size=step_sizes.Polyak(least))
    np.testing.assert_allclose(r.x_last, iterates(size, 3)[-1], atol=1000 * np.finfo(dtype).eps)


def test_line_search_is_exact_on_a_quadratic(dtype):
    def size(t, xs):
        g = gradient(xs[-1])
        return g @ g / (2 * np.mean((X @ g) ** 2))

    r = descend(steps=4, step_size=step_sizes.LineSearch())
    close(r.x_last, iterates(size, 4)[-1], dtype)
    assert r.grad_evals > 4 * 10


@pytest.mark.parametrize("target", [0.9, 1e-6, 3e7])
def test_line_search_brackets_the_minimum_on_either_side_of_its_guess(target):
    f = lambda x, c: jnp.sqrt(1 + (x / c - 1) ** 2)  # noqa: E731
    r = gdjax.gradient_descent(f, 0.0, args=(target,), steps=1, step_size=step_sizes.LineSearch(), output="last")
    assert r.x == pytest.approx(target, rel=1e-5)


@pytest.mark.parametrize("rule", [step_sizes.LineSearch(), step_sizes.Backtracking()], ids=type)
def test_searches_descend_inside_the_domain_and_the_set(dtype, rule):
    f = lambda x: jnp.sum(100 * x - jnp.log(x))  # noqa: E731
    box = sets.Box(lower=np.array([-1.0, 0.5]))
    r = gdjax.gradient_descent(f, [1, 2], steps=400, step_size=rule, constraint=box, output="last", history=True)
    np.testing.assert_allclose(r.x, [0.01, 0.5], rtol=100 * np.finfo(dtype).eps)
    assert np.all(np.diff(r.history.value) <= 1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("rule", [None, step_sizes.Polyak(0), step_sizes.LineSearch(), step_sizes.Backtracking()])
def test_rules_rest_at_a_minimiser(rule):
    r = gdjax.gradient_descent(lambda x: (x - 2) ** 2, 2.0, steps=300, step_size=rule)
    assert (r.x, r.status) == (2, Status.COMPLETED)


@pytest.mark.parametrize("transform", [lambda run: run, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("every", [True, 500])
def test_history(transform, every):
    xs = iterates(lambda t, xs: 0.001, 1300)
    steps = np.unique([*range(0, 1300, every), 1300])
    history = transform(lambda: descend(steps=1300, step_size=0.001, history=every))().history
    np.testing.assert_array_equal(history.step, steps)
    means = np.vstack([xs[0], np.cumsum(xs[:-1], 0) / np.arange(1, 1301)[:, None]])
    close(history.x, xs[steps], "float32")
    close(history.value, np.mean((xs[steps] @ X.T - Y) ** 2, 1), "float32")
    close(history.output_value, np.mean((means[steps] @ X.T - Y) ** 2, 1), "float32")
    close(history.residual, [np.linalg.norm(gradient(x)) for x in xs[steps]], "float32")


def test_history_leaves_out_iterates_that_would_fill_the_memory():
    run = lambda x: gdjax.gradient_descent(jnp.sum, x, steps=10**4, step_size=1, history=True).history  # noqa: E731
    history = jax.eval_shape(run, jnp.zeros(10**5))
    assert history.x is None and history.value.shape == (10**4 + 1,)


def test_pytrees_args_and_aux():
    def f(p, target, mode, power):
        assert (mode, power) == ("fixed", 2)
        return jnp.sum((p["a"] - target) ** power) + (p["b"][0] + 1) ** 2, {"sum": p["a"].sum()}

    x0 = {"a": [0, 0], "b": (np.float32(0), jnp.zeros(0))}
    r = gdjax.gradient_descent(f, x0, steps=2, step_size=0.5, args=(np.array([2, 4]), "fixed", 2), has_aux=True)
    chex.assert_trees_all_close(r.x, {"a": jnp.array([1.0, 2.0]), "b": (-0.5, jnp.zeros(0))})
    assert r.aux == {"sum": 3}


def test_dtypes_are_kept_and_half_precision_moves(x64):
    def f(p):
        assert (p[0].dtype, p[1].dtype) == (jnp.bfloat16, jnp.float32)
        return jnp.sum((p[0] - 300) ** 2) / 1000 + (p[1] - 1) ** 2

    r = gdjax.gradient_descent(f, (jnp.bfloat16(256), np.float32(0)), steps=10**5, step_size=np.float64(0.1))
    assert (r.x[0].dtype, r.x[1].dtype, r.x_last[0].dtype) == (jnp.bfloat16, jnp.float32, jnp.bfloat16)
    assert abs(float(r.x[0]) - 300) <= 2 and r.x_last[0] == 300


def test_complex_gradients_are_conjugated():
    r = gdjax.gradient_descent(lambda z: abs(z - (1 + 2j)) ** 2, 0j, steps=50, step_size=0.25, output="last")
    assert complex(r.x) == pytest.approx(1 + 2j)


def test_a_projection_function_that_is_not_convex_still_gives_a_feasible_mean():
    sphere = lambda x: x / jnp.linalg.norm(x)  # noqa: E731
    r = gdjax.gradient_descent(lambda x: x[0], [0, 3], steps=20, step_size=0.5, constraint=sphere)
    assert np.linalg.norm(r.x) == pytest.approx(1)
    np.testing.assert_allclose(r.x_last, [-1, 0], atol=1e-3)


def test_the_result_prints_as_a_few_lines():
    lines = repr(descend(steps=7, step_size=0.01)).splitlines()
    assert len(lines) <= 8 and "COMPLETED" in lines[1]

"""`grad` and `vmap` through `minimize` and `gradient_descent`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import penalties, sets, step_sizes

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 4)), 2 * RNG.normal(size=12)


def nearest(c, **options):
    return gdjax.minimize(lambda x: jnp.sum((x - c) ** 2) / 2, jnp.zeros_like(c), **options)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_an_active_bound_and_a_captured_value(jacobian):
    matrix = jacobian(lambda c: nearest(c, constraint=sets.Box(0, 1)).x)(jnp.array([0.5, 2.0]))
    np.testing.assert_allclose(matrix, np.diag([1, 0]), atol=1e-6)


@pytest.mark.parametrize("n", [20, 300])
@pytest.mark.slow
def test_an_ill_conditioned_quadratic(dtype, n):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(n, n)))[0]
    H = basis * np.logspace(0, 4, n) @ basis.T

    def total(b):
        return jnp.sum(gdjax.minimize(lambda x, b: x @ H @ x / 2 - b @ x, np.zeros(n), args=(b,)).x)

    expected = np.linalg.solve(H, np.ones(n))
    error = np.linalg.norm(jax.grad(total)(jnp.cos(jnp.arange(n))) - expected) / np.linalg.norm(expected)
    assert error < (1e-3 if dtype == "float32" else 1e-10)


TERMS = {
    "free": lambda a: {},
    "box": lambda a: {"constraint": sets.Box(-a / 4, a)},
    "l2 ball": lambda a: {"constraint": sets.L2Ball(a, center=jnp.full(4, a / 9))},
    "l1 ball": lambda a: {"constraint": sets.L1Ball(a)},
    "simplex": lambda a: {"constraint": sets.Simplex(4 * a)},
    "affine": lambda a: {"constraint": sets.Affine(jnp.array([[1, a, 0, 2]]), jnp.array([a]))},
    "capped simplex": lambda a: {"constraint": sets.Simplex() & sets.Box(upper=a)},
    "l1": lambda a: {"penalty": penalties.L1(4 * a)},
    "elastic net": lambda a: {"penalty": penalties.ElasticNet(4 * a, a), "constraint": sets.NonNegative()},
    "group": lambda a: {"penalty": penalties.GroupL2(4 * a, 0)},
    "function": lambda a: {"constraint": lambda x: jnp.minimum(x, a / 4)},
}


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.slow
def test_sets_and_penalties_against_finite_differences(x64, term):
    def outputs(p):
        f = lambda w, y: jnp.sum(jnp.sqrt(1 + (X @ w - y) ** 2)) + p[2] * w @ w  # noqa: E731
        r = gdjax.minimize(f, np.zeros(4), args=(Y + p[1] * X[:, 0] ** 2,), tol=1e-10, **TERMS[term](p[0]))
        return jnp.append(r.x, r.value)

    p, h = np.array([0.4, 0.2, 0.1]), 1e-5
    both = jax.jit(lambda p: (outputs(p), jax.jacrev(outputs)(p)))
    differences = np.array([(both(p + h * e)[0] - both(p - h * e)[0]) / (2 * h) for e in np.eye(3)]).T
    np.testing.assert_allclose(both(p)[1], differences, atol=1e-7)
    assert np.any(abs(differences[:4]) > 0.01)


def test_second_derivatives(dtype):
    # exp(x) − cx is least at log c, with the value c − c log c.
    def solve(c):
        r = gdjax.minimize(lambda x: jnp.exp(x) - c * x, 0.0)
        return jnp.array([r.x, r.value])

    np.testing.assert_allclose(jax.jit(jax.hessian(solve))(2.0), [-1 / 4, -1 / 2], rtol=1e-5)


@pytest.mark.slow
def test_second_derivatives_on_a_curved_boundary(x64):
    def solve(p):
        r = nearest(jnp.array([p[0], 4]), constraint=sets.L2Ball(p[1]))
        return jnp.array([r.x[0], r.value])

    def closed_form(p):
        length = jnp.hypot(p[0], 4)
        return jnp.array([p[0] * p[1] / length, (length - p[1]) ** 2 / 2])

    p = jnp.array([3.0, 2.0])
    np.testing.assert_allclose(jax.jit(jax.jacrev(jax.jacrev(solve)))(p), jax.hessian(closed_form)(p), atol=1e-9)


def test_the_value_needs_no_linear_solve_and_a_plain_solve_no_derivative():
    def count(fn):
        return jax.jit(fn).lower(jnp.ones(3)).as_text().count("stablehlo.while")

    alone = count(lambda c: nearest(c).x)
    assert count(jax.value_and_grad(lambda c: nearest(c).value)) == alone < count(jax.grad(lambda c: nearest(c).x[0]))


def test_aux_moves_with_the_solution_and_the_start_does_not_matter():
    def aux(c, x0):
        return gdjax.minimize(lambda x: ((x - c) ** 2, c * x), x0, has_aux=True).aux

    np.testing.assert_allclose(jax.grad(aux, (0, 1))(3.0, 1.0), [6, 0], rtol=1e-6)


def test_a_failed_lane_has_a_nan_derivative_and_changes_no_other():
    def solve(a):
        r = gdjax.minimize(lambda x: a * x**2 - 2 * x, 0.0)
        return jnp.array([r.x, r.value])

    a = jnp.array([1.0, -1.0, 2.0])
    expected = [[-1, 1], [np.nan, np.nan], [-1 / 4, 1 / 4]]
    np.testing.assert_allclose(jax.vmap(jax.jacfwd(solve))(a), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda a: jax.vmap(solve)(a)[:, 0].sum())(a), [-1, np.nan, -1 / 4], rtol=1e-5)


def test_a_failed_lane_that_is_masked_spoils_no_gradient():
    def total(b):
        r = jax.vmap(lambda a: gdjax.minimize(lambda x: a * x**2 - 2 * b * x, 0.0))(jnp.array([1.0, -1.0, 2.0]))
        return jnp.sum(jnp.where(r.converged, r.value + r.x, 0))

    assert jax.grad(total)(1.0) == pytest.approx(-3 + 1.5)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_solve_that_stops_short_at_kinks_has_a_nan_derivative(jacobian):
    def median(c):
        return gdjax.minimize(lambda x: jnp.sum(abs(x - c)), 0.0, max_steps=1).x

    assert np.all(np.isnan(jax.jit(jacobian(median))(jnp.array([1.0, 2.0, 7.0]))))


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
@pytest.mark.slow
def test_a_minimiser_on_a_kink_has_a_nan_derivative(jacobian):
    def median(c):
        r = gdjax.minimize(lambda x: jnp.sum(jnp.maximum(c - x, x - c)), 2.0)
        return r.x, r.converged

    derivative, converged = jax.jit(jacobian(median, has_aux=True))(jnp.array([1.0, 2.0, 7.0]))
    assert converged and np.all(np.isnan(derivative))


@pytest.mark.slow
def test_rounding_near_zero_is_not_taken_for_a_kink():
    def location(y):
        return gdjax.minimize(lambda x: jnp.sum(optax.huber_loss(x - y, delta=10.0)), 1.0).x

    y = np.random.default_rng(1).normal(size=(500, 40))
    np.testing.assert_allclose(jax.vmap(jax.grad(location))(y - y.mean(1, keepdims=True) + 1e-7), 1 / 40, rtol=1e-3)


def test_an_exact_hit_where_autodiff_sees_no_curvature():
    velocity = jax.jacfwd(lambda t: gdjax.minimize(lambda z: abs(z - t * (1 + 2j)) ** 2, 1 + 2j).x)(1.0)
    assert complex(velocity) == pytest.approx(1 + 2j, rel=1e-5)


def test_a_minimiser_that_is_not_unique_has_no_derivative():
    derivative = jax.grad(lambda c: gdjax.minimize(lambda x: (x[0] + x[1] - c) ** 2, [0, 1]).x[0])(3.0)
    assert np.isnan(derivative)


def test_a_path_of_radii_from_zero():
    def solve(radius):
        r = nearest(jnp.array([3.0, -1.0]), constraint=sets.L1Ball(radius))
        return r.x, r.converged

    x, converged = jax.vmap(solve)(jnp.array([0.0, 1.0, 3.0, 9.0]))
    assert converged.all()
    np.testing.assert_allclose(x, [[0, 0], [1, 0], [2.5, -0.5], [3, -1]], atol=1e-6)


def test_many_starts_find_both_minima():
    starts = np.linspace(-2, 2, 1001)
    r = jax.vmap(lambda x0: gdjax.minimize(lambda x: (x**2 - 1) ** 2, x0))(starts)
    assert r.converged.all() and r.x.min() < 0 < r.x.max()
    np.testing.assert_allclose(abs(r.x), 1, rtol=1e-5)


@pytest.mark.parametrize("steps", [5, 601])
@pytest.mark.slow
def test_descent_differentiates_through_its_steps(dtype, steps):
    def mean(size, x0, c):
        return gdjax.gradient_descent(lambda x: (x - c) ** 2 / 2, x0, steps=steps, step_size=size).x

    def closed_form(size, x0, c):
        return c + (x0 - c) * (1 - (1 - size) ** steps) / (size * steps)

    expected = jax.grad(closed_form, (0, 1, 2))(0.125, 1.0, 3.0)
    for jacobian in (jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(
            jacobian(mean, (0, 1, 2))(0.125, 1.0, 3.0), expected, rtol=1000 * np.finfo(dtype).eps
        )


def test_a_searched_step_size_is_a_constant():
    def last(c):
        f = lambda x: c * (x - 1) ** 2  # noqa: E731
        return gdjax.gradient_descent(f, 0.0, steps=1, step_size=step_sizes.LineSearch(), output="last").x

    # x = 2cα, with α held at 1/2c.
    assert jax.grad(last)(4.0) == pytest.approx(1 / 4, rel=1e-5)


def test_the_default_step_size_has_a_finite_derivative():
    def last(c):
        return gdjax.gradient_descent(lambda x: jnp.sum((x - c) ** 2), [0, 0], steps=400, output="last").x[0]

    assert jax.grad(last)(1.5) == pytest.approx(1, rel=1e-4)


def test_a_diverged_descent_has_a_nan_derivative():
    def mean(size):
        return gdjax.gradient_descent(lambda x: (x - 1) ** 2, 3.0, steps=30, step_size=size).x

    derivatives = jax.vmap(jax.grad(mean))(jnp.array([0.25, 2.0]))
    assert np.isfinite(derivatives[0]) and np.isnan(derivatives[1])


def test_the_memory_of_a_derivative_grows_as_the_root_of_the_steps():
    def memory(steps):
        def total(x):
            return gdjax.gradient_descent(lambda x: jnp.sum(jnp.cos(x)), x, steps=steps, step_size=0.1).x.sum()

        return jax.jit(jax.grad(total)).lower(jnp.ones(1000)).compile().memory_analysis().temp_size_in_bytes

    assert memory(10**7) <= 11 * memory(10**5) <= 11 * 10 * 4000 * 10**2.5

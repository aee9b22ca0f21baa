"""`jit`, `vmap` and derivatives, against the closed forms that `jax.numpy.linalg` differentiates."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

from gdjax import Status, linear_regression, penalties, sets, solve

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(12, 3)) + 2, RNG.normal(size=12), RNG.random(12) + 0.5


def assert_same(transform, ours, theirs, *args, tol=1e-7):
    chex.assert_trees_all_close(*(jax.jit(transform(fn))(*args) for fn in (ours, theirs)), rtol=tol, atol=tol)


def test_the_gradient_of_an_ill_conditioned_solve(dtype):
    Q = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 20)))[0]
    H = Q * np.geomspace(1, 1e4, 20) @ Q.T
    gradient = jax.grad(lambda b: solve(H, b).x.sum())(jnp.arange(20.0))
    expected = np.linalg.solve(H, np.ones(20))
    np.testing.assert_allclose(gradient, expected, atol=(2e-3 if dtype == "float32" else 1e-8) * abs(expected).max())


def test_second_derivatives_by_a_matrix_that_is_not_symmetric(x64):
    b = jnp.array([1.0, 2.0, -1.0])
    assert_same(jax.hessian, lambda A: solve(A, b).x[0], lambda A: jnp.linalg.solve(A, b)[0], X[:3])


def test_derivatives_by_captured_values_and_sparse_entries(x64):
    A, b = X.T @ X, jnp.ones(3)
    pattern = BCOO.fromdense(A)

    def ours(t):
        captured = solve(lambda v: A @ v + t * v, b)
        return captured.x, captured.value, solve(BCOO((pattern.data + t, pattern.indices), shape=(3, 3)), b).x

    def theirs(t):
        x = jnp.linalg.solve(A + t * jnp.eye(3), b)
        return x, -b @ x / 2, jnp.linalg.solve(A + t, b)

    assert_same(jax.jacfwd, ours, theirs, 0.5)


def test_a_failing_lane_changes_no_other():
    def total(A):
        r = solve(A, jnp.ones(2))
        return r.x.sum(), r.status

    matrices = jnp.array([[[2, 0], [0, 4]], [[1, 0], [0, 0]], [[1, 2], [0, 1]], [[jnp.nan, 0], [0, 1]]])
    gradients, status = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(matrices)
    assert status.tolist() == [Status.CONVERGED, Status.STALLED, Status.CONVERGED, Status.BAD_START]
    np.testing.assert_allclose(gradients[::2], [[[-1 / 4, -1 / 8], [-1 / 8, -1 / 16]], [[1, -1], [-1, 1]]], rtol=1e-5)
    assert np.isnan(gradients[1::2]).all()


def ridge(X, y, weights, strength):
    F = jnp.c_[jnp.ones(len(X)), X]
    w = jnp.linalg.solve(F.T @ (weights[:, None] * F) + strength * jnp.diag(jnp.arange(4) > 0), F.T @ (weights * y))
    return w[1:], w[0], weights @ (F @ w - y) ** 2 + strength * w[1:] @ w[1:]


def fitted(X, y, weights, strength):
    model = linear_regression(X, y, sample_weight=weights, penalty=penalties.L2(strength))
    return model.weights, model.intercept, model.result.value


def test_regression_has_derivatives_by_everything():
    assert_same(lambda fn: jax.jacrev(fn, (0, 1, 2, 3)), fitted, ridge, X, Y, WEIGHTS, 0.3, tol=1e-4)


@pytest.mark.slow
def test_regression_has_second_derivatives(x64):
    def along(fn):
        return jax.hessian(lambda t: fn(X + t[0] * X**2, Y, WEIGHTS ** t[1], t[2]))

    assert_same(along, fitted, ridge, jnp.array([0.1, 1.0, 0.3]))


def test_the_least_norm_solution_turns_with_the_matrix(x64):
    b = jnp.ones(3)
    assert_same(jax.jacrev, lambda A: solve(A, b).x, lambda A: jnp.linalg.pinv(A) @ b, X.T)


def test_a_batch_of_regressions_with_a_bad_lane():
    tables = np.stack([X, X * [1, 1, 0], np.where(X > 3, np.nan, X)])

    def first_weight(X, y):
        model = linear_regression(X, y)
        return model.weights[0], model.result.status

    gradients, status = jax.jit(jax.vmap(jax.grad(first_weight, 1, has_aux=True), (0, None)))(tables, Y)
    assert status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.BAD_START]
    np.testing.assert_allclose(gradients[:2], np.linalg.pinv(tables[:2] - tables[:2].mean(1)[:, None])[:, 0], atol=1e-5)
    assert np.isnan(gradients[2]).all()


@pytest.mark.slow
def test_a_path_over_the_radius_and_its_derivative(x64):
    # With orthonormal centred columns, the bounded fit is the free one, rescaled.
    Q = np.linalg.qr(X - X.mean(0))[0]
    y, direction = Q @ [3.0, 0.0, 4.0] + 1, np.array([0.6, 0, 0.8])

    def point(radius):
        return jax.jvp(lambda B: linear_regression(Q, y, constraint=sets.L2Ball(B)).weights, (radius,), (1.0,))

    weights, rates = jax.jit(jax.vmap(point))(jnp.array([0.0, 2.0, 9.0]))
    np.testing.assert_allclose(weights, np.outer([0, 2, 5], direction), atol=1e-6)
    np.testing.assert_allclose(rates[1:], np.outer([1, 0], direction), atol=1e-6)


@pytest.mark.parametrize("fn", [lambda X: solve(X.T @ X, jnp.ones(3)).x, lambda X: linear_regression(X, Y).weights])
def test_callers_who_do_not_differentiate_trace_no_derivative(fn):
    assert "custom_linear_solve" not in str(jax.make_jaxpr(fn)(X))
    assert "custom_linear_solve" in str(jax.make_jaxpr(lambda X: jax.jvp(fn, (X,), (X,)))(X))


@pytest.mark.parametrize(
    "entry",
    [
        lambda A, b, _: solve(A, b).x,
        lambda A, b, B: linear_regression(A.reshape(-1, 50), jnp.tile(A[0], 20), constraint=sets.L2Ball(B)).weights,
    ],
    ids=["right-hand sides", "radii"],
)
@pytest.mark.slow
def test_lanes_share_their_matrix(entry):
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((1000, 1000), (64, 1000), (64,)))
    memory = jax.jit(jax.vmap(entry, (None, 0, 0))).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 16 * 4e6


def test_a_batch_of_solves_factors_nothing_in_advance():
    program = jax.jit(jax.vmap(lambda A, b: solve(A, b).x)).lower(np.ones((3, 9, 9)), np.ones((3, 9))).compile()
    loops, start = program.as_text().split("ENTRY")
    assert "lapack" in loops and "lapack" not in start

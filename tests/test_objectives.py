import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from gdjax import sets, theory
from gdjax.objectives import LeastSquares, Quadratic


def test_quadratic_has_the_gradient_of_its_formula(dtype):
    f = Quadratic([[1, 1], [-1, 1]], [1, 0])
    np.testing.assert_array_equal(jax.grad(f)(jnp.array([2.0, 3.0])), [1, 3])
    r = gdjax.gradient_descent(f, [0, 0], steps=100, step_size=0.5, output="last")
    np.testing.assert_allclose(r.x, [1, 0], atol=1e-6)


@pytest.mark.parametrize("shape", [(500, 4), (3, 4)], ids=["tall", "wide"])
def test_least_squares_has_the_iterates_of_its_formula(dtype, shape):
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=shape), rng.normal(size=(shape[0], 2)), np.zeros((4, 2))
    size = 0.01 / len(X)
    r = gdjax.gradient_descent(LeastSquares(X, y), w, steps=300, step_size=size, output="last")
    for _ in range(300):
        w = w - size * 2 * X.T @ (X @ w - y)
    np.testing.assert_allclose(r.x, w, atol=30 * np.finfo(dtype).eps)
    assert r.value == pytest.approx(np.sum((X @ w - y) ** 2), rel=300 * float(np.finfo(dtype).eps))


def test_sparse_data_gives_the_same_objectives():
    rng = np.random.default_rng(0)
    A, b, x = scipy.sparse.random_array((40, 40), density=0.1, rng=rng), rng.normal(size=40), jnp.linspace(-1, 1, 40)
    for kind in (Quadratic, LeastSquares):
        sparse, dense = kind(A, b), kind(A.toarray(), b)
        for ours, theirs in zip(*(jax.jit(jax.value_and_grad(f))(x) for f in (sparse, dense)), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        assert 0.99999 <= sparse.lipschitz(9.0) / dense.lipschitz(9.0) < 1.1


def test_the_value_of_an_exact_fit_does_not_cancel():
    X = np.random.default_rng(0).normal(size=(500, 4))
    r = gdjax.gradient_descent(
        LeastSquares(X, X @ np.full(4, 100.0)), np.zeros(4), steps=99, step_size=1e-3, output="last"
    )
    assert 0 <= r.value < 1e-4


@given(st.integers(0, 10**6), st.floats(0.01, 100))
def test_lipschitz_bounds_the_gradient(seed, radius):
    rng = np.random.default_rng(seed)
    A, b = rng.normal(size=(5, 5)), rng.normal(size=5)
    for f, hessian, offset in ((Quadratic(A, b), (A + A.T) / 2, b), (LeastSquares(A, b), 2 * A.T @ A, 2 * A.T @ b)):
        steepest = radius * np.linalg.svd(hessian)[2][0]
        largest = max(np.linalg.norm(hessian @ x - offset) for x in (steepest, -steepest))
        assert largest <= f.lipschitz(radius) <= 1.5 * largest


def test_bounded_regression_meets_its_plan_with_a_proved_gap(dtype):
    # With orthogonal columns of equal length, the bounded fit is the free one, rescaled.
    X, y = np.kron(np.ones((5, 1)), np.eye(2)), np.tile([3.0, 4.0], 5)
    f, least = LeastSquares(X, y), 5 * 4.0**2
    plan = theory.plan(distance=1, lipschitz=f.lipschitz(1), error=1.0)
    r = gdjax.gradient_descent(f, [0, 0], steps=plan.steps, step_size=plan.step_size, constraint=sets.L2Ball(1))
    assert 0 < r.value - least <= r.gap <= min(plan.error, 1.01 * (r.value - least))


def test_quadratic_is_not_taken_to_be_convex():
    options = {"steps": 30, "step_size": 0.1, "constraint": sets.L2Ball(1)}
    assert gdjax.gradient_descent(Quadratic(np.eye(2), [1, 1]), [0, 0], **options).gap == np.inf
    assert gdjax.gradient_descent(Quadratic(np.eye(2), [1, 1]), [0, 0], convex=True, **options).gap < 1
    assert gdjax.gradient_descent(Quadratic(-np.eye(2), [1, 1]), [0, 0], convex=True, **options).gap == np.inf


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Quadratic(np.ones((2, 3)), np.ones(2)), "square"),
        (lambda: LeastSquares(np.ones((2, 3)), np.ones(3)), "2 rows"),
        (lambda: gdjax.gradient_descent(LeastSquares(np.ones((2, 3)), np.ones(2)), [0, 0], steps=1), r"shape \(3,\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(build, words):
    with pytest.raises(ValueError, match=words):
        build()

"""Inputs on which projections commonly fail."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import nnls

from gdjax.sets import (
    Affine,
    Box,
    Halfspace,
    L1Ball,
    L2Ball,
    NuclearBall,
    Polyhedron,
    PSDCone,
    Simplex,
)
from gdjax.sets.compose import compose
from tests.sets.set_cases import Cube, jit, least

prox = jit(lambda term, x, step: term.prox(x, step))


@pytest.mark.parametrize(
    ("within", "x", "expected"),
    [
        (L2Ball(1), [3e20, 4e20], [0.6, 0.8]),
        (L2Ball(5e-30), [3e-25, 4e-25], [3e-30, 4e-30]),
        (L2Ball(np.inf), [3, 4], [3, 4]),
        (L2Ball(0), [3, 4], [0, 0]),
        (L1Ball(0), [3, -4], [0, 0]),
        (L1Ball(np.inf), [3, -4], [3, -4]),
        (L1Ball(1), [3 + 4j, 1], [0.6 + 0.8j, 0]),
        (Simplex(0), [3, 4], [0, 0]),
        (Box(-np.inf, [1, np.inf]), [3, 4], [1, 4]),
        (Halfspace([1, 0], 1), [1e10, 4], [1, 4]),
        (Halfspace([1e20, 1e20], 0), [3e20, 1e20], [1e20, -1e20]),
        (Halfspace([1e-25, 1e-25], 0), [3e-25, 1e-25], [1e-25, -1e-25]),
        (Affine([3e-30, 4e-30], 5e-30), [0, 0], [0.6, 0.8]),
        (Halfspace([1e5, 1e5], 0), [3e-34, 1e-34], [1e-34, -1e-34]),
        (Halfspace([0, 0], 1), [3, 4], [3, 4]),
        (Box(-1, 1) & L2Ball(1.1), [3, 1], [1, 0.21**0.5]),
        (Box(-1, 1) & L2Ball(0), [3, 1], [0, 0]),
        (L2Ball(1) & L2Ball(1, [1.8, 0]), [1, 5], [0.9, 0.19**0.5]),
        (Box(-1, 1) & Affine([1, 1], 1), [-1000, 500], [0, 1]),
        (Cube(1.0) & Affine([1, 1], 1), [-1000, 500], [0, 1]),
        (Cube(1.0) & Affine([1, 1], 1), [-1e10, 5e9], [0, 1]),
        (Polyhedron([[0, 1], [1, 1]], [0, 0]), [1, 1], [0, 0]),
        (Polyhedron([[0.01, 1], [0.01, -1]], [0, 0]), [1, 0.3], [0, 0]),
    ],
)
def test_known_answers(within, x, expected):
    assert_allclose(within.project(x), expected, atol=3e-6 * (np.abs(expected).max() or 1))


@pytest.mark.parametrize("within", [L2Ball(1), Halfspace(0, 1)])
@pytest.mark.parametrize("n", [3, 5000])
def test_zeros_of_mixed_precision_stay(x64, within, n):
    u = within.project({"w": jnp.zeros(n, "float32"), "b": jnp.zeros(2, "float64")})
    assert u["w"].dtype == "float32" and not u["w"].any() and not u["b"].any()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_long_vector_of_extreme_size(size):
    x = np.full(10_000, size, "float32")
    assert_allclose(L2Ball(size).project(x), x / 100, rtol=1e-5)
    assert_allclose(Affine(x, 0).project(np.arange(10_000.0)), np.arange(10_000) - 4999.5, atol=0.05)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_is_kept_and_does_not_overflow(half):
    u = L2Ball(1).project(jnp.array([300, 400], half))
    assert u.dtype == half
    assert_allclose(u.astype(float), [0.6, 0.8], rtol=1e-2)


def test_simplex_sums_to_its_total_far_away_and_with_many_small_entries():
    assert_allclose(Simplex().project(1e6 + np.linspace(0, 1, 100)).sum(), 1, rtol=1e-6)
    x = np.append(0.7, np.full(99_999, 0.2))
    assert_allclose(np.sum(Simplex().project(x), dtype=float), 1, rtol=1e-5)


def test_a_pytree_is_one_point():
    x = {"a": jnp.array([3.0, 0], "bfloat16"), "b": 4, "none": jnp.zeros(0)}
    u = L2Ball(2.5).project(x)
    assert (u["a"].dtype, u["a"][0], u["b"]) == (jnp.bfloat16, 1.5, 2)
    assert Simplex(3).project(x)["b"] == 2
    assert Box(0, 1).project(x)["b"] == 1


@pytest.mark.parametrize("within", [Box(-1, 1), L2Ball(2, 0.1), L1Ball(2), NuclearBall(2), Halfspace(1, 9)])
def test_points_inside_come_back_unchanged_with_the_identity_as_jacobian(within):
    both = jit(lambda x: (within.project(x), jax.jacrev(within.project)(x)))
    for x in jnp.zeros((2, 2)), jnp.array([[1, 0.1], [-0.3, 1e-20]]):
        u, jacobian = both(x)
        assert_array_equal(u, x)
        assert_array_equal(jacobian.reshape(4, 4), np.eye(4))


@pytest.mark.parametrize("within", [PSDCone(), NuclearBall(1)])
def test_second_derivatives_at_repeated_eigenvalues(within, x64):
    along, readout = np.random.default_rng(0).normal(size=(2, 4, 4))

    def value(t):
        return jnp.sum(readout * within.project(np.diag([2.0, 2, -1, -1]) + t * along))

    run, h = jit(lambda t: jax.jvp(jax.value_and_grad(value), (t,), (1.0,))), 1e-5
    (after, _), (before, _) = run(h), run(-h)
    assert_allclose(run(0.0)[1], np.subtract(after, before) / (2 * h), atol=1e-6)


@pytest.mark.parametrize("ball", [L2Ball, L1Ball, Simplex])
def test_derivative_by_a_radius_of_zero(ball):
    slope = jit(jax.jacrev(lambda r: ball(r).project(jnp.array([3.0, 4]))))(0.0)
    assert_allclose(slope, [0.6, 0.8] if ball is L2Ball else [0, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("within", "expected"),
    [
        (L2Ball(1), [0.3, 0.42676, -0.85316]),
        (L1Ball(1), [0.3, 0, -0.7]),
        (Simplex(), [0.3, 0.7, 0]),
        (Halfspace(1, 0), [0.3, 2999.7, -3000]),
        (Affine([1, 1, 1], 1), [0.3, 3000.7, -3000]),
    ],
)
def test_steps_that_span_thirty_orders(within, expected):
    x, step = jnp.array([0.3, 1e15, -2e3]), jnp.array([1e-15, 1e15, 1e3])
    assert within.metric(step) is step
    assert_allclose(prox(within, x, step), expected, rtol=1e-4)


@hypothesis.settings(max_examples=100)
@hypothesis.given(st.integers(0, 2**31), st.sampled_from([0, 3, 12]), st.sampled_from([1, 1e4]))
def test_degenerate_polyhedra_with_bounds(seed, span, far):
    rng = np.random.default_rng(seed)
    rows, inside = rng.integers(-1, 2, (14, 8)).astype(float), rng.integers(-2, 3, 8) / 4
    rows[3], rows[4] = rows[0] + rows[1], -rows[5]
    limits = rows @ inside + np.append([0, 0], rng.integers(0, 2, 12))
    lower, upper = inside - rng.integers(0, 3, 8), inside + rng.choice([0, 1, np.inf], 8)
    x, step = jnp.asarray(far * rng.normal(size=8)), jnp.asarray(10 ** rng.uniform(-span, span, 8))
    within = Box(lower, upper) & Affine(rows[:2], limits[:2]) & Polyhedron(rows[2:], limits[2:])
    u = np.asarray(prox(compose(within, None, x), x, step), float)

    rows, limits = np.vstack([rows, -rows[:2], np.eye(8), -np.eye(8)]), np.r_[limits, -limits[:2], upper, -lower]
    excess, scale = rows @ u - limits, 1 + np.abs(u).max()
    assert excess.max() <= 1e-5 * scale
    if span == 0:  # x − u is a positive sum of the active rows
        assert nnls(np.vstack([rows[excess > -1e-4 * scale], np.zeros(8)]).T, x - u)[1] <= 1e-4 * far


def test_a_polyhedron_with_hundreds_of_rows():
    rng = np.random.default_rng(0)
    rows, limits, x = rng.normal(size=(300, 40)), rng.random(300), 5 * rng.normal(size=40)
    u = np.asarray(Polyhedron(rows, limits).project(x), float)
    excess = rows @ u - limits
    assert excess.max() < 1e-5
    assert nnls(rows[excess > -1e-5].T, x - u)[1] < 1e-4


@pytest.mark.parametrize(
    "empty",
    [
        Simplex() & Box(upper=0.2),
        Box(0, 1) & Box(2, 3),
        Box(-1, 1) & Affine([1, 1], 3),
        Affine([[1, 1], [2, 2]], [1, 3]),
        Polyhedron([[1, 1], [-1, -1]], [0, -0.001]),
        L2Ball(1) & L2Ball(1, [2.1, 0]),
        Cube(1.0) & Affine([1, 1], 3),
    ],
)
def test_an_empty_set_is_refused(empty):
    with pytest.raises(ValueError, match="empty"):
        empty.project([1, 2])


def test_traced_numbers_that_leave_no_set_give_nan_in_their_lane_alone():
    builders = L2Ball, L1Ball, Simplex, lambda r: Box(0, r), lambda r: Simplex() & Box(upper=r)
    run = jit(jax.vmap(lambda r: [build(r).project([1, 2]) for build in builders]))
    for u in run(jnp.array([-1.0, 1.0])):
        assert np.isnan(u[0]).all() and np.isfinite(u[1]).all()


def test_support_is_infinite_only_along_unbounded_directions():
    support = jit(lambda within, v: within.support(jnp.array(v, float)))
    assert [support(Box(upper=2), v) for v in ([1, 0], [1, -1])] == [2, np.inf]
    assert [support(L2Ball(np.inf), v) for v in ([0, 0], [1, 0])] == [0, np.inf]
    assert_allclose([support(Halfspace([1, 2], 3), v) for v in ([2, 4], [2, 3])], [6, np.inf], rtol=1e-5)


def test_the_gap_of_a_float32_portfolio_is_tight():
    rng, n = np.random.default_rng(0), 225
    factors, returns = 0.005 * rng.normal(size=(n, 20)) + 0.003, 0.002 * rng.normal(size=n)
    risks = np.vstack([factors.T, np.diag(rng.uniform(0.01, 0.03, n))])
    w, _ = least(lambda w: sum(((100 * risks) @ w) ** 2), lambda w: [w >= 0, sum(w) == 1, returns @ w >= 0.003], (n,))
    value, grad = np.sum((risks @ w) ** 2), 2 * risks.T @ (risks @ w)
    x = jnp.asarray(w)
    bound = jit(compose(Simplex() & Halfspace(-returns, -0.003), None, x).conjugate)(jnp.asarray(-grad), x)
    assert 0 <= float(bound) + grad @ w <= 1e-3 * value


def test_none_in_a_list_of_bounds_is_no_bound():
    box = Box([0, None, None], [None, 1, None])
    assert box.project([-1, 3, -9]).tolist() == [0, 1, -9] and not box.bounded


def test_a_matrix_with_one_column_is_not_repeated_to_fit_x():
    with pytest.raises(ValueError, match="a column for each of the 3 entries"):
        Affine(np.ones((3, 1)), np.ones(3)).project([3, -1, 0])


@pytest.mark.parametrize("entry", [0.0, 3e-30, 3e20])
def test_a_point_that_the_compiler_knows_is_projected_like_any_other(entry):
    def nearest(radius):
        return L2Ball(radius).project(jnp.full(4, entry, "float32"))

    value, slope = jax.jit(lambda: jax.jvp(nearest, (1.0,), (1.0,)))()
    np.testing.assert_allclose([value, slope], np.full((2, 4), [[min(entry, 0.5)], [0.5 * (entry > 1)]]), rtol=1e-6)

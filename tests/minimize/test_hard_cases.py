"""Small problems on which minimisers are known to report success at a wrong point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from gdjax import ConvergenceWarning, Status, sets


def q(x, units=1.0, scale=1.0, shift=0.0):
    x = x * units
    return scale * ((x[0] - 1) ** 2 + 10 * (x[1] - 2) ** 2) + shift


def rosenbrock(x, units=1.0, scale=1.0, shift=0.0):
    x = x * units
    return scale * jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2) + shift


def solved(result, expected, atol=0.0):
    """Converged, with the digits that the default tolerance promises."""
    assert result.converged
    np.testing.assert_allclose(result.x, expected, rtol=1e-4 if result.x.dtype == "float32" else 1e-7, atol=atol)


@pytest.mark.parametrize(
    ("units", "scale", "shift"),
    [
        *[((1, 1), scale, 0.0) for scale in (1.0, 1e-12, 1e-6, 1e12)],
        *[((1, 1), 1.0, shift) for shift in (1e8, -41.0)],
        *[(units, 1.0, 0.0) for units in ((1e-6, 1e-6), (1e8, 1e8), (1e-4, 1e4))],
    ],
)
def test_units(dtype, units, scale, shift):
    units = np.array(units, float)
    solved(gdjax.minimize(q, [0, 0], args=(units, scale, shift)), [1, 2] / units)


@pytest.mark.parametrize("bound", [None, 0.5], ids=["free", "box"])
def test_any_units_of_f_and_of_each_coordinate(dtype, bound):
    @given(st.lists(st.floats(-6, 6), min_size=4, max_size=4), st.sampled_from([0.0, 1.0, -24.2, 1e6]))
    def check(logs, shift):
        units, scale = 10.0 ** np.array(logs[:2]), 10.0 ** sum(logs[2:])
        box = bound and sets.Box(upper=np.array([bound, 9]) / units)
        r = gdjax.minimize(rosenbrock, [-1.2, 1] / units, args=(units, scale, shift * scale), constraint=box)
        solved(r, ([0.5, 0.25] if bound else [1, 1]) / units)

    check()


@pytest.mark.parametrize("constraint", [None, sets.NonNegative()], ids=["free", "orthant"])
@pytest.mark.slow
def test_units_at_large_n(dtype, constraint):
    n = 400
    target = np.cos(np.arange(n))
    expected = np.maximum(target, 0) if constraint else target

    def f(x, units):
        return jnp.sum(jnp.cosh(x * units - target)) + jnp.sum(x * units - expected) ** 2 / n

    @given(st.integers(0, 10**6), st.sampled_from([0.002, 0.5, 1.0]))
    def check(seed, share):
        rng = np.random.default_rng(seed)
        units = 10.0 ** np.where(rng.random(n) <= share, rng.uniform(-4, 4, n), 0)
        r = gdjax.minimize(f, np.zeros(n), args=(units,), constraint=constraint)
        assert r.converged
        np.testing.assert_allclose(r.x * units, expected, atol=1e-4 if dtype == "float32" else 1e-7)

    check()


def test_a_gradient_whose_square_overflows():
    solved(gdjax.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), [60, 0]), [1, 1])


def test_a_large_residual(dtype):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 5)), 100 * rng.normal(size=2000)
    r = gdjax.minimize(lambda w: jnp.sum((X @ w - y) ** 2), np.zeros(5))
    solved(r, np.linalg.lstsq(X, y)[0])
    # From its own answer, with the least value subtracted, f is all rounding error.
    solved(gdjax.minimize(lambda w: jnp.sum((X @ w - y) ** 2) - r.value, r.x), r.x)


def test_poisson_regression_on_raw_features(dtype):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(500), rng.uniform(20, 80, 500), rng.uniform(1e4, 1e5, 500)])
    y = rng.poisson(np.exp(X @ [-1, 0.02, 2e-5]))
    w = np.linalg.lstsq(X, np.log(y + 0.5))[0]
    for _ in range(30):
        w += np.linalg.solve(X.T * np.exp(X @ w) @ X, X.T @ (y - np.exp(X @ w)))
    solved(gdjax.minimize(lambda w: jnp.sum(jnp.exp(X @ w) - y * (X @ w)), np.zeros(3)), w)


@pytest.mark.parametrize(
    ("f", "x0", "box", "expected"),
    [
        (lambda x: jnp.sum(100 * x - jnp.log(x)), [1, 2], None, [0.01, 0.01]),
        (lambda x: jnp.sum(x * jnp.log(x) + 3 * x), [0.9, 0.5], (0, 1), [np.exp(-4)] * 2),
        (lambda x: jnp.sum(x * jnp.log(x) + 3 * x), [1e-25, 0.5], (0, 1), [np.exp(-4)] * 2),
        (lambda x: jnp.sum(x - jnp.log(x)), [-1, 9], (0.5, 3), [1, 1]),
        (lambda x: x[0] - 2 * x[1], [0.5, 0.5], (0, 1), [0, 1]),
        (lambda x: x[0] - 2 * x[1], [1, 0], (0, 1), [0, 1]),
        (lambda x: jnp.sum(x**1.5) + x[0] - 1.5 * x[1], [1, 2], (0, 9), [0, 1]),
        (lambda x: jnp.sum(jnp.sqrt((x - 1) ** 2 + 1e-12) + (x - 5) ** 2), [1, 1], None, [4.5, 4.5]),
    ],
)
@pytest.mark.slow
def test_domains_and_bounds(f, x0, box, expected):
    solved(gdjax.minimize(f, x0, constraint=box and sets.Box(*box)), expected)


def test_a_start_at_the_minimiser_takes_no_step():
    r = gdjax.minimize(q, [1, 2], args=(np.ones(2), 1.0, 0.0))
    assert r.converged and r.steps == 0 and r.grad_evals <= 2


@pytest.mark.parametrize("f", [lambda x: jnp.sum(x**2), lambda x: jnp.sum(x**4), lambda x: (x[0] + x[1]) ** 2])
@pytest.mark.slow
def test_minima_at_zero_flat_or_not_unique(dtype, f):
    r = gdjax.minimize(f, [1.3, 2.1])
    assert r.converged and r.value < (1e-4 if dtype == "float32" else 1e-7) ** 2


@pytest.mark.parametrize(
    ("f", "x0"),
    [
        (lambda x: jnp.sum(x - 2 * jnp.sqrt(x)), [0, 0]),
        (jnp.linalg.norm, [0, 0]),
        (lambda x: jnp.sum(x - jnp.log(x)), [-1, -2]),
        (lambda x: q(x) + jnp.nan, [0, 0]),
    ],
)
def test_a_bad_start_is_returned(f, x0):
    with pytest.warns(ConvergenceWarning, match="BAD_START"):
        r = gdjax.minimize(f, x0)
    assert r.status == Status.BAD_START and r.x.tolist() == x0


@pytest.mark.parametrize(
    "f",
    [
        jnp.sum,
        lambda x: -jnp.sum(x**2),
        lambda x: -jnp.sum(jnp.log(x)),
        lambda x: jnp.sum(jnp.exp(-x)),
        lambda x: x[0] ** 3 + x[1] ** 2,
        lambda x: (x[0] + 1) ** 3 + (x[1] - 3) ** 2,
        lambda x: -jnp.exp(-jnp.sum((x - 100) ** 2)),
    ],
    ids=["linear", "concave", "logarithm", "asymptote", "inflection at 0", "inflection", "plateau"],
)
@pytest.mark.slow
def test_no_minimum_in_reach_is_never_convergence(f):
    with pytest.warns(ConvergenceWarning):
        r = gdjax.minimize(f, [1, 1])
    assert not r.converged and np.all(np.isfinite(r.x)) and np.isfinite(r.value)


@pytest.mark.parametrize("n", [2, 300])
@pytest.mark.parametrize("constraint", [None, sets.Box(-2, 2)], ids=["free", "box"])
@pytest.mark.slow
def test_saddles_are_left(n, constraint):
    f = lambda x: jnp.sum(x[:-1] ** 2) + (x[-1] ** 2 - 1) ** 2  # noqa: E731
    r = gdjax.minimize(f, np.append(np.ones(n - 1), 0), constraint=constraint)
    assert r.converged and r.value < 1e-10


@pytest.mark.parametrize(
    ("f", "n"), [(lambda x: x[0] ** 4 - x[1] ** 4, 2), (lambda x: x[0] ** 3 + jnp.sum(x[1:] ** 2), 100)]
)
def test_degenerate_saddles_are_not_convergence(f, n):
    with pytest.warns(ConvergenceWarning):
        assert not gdjax.minimize(f, np.full(n, n > 2)).converged


@pytest.mark.parametrize("power", [3, 4])
def test_a_saddle_with_no_curvature_is_left_along_one_entry_among_many(power):
    def f(x, bad):
        return jnp.sum(jnp.where(bad, x**6 - x**power, 5 * x**4))

    r = gdjax.minimize(f, np.zeros(100), args=(np.arange(100) == 37,))
    assert r.x[37] ** (6 - power) == pytest.approx(power / 6, rel=1e-3)


@pytest.mark.parametrize("n", [3, 100])
@pytest.mark.slow
def test_an_inflection_along_no_axis_is_passed(n):
    """u³ + u⁴/4 has its minimum of −6.75 at u = −3."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(n, n)))[0]

    def f(x, centre):
        u = turn @ (x - centre)
        return u[0] ** 3 + u[0] ** 4 / 4 + jnp.sum(u[1:] ** 2)

    for centre, ahead in [(0.0, 0), (0.0, 0.3), (10.0, 1)]:
        r = gdjax.minimize(f, centre + ahead * turn[0], args=(centre,))
        assert r.converged and r.value == pytest.approx(-6.75, rel=1e-5)


def test_an_inflection_far_from_the_origin_is_passed(dtype):
    solved(gdjax.minimize(lambda x: jnp.sum((x - 100) ** 3 + (x - 100) ** 4 / 4), [101]), [97])


@pytest.mark.parametrize("angle", [0.0, 0.7])
def test_a_saddle_whose_way_down_is_curved_is_left(dtype, angle):
    """Peano's function rises along every straight line through 0. On v = 1.5u² it is u⁶/10 − u⁴/4."""

    def f(x, turn):
        u, v = turn @ x
        return (v - u**2) * (v - 2 * u**2) + u**6 / 10

    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    r = gdjax.minimize(f, [0, 0], args=(turn,))
    assert r.converged
    assert r.value == pytest.approx(-25 / 108, rel=1e-4)


@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("condition", [1e4, 1e5, 1e6])
def test_least_squares_beyond_float32_is_solved_or_says_so(condition, seed):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=shape))[0] for shape in ((500, 20), (20, 20)))
    X = (left * np.geomspace(1, 1 / condition, 20) @ right).astype("float32")
    y = (left @ rng.normal(size=20) + rng.normal(size=500) / 15).astype("float32")
    r = gdjax.minimize(lambda w: jnp.sum((X @ w - y) ** 2), np.zeros(20, "float32"))
    least = np.linalg.lstsq(X.astype(float), y.astype(float))[1][0]
    assert r.converged or condition > 1e4
    assert not r.converged or np.sum((X @ np.asarray(r.x, float) - y) ** 2) <= 1.001 * least


@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
def test_a_plateau_in_one_entry_is_not_convergence():
    for start in (5, 10, 15, 20, 40):
        r = gdjax.minimize(lambda x: (jax.nn.sigmoid(x[0]) - 0.3) ** 2 + (x[1] - 1) ** 2, [start, 0])
        assert (r.converged or start > 15) and (r.value < 1e-10 or not r.converged)


def test_an_entry_that_ceases_to_matter_is_no_plateau():
    """The data is negative, so the height goes to its bound, and then any rate fits as well as another."""
    t = np.linspace(0, 2, 9)
    r = gdjax.minimize(lambda p: jnp.mean((p[0] * jnp.exp(-p[1] * t) + 1) ** 2), [3, 1], constraint=sets.Box(0, 5))
    assert r.converged and r.x[0] == 0 and r.x[1] != 1


@pytest.mark.parametrize("spread", [0.0, 1.0], ids=["from the saddle at 0", "from anywhere"])
@pytest.mark.slow
def test_matrix_factorisation(dtype, spread):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        M, x0 = rng.normal(size=(6, 6)), spread * rng.normal(size=(2, 6, 2))
        r = gdjax.minimize(lambda x, M: jnp.sum((x[0] @ x[1].T - M) ** 2), x0, args=(M,))
        assert r.converged and r.value == pytest.approx(np.sum(np.linalg.svd(M)[1][2:] ** 2), rel=1e-5)


def test_an_indefinite_quadratic_on_a_ball():
    for seed in range(8):
        A = np.random.default_rng(seed).normal(size=(100, 100))
        r = gdjax.minimize(lambda x, A: x @ A @ x, np.ones(100), args=(A,), constraint=sets.L2Ball(1))
        assert r.converged and r.value == pytest.approx(np.linalg.eigvalsh(A + A.T)[0] / 2, rel=1e-5)


def test_a_valley_that_falls_for_ever_is_not_convergence(dtype):
    # a·exp(bt) + c comes ever nearer to a straight line as a grows and b shrinks.
    t = np.linspace(0, 4, 30)
    y = 1 - t / 2 + np.cos(7 * np.pi * t) / 20 + np.exp(-2 * t)
    with pytest.warns(ConvergenceWarning):
        r = gdjax.minimize(lambda p: jnp.sum((p[0] * jnp.exp(p[1] * t) + p[2] - y) ** 2), [-2, 0.2, 3])
    assert r.x[0] < -20 and not r.converged


@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
def test_power_laws_that_run_off_towards_a_logarithm_are_not_convergence():
    t, rng = np.linspace(0.1, 10, 40), np.random.default_rng(0)
    for _ in range(12):
        y = 3 * t**1.5 + 20 + rng.normal(size=40) / 2
        r = gdjax.minimize(lambda p, y: jnp.sum((p[0] * t ** p[1] + p[2] - y) ** 2), [-30, -0.3, 80], args=(y,))
        assert r.x[1] < 0 and not r.converged  # The fit improves for ever as the power rises to 0.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gdjax.ConvergenceWarning")
def test_a_weight_that_separates_some_of_the_data_has_no_minimum():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(200), rng.normal(size=200), rng.random(200) < 0.1])
        y = np.where(X[:, 2] > 0, 1, np.sign(X[:, 1] + rng.logistic(size=200)))
        r = gdjax.minimize(lambda w, X, y: jnp.sum(jnp.logaddexp(0, -y * (X @ w))), np.zeros(3), args=(X, y))
        assert r.x[2] > 10 and not r.converged, seed


def squares(w, X, y):
    return jnp.mean((X @ w - y) ** 2)


def test_a_restart_from_the_answer_converges(dtype):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(100), rng.integers(2019, 2024, 100), rng.normal(size=(100, 3))])
        y = 3 + (X - X.mean(0)) @ rng.normal(size=5) + seed % 2 * rng.normal(size=100) / 10
        first = gdjax.minimize(squares, np.zeros(5), args=(X, y))
        assert first.converged and gdjax.minimize(squares, first.x, args=(X, y)).converged, seed


@pytest.mark.slow
def test_a_year_among_hundreds_of_features():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(600), rng.integers(2015, 2024, 600), rng.normal(size=(600, 298))])
        y = (X - X.mean(0)) @ rng.normal(size=300) + rng.normal(size=600) / 10
        r = gdjax.minimize(squares, np.zeros(300), args=(X, y))
        assert r.converged and r.value <= 1.01 * np.linalg.lstsq(X, y)[1][0] / 600, seed


def test_a_saddle_on_the_boundary_is_left_and_a_corner_is_kept():
    solved(gdjax.minimize(lambda x: -jnp.sum(x**2), [0.0], constraint=sets.Box(0, 1)), [1])
    solved(gdjax.minimize(lambda x: x[0] * x[1], [0, 0], constraint=sets.NonNegative()), [0, 0])


def test_each_lane_has_its_own_status():
    r = jax.vmap(lambda a: gdjax.minimize(lambda x: a * x**2 - 2 * x, 0.0))(jnp.array([1.0, -1.0, 2.0]))
    assert r.status.tolist() == [Status.CONVERGED, Status.DIVERGED, Status.CONVERGED]
    np.testing.assert_allclose(r.x[::2], [1, 0.5], rtol=1e-6)


def test_a_wrong_gradient_is_not_convergence():
    f = jax.custom_jvp(q)
    f.defjvp(lambda x, dx: (q(x[0]), -jax.jvp(q, x[:1], dx[:1])[1]))
    with pytest.warns(ConvergenceWarning, match="STALLED.*correct gradient"):
        assert gdjax.minimize(f, [0, 0]).value <= 41.001


def test_a_jump_in_f_is_not_taken_for_rounding():
    f = lambda x: jnp.sum((x - 3) ** 2) + 50 * (x[0] > 1)  # noqa: E731
    with pytest.warns(ConvergenceWarning, match="STALLED"):
        assert gdjax.minimize(f, [0, 0]).value <= 8


@pytest.mark.slow
def test_slow_lanes_among_many_get_all_their_steps():
    def solve(steepness):
        return gdjax.minimize(lambda x: (1 - x[0]) ** 2 + steepness * (x[1] - x[0] ** 2) ** 2, [-1.2, 1])

    slow = np.arange(5000) % 700 == 699
    r = jax.vmap(solve)(np.where(slow, 1e4, 0.1))
    assert np.all(r.converged) and r.steps[slow].min() > 5 * r.steps[~slow].max()
    np.testing.assert_allclose(r.x, np.ones((5000, 2)), rtol=1e-3)


@pytest.mark.slow
def test_lanes_among_many_leave_their_saddles():
    def solve(y):
        return gdjax.minimize(lambda x: (x[0] - 1) ** 2 + (x[1] ** 2 - 1) ** 2, jnp.array([3, y]))

    run = jax.jit(jax.vmap(solve))
    for one_in in (50, 2, 1):  # From y = 0 the gradient leads to the saddle (1, 0).
        r = run(np.where(np.arange(5000) % one_in, 2.0, 0.0))
        assert np.all(r.converged)
        np.testing.assert_allclose(abs(r.x), np.ones((5000, 2)), rtol=1e-3)

"""The theorem's bound, and the gap that a run proves."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from gdjax import sets, theory


def largest(x, L):
    """L‖x‖∞, with a subgradient that picks one entry where several tie."""
    return L * jnp.abs(x)[jnp.argmax(jnp.abs(x))]


@pytest.mark.parametrize("steps", [1, 4, 100])
def test_the_bound_is_met_exactly_on_the_tight_example(dtype, steps):
    R, L = 3.0, 2.0
    plan = theory.plan(distance=R, lipschitz=L, steps=steps)
    r = gdjax.gradient_descent(
        largest,
        np.full(steps, R / np.sqrt(steps)),
        args=(L,),
        steps=plan.steps,
        step_size=plan.step_size,
        convex=True,
        distance=R,
    )
    assert r.value == pytest.approx(R * L / np.sqrt(steps), rel=10 * float(np.finfo(dtype).eps))
    assert r.value <= r.gap <= plan.error * (1 + 2000 * np.finfo(dtype).eps)


def test_halving_the_error_takes_four_times_the_steps():
    plans = [theory.plan(distance=3, lipschitz=7, error=error) for error in (7, 3.5, 1.75)]
    assert [plan.steps for plan in plans] == [9, 36, 144]
    for plan, error in zip(plans, (7, 3.5, 1.75), strict=True):
        x0 = np.full(plan.steps, 3 / np.sqrt(plan.steps))
        r = gdjax.gradient_descent(largest, x0, args=(7.0,), steps=plan.steps, step_size=plan.step_size)
        assert r.value == pytest.approx(error)


@pytest.mark.parametrize(
    "options",
    [{}, {"steps": 1, "error": 1}, {"steps": 0}, {"error": 0}, {"error": 1e-9}, {"steps": 1, "distance": -1}],
)
def test_bad_plans_are_refused(options):
    with pytest.raises(ValueError, match="`"):
        theory.plan(**{"distance": 1, "lipschitz": 1, **options})


def deviations(w, X, y):
    return jnp.mean(jnp.abs(X @ w - y))


def least_deviations(X, y, region):
    w = cp.Variable(X.shape[1])
    return cp.Problem(cp.Minimize(cp.mean(cp.abs(X @ w - y))), region(w)).solve(cp.CLARABEL), w.value


@pytest.mark.parametrize("kind", ["ball", "box", "distance", "orthant and distance"])
def test_the_gap_is_never_below_the_true_gap(dtype, kind):
    @given(st.integers(0, 10**6), st.floats(-3, 0.3), st.integers(1, 400), st.floats(0.1, 3))
    def check(seed, log_size, steps, radius):
        rng = np.random.default_rng(seed)
        X, y, x0 = (rng.normal(size=shape).astype(dtype) for shape in ((20, 4), 20, 4))
        constraint, region = {
            "ball": (sets.L2Ball(radius), lambda w: [cp.norm(w) <= radius]),
            "box": (sets.Box(-radius, radius), lambda w: [cp.abs(w) <= radius]),
            "distance": (None, lambda w: []),
            "orthant and distance": (sets.NonNegative(), lambda w: [w >= 0]),
        }[kind]
        least, minimiser = least_deviations(X, y, region)
        distance = 1.001 * np.linalg.norm(x0 - minimiser) if "distance" in kind else None
        options = {"constraint": constraint, "distance": distance, "convex": True}
        r = gdjax.gradient_descent(deviations, x0, args=(X, y), steps=steps, step_size=10**log_size, **options)
        assert np.mean(np.abs(X @ np.asarray(r.x, float) - y)) - least - 1e-8 <= r.gap < np.inf

    check()


def test_the_weighted_gap_is_far_below_the_theorem_on_an_active_ball(dtype):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(200, 20))
    y = X @ rng.normal(size=20) + rng.normal(size=200)
    radius = np.linalg.norm(least_deviations(X, y, lambda w: [])[1]) / 2
    least, _ = least_deviations(X, y, lambda w: [cp.norm(w) <= radius])
    plan = theory.plan(distance=radius, lipschitz=np.linalg.norm(X, 2) / np.sqrt(200), steps=1000)
    options = {"steps": 1000, "step_size": plan.step_size, "constraint": sets.L2Ball(radius), "convex": True}
    r = gdjax.gradient_descent(deviations, np.zeros(20), args=(X, y), output="weighted", **options)
    assert r.value - least <= r.gap <= plan.error / 200


def test_no_gap_without_convexity_and_a_bounded_region():
    for options in ({"constraint": sets.L2Ball(1)}, {"convex": True}, {"convex": True, "constraint": sets.Box(0)}):
        assert gdjax.gradient_descent(lambda x: (x - 5) ** 2, 0.5, steps=9, step_size=0.1, **options).gap == np.inf


@pytest.mark.parametrize("f", [lambda x: (x**2 - 1) ** 2, lambda x: jnp.sin(3 * x), lambda x: -(x**2)])
def test_values_that_contradict_convexity_void_the_gap(f):
    r = gdjax.gradient_descent(f, 0.2, steps=100, step_size=0.05, constraint=sets.Box(-3, 3), convex=True)
    assert r.gap == np.inf


def test_a_distance_that_the_run_disproves_voids_the_gap():
    r = gdjax.gradient_descent(lambda x: (x - 5) ** 2, 0.0, steps=100, step_size=0.1, convex=True, distance=1)
    assert r.gap == np.inf


def test_the_gap_allows_for_rounding_over_a_long_run():
    f = lambda x: 1000 + jnp.abs(x - 0.1)  # noqa: E731
    r = gdjax.gradient_descent(f, 1.0, steps=10**6, step_size=1e-4, constraint=sets.Box(-2, 2), convex=True)
    assert abs(float(r.x) - 0.1) <= r.gap < 0.05


def test_the_gap_has_a_history_and_lanes():
    def run(radius):
        options = {"constraint": sets.L2Ball(radius), "convex": True, "history": 10}
        return gdjax.gradient_descent(lambda x: (x - 5) ** 2, 0.0, steps=100, step_size=0.01, **options)

    radii = jnp.array([1.0, 2.0])
    history = jax.vmap(run)(radii).history
    assert np.all(history.output_value - (5 - radii[:, None]) ** 2 <= history.gap)
    assert np.all(history.gap[:, -1] < history.gap[:, 0] / 3)

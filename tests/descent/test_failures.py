"""Runs that go wrong say so, and bad arguments never start one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from gdjax import ConvergenceWarning, Status, sets, step_sizes


def bowl(x):
    return jnp.sum((x - 1) ** 2)


@pytest.mark.parametrize("output", ["average", "best"])
@pytest.mark.parametrize("steps", [20, 5000], ids=["before overflow", "after overflow"])
def test_a_step_size_that_blows_up(dtype, steps, output):
    with pytest.warns(ConvergenceWarning, match="DIVERGED.*smaller `step_size`"):
        r = gdjax.gradient_descent(bowl, [3.0, 2.0], steps=steps, step_size=1.5, output=output)
    assert r.status == Status.DIVERGED
    assert np.all(np.isfinite(r.x_last)) and r.value == bowl(r.x) <= 5


def test_leaving_the_domain_returns_the_best_point_at_hand():
    with pytest.warns(ConvergenceWarning, match="DIVERGED after 4 steps"):
        r = gdjax.gradient_descent(lambda x: x + 0 * jnp.sqrt(x), 3.5, steps=100, step_size=1)
    assert (r.x, r.value) == (2, 2)


def test_blowing_up_far_from_the_origin():
    with pytest.warns(ConvergenceWarning, match="DIVERGED"):
        assert gdjax.gradient_descent(lambda x: (x - 1000) ** 2, 999, steps=50, step_size=1.1).value <= 1


def test_oscillating_at_a_kink_is_not_divergence():
    assert gdjax.gradient_descent(jnp.abs, 1e-6, steps=11, step_size=1).status == Status.COMPLETED


@pytest.mark.parametrize("f", [lambda x: jnp.sum(x - 2 * jnp.sqrt(x)), jnp.linalg.norm, lambda x: bowl(x) + jnp.nan])
def test_a_bad_start_is_returned(f):
    with pytest.warns(ConvergenceWarning, match="BAD_START.*not finite at x0"):
        r = gdjax.gradient_descent(f, np.zeros(2), steps=10, step_size=0.1)
    assert (r.status, r.steps, r.x.tolist()) == (Status.BAD_START, 0, [0, 0])


def test_each_lane_has_its_own_status():
    def run(a, size, radius):
        f = lambda x: a * x**2 - 2 * x  # noqa: E731
        return gdjax.gradient_descent(f, 0.1, steps=600, step_size=size, constraint=sets.L2Ball(radius), output="last")

    a, sizes = jnp.array([1.0, -1.0, 2.0, 1.0, 1.0]), jnp.array([0.2, 0.2, 0.2, -0.2, 0.2])
    r = jax.vmap(run)(a, sizes, jnp.array([jnp.inf, jnp.inf, jnp.inf, jnp.inf, -1.0]))
    expected = [Status.COMPLETED, Status.DIVERGED, Status.COMPLETED, Status.DIVERGED, Status.INFEASIBLE]
    assert r.status.tolist() == expected
    assert np.all(np.isfinite(r.x))
    np.testing.assert_allclose(r.x[::2], [1, 0.5, 0.1], rtol=1e-6)
    assert "2 COMPLETED" in repr(r)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"steps": -1}, ValueError, "`steps`"),
        ({"steps": 2.5}, ValueError, "whole number"),
        ({"steps": 2**31}, ValueError, "below 2"),
        ({"step_size": -0.1}, ValueError, "`step_size`"),
        ({"step_size": np.nan}, ValueError, "`step_size`"),
        ({"step_size": "auto"}, TypeError, "`step_size`"),
        ({"step_size": step_sizes.DoG}, TypeError, "call it"),
        ({"output": "mean"}, ValueError, "average"),
        ({"args": np.ones(2)}, TypeError, r"args=\(data,\)"),
        ({"distance": -1}, ValueError, "`distance`"),
        ({"history": -1}, ValueError, "`history`"),
        ({"has_aux": True}, TypeError, "value, aux"),
        ({"f": lambda x: x}, ValueError, r"shape \(2,\)"),
        ({"f": lambda x: (x[0], 1)}, TypeError, "has_aux=True"),
        ({"f": lambda x: x[0] * 1j}, TypeError, "real"),
        ({"f": 3}, TypeError, "`f`"),
        ({"x0": "one"}, TypeError, "not numeric"),
        ({"x0": []}, ValueError, "no numbers"),
        ({"x0": [[1, 2], [3]]}, ValueError, "different lengths"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    options = {"f": bowl, "x0": np.zeros(2), "steps": 3, "step_size": 0.1, **options}
    with pytest.raises(error, match=words):
        gdjax.gradient_descent(options.pop("f"), options.pop("x0"), **options)


def test_traced_steps_are_refused():
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda steps: gdjax.gradient_descent(bowl, 0.0, steps=steps))(3)

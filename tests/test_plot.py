import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import gdjax
import gdjax.plot
from gdjax import sets, theory

BALL, PLAN = sets.L2Ball(1), theory.plan(distance=1, lipschitz=8, steps=20)


def f(x):
    return jnp.sum((x - jnp.array([3.0, 0.0])) ** 2)


def descend(x0=(0.0, 0.0), history=True):
    options = {"constraint": BALL, "convex": True, "history": history}
    return gdjax.gradient_descent(f, jnp.array(x0), steps=PLAN.steps, step_size=PLAN.step_size, **options)


def lines(ax):
    drawn = {line.get_label(): line.get_xydata() for line in ax.lines}
    plt.close(ax.figure)
    return drawn


def test_convergence_draws_error_gap_and_bound_in_order():
    ax = plt.subplots()[1]
    assert gdjax.plot.convergence(descend(), optimum=4, plan=PLAN, ax=ax) is ax
    drawn = lines(ax)
    assert drawn["true error"][0].tolist() == [0, 5]
    assert drawn["true error"][-1, 1] <= drawn["proved gap"][-1, 1] <= drawn["theorem's bound"][-1, 1]
    np.testing.assert_allclose(drawn["theorem's bound"][-1], [20, PLAN.error])


def test_convergence_of_several_runs_drops_empty_records():
    traced = jax.jit(lambda: gdjax.minimize(f, [0, 0], history=True, max_steps=50))()
    drawn = lines(gdjax.plot.convergence({"descent": descend(), "minimize": traced}))
    assert set(drawn) == {"descent: residual", "descent: proved gap", "minimize: residual"}
    assert len(drawn["minimize: residual"]) == traced.steps + 1


def test_trajectory_draws_the_iterates_and_their_mean():
    result = descend((0.0, 1.0))
    drawn = lines(gdjax.plot.trajectory(f, result, constraint=BALL))
    np.testing.assert_array_equal(drawn["iterates"], result.history.x)
    np.testing.assert_allclose(drawn["their mean"][-2], result.x, rtol=1e-5)


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(ValueError, match="history=True"):
        gdjax.plot.convergence(descend(history=False))
    with pytest.raises(ValueError, match="lanes"):
        gdjax.plot.convergence(jax.tree.map(lambda a: a[None], descend()))
    with pytest.raises(ValueError, match="two numbers"):
        gdjax.plot.trajectory(jnp.sum, gdjax.gradient_descent(jnp.sum, np.ones(3), steps=1, history=True))

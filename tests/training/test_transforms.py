"""`constrain` and `average_iterates` in a loop of the user's own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import penalties, sets
from gdjax.transforms import average_iterates, averaged_params, constrain


def train(optimizer, f, x, steps):
    def step(carry, _):
        x, state = carry
        value, grad = jax.value_and_grad(f)(x)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=f)
        return (optax.apply_updates(x, updates), state), None

    optimizer = optax.with_extra_args_support(optimizer)
    return jax.jit(lambda x: jax.lax.scan(step, (x, optimizer.init(x)), length=steps)[0])(x)


def far(x):
    return 0.5 * jnp.sum((x - jnp.array([10.0, 2.0])) ** 2)


def three_problems(x):
    lasso = 0.5 * jnp.sum(jnp.array([1.0, 4.0, 9.0]) * (x["lasso"] - jnp.array([2.0, -0.1, -1.0])) ** 2)
    return far(x["ball"]) + x["simplex"] @ jnp.array([1.0, 2.0, 3.0]) + lasso


def warm_up(peak):
    return optax.warmup_cosine_decay_schedule(0, peak, 100, 3000)


OPTIMIZERS = {
    "momentum": optax.sgd(0.01, momentum=0.9),
    "adam": optax.adam(0.01),
    "adamw, clipped, from a rate of 0": optax.chain(optax.clip_by_global_norm(1), optax.adamw(warm_up(0.03))),
    "rmsprop": optax.rmsprop(warm_up(0.01)),
    "adagrad, accumulated": optax.MultiSteps(optax.adagrad(0.5), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_reach_the_true_optimum(name):
    constraint = {"ball": sets.L2Ball(1), "simplex": sets.Simplex()}
    optimizer = constrain(OPTIMIZERS[name], constraint, penalty={"lasso": penalties.L1(1)})
    # No entry starts at its optimum, where Adam at a constant rate has seen no gradient and is unstable.
    x0 = {"ball": jnp.array([-3.0, 4.0]), "simplex": jnp.ones(3) / 3, "lasso": jnp.array([3.0, 1, 1])}
    x = train(optimizer, three_problems, x0, 3000)[0]
    np.testing.assert_allclose(x["ball"], np.array([10, 2]) / np.sqrt(104), atol=1e-4)
    np.testing.assert_allclose(x["simplex"], [1, 0, 0], atol=1e-6)
    np.testing.assert_allclose(x["lasso"], [1, 0, -8 / 9], atol=1e-4)
    assert x["lasso"][1] == 0


def test_weight_decay_and_rates_by_leaf_under_one_set(x64):
    """Decay adds ‖x‖²/2, so the optimum is the projection of c/2."""
    rates = optax.partition({"a": optax.adam(warm_up(0.1)), "b": optax.sgd(0.01)}, {"a": "a", "b": "b"})
    optimizer = constrain(optax.chain(optax.add_decayed_weights(1.0), rates), sets.Simplex())
    x0, c = {"a": jnp.ones(2) / 4, "b": jnp.ones(2) / 4}, {"a": jnp.array([2.0, 0.0]), "b": jnp.array([1.2, 0.8])}
    x = train(optimizer, lambda x: sum(0.5 * jnp.sum((x[k] - c[k]) ** 2) for k in c), x0, 3000)[0]
    np.testing.assert_allclose([*x["a"], *x["b"]], [2 / 3, 0, 4 / 15, 1 / 15], atol=1e-6)


def test_a_set_that_is_not_convex():
    """The optimum is nearer to the centre than the sphere is, so the force points inwards."""
    optimizer = constrain(optax.adam(0.01), lambda x: x / jnp.linalg.norm(x))
    x = train(optimizer, lambda x: jnp.sum((x - jnp.array([0.4, 0.3])) ** 2), jnp.array([0.0, 1.0]), 2000)[0]
    np.testing.assert_allclose(x, [0.8, 0.6], atol=1e-4)


def test_a_line_search_in_a_box():
    """L-BFGS mixes the entries, so clipping its steps would stop short."""
    A, b = jnp.array([[2.0, 1.8], [1.8, 2.0]]), jnp.array([1.0, -1.0])
    x = train(constrain(optax.lbfgs(), sets.NonNegative()), lambda x: x @ A @ x / 2 - b @ x, jnp.ones(2), 15)[0]
    np.testing.assert_allclose(x, [0.5, 0], atol=1e-5)


def test_around_sgd_they_retrace_gradient_descent(dtype):
    schedule, x0, ball = optax.linear_schedule(0, 0.05, 30), jnp.array([-0.6, 0.3], dtype), sets.L2Ball(1)
    x, state = train(optax.chain(constrain(optax.sgd(schedule), ball), average_iterates()), far, x0, 25)
    r = gdjax.gradient_descent(far, x0, steps=25, step_size=schedule, constraint=ball)
    chex.assert_trees_all_close((x, averaged_params(state)), (r.x_last, r.x), atol=20 * np.finfo(dtype).eps)
    assert x.dtype == averaged_params(state).dtype == dtype


def test_boxes_and_free_leaves_pay_nothing():
    x0 = {"boxed": jnp.zeros(2), "free": jnp.zeros(2)}
    f = lambda x: far(x["boxed"]) + far(x["free"])  # noqa: E731
    x, state = train(constrain(optax.adam(0.1), {"boxed": sets.Box(upper=2.5)}), f, x0, 30)
    plain, plain_state = train(optax.adam(0.1), f, x0, 30)
    np.testing.assert_array_equal(x["free"], plain["free"])
    np.testing.assert_allclose(x["boxed"], [2.5, plain["boxed"][1]], rtol=1e-6)
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(plain_state))


def test_rounding_never_carries_a_parameter_over_a_bound():
    x, optimizer = jnp.linspace(0.3, 50, 1000), constrain(optax.sgd(1.0), sets.Box(lower=0.1))
    updates = jax.jit(optimizer.update)(x, optimizer.init(x), x)[0]
    assert np.float32(0.1) <= (x + updates).min() <= (x + updates).max() < 0.1001


def test_inside_partition_multisteps_and_inject_hyperparams():
    def grouped(learning_rate, radius):
        inside = optax.chain(constrain(optax.adam(learning_rate), sets.L2Ball(radius)), average_iterates("weighted"))
        return optax.partition({"a": inside, "b": optax.set_to_zero()}, {"a": "a", "b": "b"})

    optimizer = optax.MultiSteps(optax.inject_hyperparams(grouped)(0.02, 2.0), 2).gradient_transformation()
    x, state = train(optimizer, lambda x: far(x["a"]) + far(x["b"]), {"a": jnp.zeros(2), "b": jnp.ones(2)}, 2000)
    best = {"a": np.array([20, 4]) / np.sqrt(104), "b": np.ones(2)}
    chex.assert_trees_all_close(x, averaged_params(state, x), best, atol=1e-3)
    with pytest.raises(ValueError, match=r"No mean covers `params\['b'\]`"):
        averaged_params(state)


def test_misuse_is_refused():
    x = jnp.zeros(2)
    for transformation in (constrain(optax.sgd(1.0), sets.Box(0, 1)), average_iterates()):
        with pytest.raises(ValueError, match="needs the parameters"):
            transformation.update(x, transformation.init(x))
    with pytest.raises(TypeError, match="optax transformation"):
        constrain(optax.adam, sets.Box(0, 1))
    with pytest.raises(ValueError, match="average_iterates"):
        averaged_params(optax.adam(1.0).init(x))


def test_centred_rmsprop_survives_the_steady_gradient_at_a_bound():
    slope, x0 = jnp.linspace(-9, 9, 50), jnp.full(50, 0.5)
    rmsprop, box, f = optax.rmsprop(0.01, centered=True), sets.Box(0, 1), lambda x: slope @ x
    np.testing.assert_allclose(train(constrain(rmsprop, box), f, x0, 600)[0], slope < 0, atol=1e-5)
    r = gdjax.gradient_descent(f, x0, steps=600, optimizer=rmsprop, constraint=box, output="last")
    np.testing.assert_allclose(r.x, slope < 0, atol=1e-5)


def test_params_may_be_a_whole_model_as_with_optax():
    model, grads = {"w": 0.0, "activation": jnp.tanh}, {"w": jnp.float32(-3), "activation": None}
    optimizer = optax.chain(constrain(optax.sgd(1.0), sets.L2Ball(2)), average_iterates())
    updates, state = optimizer.update(grads, optimizer.init({"w": 0.0, "activation": None}), model)
    assert updates == {"w": 2, "activation": None} and averaged_params(state) == {"w": 0, "activation": None}

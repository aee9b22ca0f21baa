"""`gradient_descent(..., optimizer=)`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import ConvergenceWarning, Status, sets


def valley(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def test_it_retraces_a_plain_optax_loop_and_compiles_once(dtype, compilations):
    def chain():
        return optax.chain(optax.clip_by_global_norm(5.0), optax.adamw(optax.cosine_decay_schedule(0.1, 20)))

    optimizer, xs = chain(), [jnp.array([-1.0, 1.0], dtype)]
    state, update = optimizer.init(xs[0]), jax.jit(lambda x, state: optimizer.update(jax.grad(valley)(x), state, x))
    for _ in range(12):
        updates, state = update(xs[-1], state)
        xs.append(xs[-1] + updates)
    gdjax.gradient_descent(valley, xs[0], steps=12, optimizer=chain())
    with compilations() as seen:
        r = gdjax.gradient_descent(valley, xs[0], steps=12, optimizer=chain())
    assert not seen and r.status == Status.COMPLETED
    np.testing.assert_allclose([r.x, r.x_last], [np.mean(xs[:-1], axis=0), xs[-1]], rtol=200 * np.finfo(dtype).eps)


def test_lbfgs_is_given_the_function_in_the_dtype_of_x(x64):
    r = gdjax.gradient_descent(valley, np.float32([-1.2, 1]), steps=60, optimizer=optax.lbfgs(), output="last")
    np.testing.assert_allclose(r.x, [1, 1], atol=1e-4)
    assert r.grad_evals >= 120 and r.x.dtype == np.float32


def test_lookahead_keeps_its_slow_weights():
    """The fast weights take two steps of 1, and go back half of the way."""
    r = gdjax.gradient_descent(lambda x: -x, 0.0, steps=5, optimizer=optax.lookahead(optax.sgd(1.0), 2, 0.5))
    assert r.x_last == 3


def test_polyak_is_given_the_value():
    optimizer = optax.polyak_sgd(max_learning_rate=10.0, f_min=1.0)
    r = gdjax.gradient_descent(lambda x: 1 + x**2, 8.0, steps=3, optimizer=optimizer, constraint=sets.Box(1.5))
    assert (r.x, r.x_last) == (pytest.approx(14 / 3), 1.5)


def test_derivatives_and_lanes_through_a_constrained_optimizer():
    """The answer is c/‖c‖ outside the ball and c inside it."""

    def answer(c):
        options = {"optimizer": optax.sgd(0.2, momentum=0.5), "constraint": sets.L2Ball(1), "output": "last"}
        return gdjax.gradient_descent(lambda x: jnp.sum((x - c) ** 2), jnp.zeros(2), steps=200, **options).x[0]

    slopes = jax.jit(jax.vmap(jax.grad(answer)))(jnp.array([[3.0, 4.0], [0.3, 0.4]]))
    np.testing.assert_allclose(slopes, [[16 / 125, -12 / 125], [1, 0]], atol=1e-3)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.sgd(0.05), [1, 0.7, -1, -0.4]),
        (optax.sgd(0.02, momentum=0.9), [1, 0.7, -1, -0.4]),
        (optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.02, momentum=0.9)), [1, 0.7 / 1.01, -1, -0.4 / 1.01]),
        (optax.chain(optax.sgd(0.05), optax.add_decayed_weights(-5e-4)), [1, 0.7 / 1.01, -1, -0.4 / 1.01]),
    ],
)
def test_entries_at_a_bound_use_up_none_of_a_global_clip(optimizer, expected):
    def f(x):
        return jnp.sum((x - jnp.array([100, 0.7, -50, -0.4])) ** 2) / 2

    optimizer, box = optax.chain(optax.clip_by_global_norm(0.1), optimizer), sets.Box(-1, 1)
    r = gdjax.gradient_descent(f, jnp.zeros(4), steps=1000, optimizer=optimizer, constraint=box, output="last")
    np.testing.assert_allclose(r.x, expected, atol=1e-5)


def test_a_clip_that_never_acts_leaves_accumulated_gradients_unbiased():
    """The batches pull x to 3 and to −4 in turn, so their mean holds it at its bound."""
    optimizer = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1e6), optax.sgd(0.1)), 2)
    options = {"data": gdjax.Minibatches(np.float32([3, -4]), size=1, key=0), "constraint": sets.NonNegative()}
    r = gdjax.gradient_descent(lambda x, c: jnp.sum((x - c) ** 2), 1.0, steps=200, optimizer=optimizer, **options)
    assert r.x_last == 0


def test_only_a_real_blow_up_is_divergence():
    def run(optimizer, x0):
        return gdjax.gradient_descent(lambda x: x**2, x0, steps=20, optimizer=optimizer)

    assert run(optax.rmsprop(0.1), 1e-5).status == Status.COMPLETED
    with pytest.warns(ConvergenceWarning, match="DIVERGED"):
        assert run(optax.sgd(1.5), 1.0).x == 1


def test_an_equinox_model_trains_with_one_layer_constrained():
    model = eqx.nn.MLP(2, "scalar", 8, 1, activation=jnp.tanh, key=jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    X = np.random.default_rng(0).normal(size=(250, 2))
    y = np.tanh(X[:, 0] - X[:, 1])

    def loss(params, batch):
        return jnp.mean((jax.vmap(eqx.combine(params, rest))(batch[0]) - batch[1]) ** 2)

    data = gdjax.Minibatches((X, y), size=32, key=1)
    constraint = {"layers": {0: {"weight": sets.L2Ball(0.5, axis=1)}}}
    r = gdjax.gradient_descent(
        loss, params, steps=1500, optimizer=optax.adam(0.02), data=data, constraint=constraint, output="weighted"
    )
    assert r.value < 0.02 * y.var()
    assert 0.49 < np.linalg.norm(r.x.layers[0].weight, axis=1).max() < 0.500001


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"optimizer": optax.adam}, TypeError, "optax transformation"),
        ({"optimizer": optax.adam(1.0), "step_size": 1}, ValueError, "either"),
        ({"step_size": optax.adam(1.0)}, TypeError, "as `optimizer`"),
    ],
)
def test_bad_optimizers_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        gdjax.gradient_descent(valley, [0, 0], steps=1, **options)

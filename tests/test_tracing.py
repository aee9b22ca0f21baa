"""Calls are fresh, and compiled once."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import sets
from gdjax._core import programs

TARGET = 1.0


def reads_global(x):
    return jnp.sum((x - TARGET) ** 2)


def one_step(f, x0=0.0, **options):
    return gdjax.gradient_descent(f, x0, steps=1, step_size=0.5, output="last", **options).x


def test_new_functions_data_and_numbers_compile_nothing(compilations):
    def run(data, scale, radius, step_size, steps):
        f = lambda x, scale: scale * jnp.sum(jax.nn.softplus(x - data))  # noqa: E731
        options = {"constraint": sets.L2Ball(radius), "convex": True, "distance": 2 * radius}
        return gdjax.gradient_descent(f, [0, 0], args=(scale,), steps=steps, step_size=step_size, **options)

    with compilations() as first:
        run(np.ones(2, "float32"), 1.0, 1, 1, 10)
    with compilations() as second:
        r = run(np.zeros(2, "float32"), 2.0, 0.5, np.float64(0.25), 2000)
    assert first and not second
    np.testing.assert_allclose(r.x_last, -np.sqrt([0.125, 0.125]), rtol=1e-6)


def test_equal_schedules_and_projections_compile_nothing(compilations):
    def run():
        options = {"step_size": optax.cosine_decay_schedule(0.1, 10), "constraint": lambda x: jnp.clip(x, 0, 0.5)}
        return gdjax.gradient_descent(reads_global, 0.0, steps=10, **options)

    run()
    with compilations() as seen:
        assert float(run().x_last) == 0.5
    assert not seen


@pytest.mark.parametrize("convert", [float, np.array, jnp.array])
def test_a_rebound_global_is_seen(monkeypatch, convert):
    for target in (1.0, 2.0):
        monkeypatch.setitem(globals(), "TARGET", convert(target))
        assert one_step(reads_global) == target


def test_an_array_changed_in_place_is_seen():
    data = np.ones(2, "float32")
    f = lambda x: jnp.sum((x - data) ** 2)  # noqa: E731
    one_step(f, [0, 0])
    data[0] = 5
    assert one_step(f, [0, 0]).tolist() == [5, 1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["closure", "jitted closure"])
def test_captured_arrays_are_data_and_are_not_kept_alive(wrap, compilations):
    def run(data):
        return one_step(wrap(lambda x: jnp.mean((x - data) ** 2))), weakref.ref(data)

    x, reference = run(jnp.ones(64))
    gc.collect()
    assert x == 1 and reference() is None
    twos = jnp.full(64, 2.0, "float32")
    with compilations() as seen:
        x, _ = run(twos)
    assert x == 2 and not seen


def test_arrays_hidden_in_a_loop_are_told_apart():
    def run(data):
        term = jax.jit(lambda x: jnp.mean((x - data) ** 2))
        return one_step(lambda x: jax.lax.fori_loop(0, 1, lambda i, total: total + term(x), 0.0))

    assert [run(jnp.full(4, c)) for c in (1.0, 2.0)] == [1, 2]


def with_slope(slope, curvature):
    """x ↦ x², with made-up first and second derivatives."""

    @jax.custom_jvp
    def derivative(x):
        return slope * x

    derivative.defjvp(lambda x, dx: (derivative(x[0]), curvature * dx[0]))
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvp(lambda x, dx: (square(x[0]), derivative(x[0]) * dx[0]))
    return square


def test_custom_derivatives_are_told_apart():
    assert [one_step(with_slope(slope, 1.0), 1.0) for slope in (1.0, 2.0)] == [0.5, 0]


def test_a_rule_of_the_callers_is_told_apart_from_that_of_jax():
    def softplus(x):
        return jnp.logaddexp(x, 0.0)

    straight = jax.custom_jvp(softplus)
    straight.defjvps(lambda dx, y, x: dx)
    assert [one_step(f, 0.0) for f in (softplus, straight)] == [-0.25, -0.5]


def test_second_order_rules_are_told_apart():
    slopes = [jax.grad(lambda x0, c=c: one_step(with_slope(1.0, c), x0))(1.0) for c in (1.0, 4.0)]
    assert slopes == [0.5, -1]


def test_old_programs_are_freed_and_recent_ones_kept(compilations):
    double = programs.jit(lambda x: 2 * x)
    oldest = weakref.ref(double.program(np.zeros(0)))
    for n in range(1, programs.KEPT + 1):
        double(np.zeros(1))
        double.eval_shape(np.zeros(n))
    gc.collect()
    with compilations() as seen:
        double(np.zeros(1))
    assert oldest() is None and not seen

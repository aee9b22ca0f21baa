"""One grid of properties that every set has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdjax.sets.compose import compose
from tests.sets.set_cases import CASES, SHAPE, distance, flat, jit, least

RNG = np.random.default_rng(1)
POINTS = RNG.normal(size=(16, *SHAPE)) * np.repeat([1.5, 1.5, 0.1, 1e10], 4)[:, None, None]
STEPS = 10 ** RNG.uniform(-1, 1, SHAPE)


def assert_is_the_projection(case, x, u, again):
    eps = np.finfo(u.dtype).eps * (2000 if case.iterative else 50)
    x, u, again = (np.asarray(a, float).reshape(len(a), -1) for a in (x, u, again))
    size = 1 + np.abs(u).max(axis=1)
    assert np.all(np.abs(again - u).max(axis=1) <= eps * size), "idempotent, from afar too"
    for i in range(3):
        expected, _ = least(lambda w, i=i: distance(w, POINTS[i], 1.0), case.constraints)
        np.testing.assert_allclose(u[i], expected.ravel(), atol=5e-5)
    gaps, moves = (np.linalg.norm(a[:12, None] - a[:12], axis=-1) for a in (x, u))
    assert np.all(moves <= gaps + eps * 10), "non-expansive"
    angles = np.einsum("ik,ijk->ij", x - u, u[None, :12] - u[:, None])
    assert np.all(angles <= 10 * eps * (size * (1 + np.abs(x).max(axis=1)))[:, None]), "variational inequality"


@pytest.mark.parametrize("name", CASES)
def test_projection_in_float32_and_its_support_function(name):
    case, x = CASES[name], jnp.asarray(POINTS)
    project = jit(jax.vmap(case.build(1.0).project))
    u = project(x)
    assert u.dtype == jnp.float32
    assert_is_the_projection(case, x, u, project(u))

    term = compose(case.build(1.0), None, x[0])
    assert term.bounded == case.bounded
    if case.bounded:
        conjugate = jit(term.conjugate)
        largest = -least(lambda w: -flat(w) @ POINTS[1].ravel(), case.constraints)[1]
        assert largest - 1e-5 <= conjugate(x[1], u[0]) <= largest + 0.1
        np.testing.assert_allclose(conjugate(x[0] - u[0], u[0]), jnp.sum((x[0] - u[0]) * u[0]), atol=1e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_weighted_projection_and_its_derivatives_in_float64(name, x64):
    case, (x, along, scaling, readout) = CASES[name], POINTS[:4]

    def moved(t):
        """The point, the metric and the set's own number all move with t."""
        term = compose(case.build(1 + 0.3 * t), None, jnp.asarray(x))
        step = term.metric(STEPS * (1 + t * scaling))
        u = term.prox(x + t * along, step)
        return jnp.sum(u * readout), (u, step)

    def derivatives(t):
        ((value, aux), reverse), ((forward, _), second) = jax.jvp(jax.value_and_grad(moved, has_aux=True), (t,), (1.0,))
        return value, reverse, forward, second, aux

    run, h = jit(derivatives), 1e-5
    (_, reverse, forward, second, (u, step)), after, before = run(0.0), run(h), run(-h)
    assert u.dtype == jnp.float64
    expected, _ = least(lambda w: distance(w, x, np.asarray(step)), case.constraints)
    np.testing.assert_allclose(u, expected, atol=5e-5)
    np.testing.assert_allclose([reverse, forward], (after[0] - before[0]) / (2 * h), atol=1e-6)
    np.testing.assert_allclose(second, (after[1] - before[1]) / (2 * h), atol=1e-5)

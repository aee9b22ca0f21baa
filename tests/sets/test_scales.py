"""The ball and the halfspace have a path for each length of x and one for batches. All hold at any scale."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gdjax.sets import Affine, Box, Halfspace, L2Ball
from tests.sets.set_cases import jit

SETS = {"ball": lambda a, b: L2Ball(abs(b)), "halfspace": Halfspace, "hyperplane": Affine}
POWERS = st.integers(-28, 28)


def closed_form(name, x, a, b, v):
    """The nearest point and the Jacobian's product with v, in float64, where nothing here is out of range."""
    x, a, b = np.float64(x), np.float64(a), np.float64(b)
    if name == "ball" and (factor := abs(b) / np.linalg.norm(x)) < 1:
        return factor * x, factor * (v - (x @ v) / (x @ x) * x)
    if name == "hyperplane" or name == "halfspace" and a @ x > b:
        return x - (a @ x - b) / (a @ a) * a, v - (a @ v) / (a @ a) * a
    return x, v


@functools.cache
def first_lane_alone_and_all_lanes(name):
    def project(x, a, b):
        return SETS[name](a, b).project(x)

    def run(x, a, b, v):
        return jax.jvp(lambda u: project(u, a[0], b[0]), (x[0],), (v,)), jax.vmap(project)(x, a, b)

    return jit(run)


@pytest.mark.parametrize("n", [3, 200, 5000])
@pytest.mark.parametrize("name", SETS)
@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(0, 2**31), st.lists(st.tuples(POWERS, POWERS), min_size=2, max_size=2))
def test_points_and_rows_of_any_scale(name, n, seed, powers):
    rng, (of_x, of_a) = np.random.default_rng(seed), 10.0 ** np.transpose(powers)[..., None]
    x, a, v = np.float32(of_x * rng.normal(size=(2, n))), np.float32(of_a * rng.normal(size=(2, n))), rng.normal(size=n)
    size = (of_x * (1 if name == "ball" else of_a))[:, 0]
    b = np.float32(np.where(abs(np.log10(size)) < 30, size * n**0.5 * rng.normal(size=2), 0))
    (alone, slope), lanes = first_lane_alone_and_all_lanes(name)(x, a, b, np.float32(v))
    assert_allclose(slope, closed_form(name, x[0], a[0], b[0], v)[1], atol=2e-5)
    for lane, u in (0, alone), *enumerate(lanes):
        assert_allclose(u, closed_form(name, x[lane], a[lane], b[lane], v)[0], atol=2e-5 * of_x[lane, 0])


@pytest.mark.parametrize("n", [3, 200, 5000])
def test_a_row_of_zeros_holds_everywhere_or_nowhere(n):
    x, a, b = np.ones((2, n), "float32"), np.zeros((2, n), "float32"), np.float32([1, -1])
    run = first_lane_alone_and_all_lanes("halfspace")
    (inside, slope), lanes = run(x, a, b, x[0])
    assert_array_equal([inside, slope, *lanes], np.outer([1, 1, 1, np.nan], x[0]))
    assert np.isnan(run(x, a, -b, x[0])[0]).all()


@pytest.mark.parametrize("within", [Box(0, 1), Box(1, 1), L2Ball(1), Halfspace(1, 0)])
def test_nan_is_not_projected_away(within):
    assert np.isnan(jit(within.project)(np.float32([np.nan, 3]))[0])


@pytest.mark.parametrize("name", SETS)
def test_float32_stays_float32_with_x64_on(name, x64):
    x = np.float32([6, 8])
    u = SETS[name]([3, 4], 5).project(x)
    assert u.dtype == "float32"
    assert_allclose(u, closed_form(name, x, [3, 4], 5, x)[0], rtol=1e-6)


def test_an_image_far_from_a_halfspace_lands_on_it():
    x = np.float32(1e4 + np.random.default_rng(0).normal(size=(64, 64)))
    assert_allclose(np.float64(Halfspace(1, 1).project(x)).sum(), 1, atol=1e-2)


@pytest.mark.parametrize("n", [3, 5000])
@pytest.mark.parametrize("b", [-np.inf, np.nan])
def test_a_traced_bound_that_leaves_no_halfspace_gives_nan(n, b):
    assert np.isnan(jit(jax.value_and_grad(lambda b: Halfspace(1, b).project(np.ones(n))[0]))(b)).all()


def test_the_slope_on_a_ball_at_the_end_of_the_range():
    x = np.float32([1e38, 1e37])
    slope = jax.grad(lambda x: L2Ball(1e37).project(x)[0])(x)
    assert_allclose(slope, closed_form("ball", x, 0, 1e37, np.array([1, 0]))[1], rtol=1e-3)


@pytest.mark.parametrize("name", SETS)
def test_a_number_for_each_device_under_shard_map(name):
    x, mesh = np.float32([6, 8]), jax.sharding.Mesh(jax.devices()[:1], "devices")
    split = {"mesh": mesh, "in_specs": jax.P("devices"), "out_specs": jax.P("devices")}
    u = jax.jit(jax.shard_map(lambda b: SETS[name]([3, 4], b[0]).project(x), **split))(np.float32([5]))
    assert_allclose(u, closed_form(name, x, [3, 4], 5, x)[0], rtol=1e-6)

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from gdjax import ConvergenceWarning, Status, methods, penalties, sets
from gdjax._core import tracing
from gdjax.objectives import LeastSquares


def bowl(x):
    return jnp.sum((x - 3) ** 2)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("x0", [0.0, 0, np.arange(2), jnp.arange(2), np.zeros(2), [0, 1.5]], ids=repr)
@pytest.mark.slow
def test_starts_are_promoted(x0):
    r = gdjax.minimize(bowl, x0)
    assert r.converged and r.x.dtype == "float32" and r.x.shape == np.shape(x0)
    np.testing.assert_allclose(r.x, 3, rtol=1e-6)


def test_dtypes_are_kept(x64):
    def f(p):
        return jnp.sum((p["half"] - 300) ** 2) / 1000 + bowl(p["single"]) + jnp.sum(p["empty"]), p["single"] * 2

    x0 = {"half": jnp.full(2, 256, "bfloat16"), "single": np.float32(0), "empty": np.zeros(0, "float32")}
    r = gdjax.minimize(f, x0, has_aux=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(r.x, x0)
    assert r.converged and r.x["half"].tolist() == [300, 300] and r.x["single"] == pytest.approx(3)
    assert r.aux == pytest.approx(6)


@pytest.mark.parametrize("radius", [None, 1.0])
def test_complex(radius):
    r = gdjax.minimize(lambda z: abs(z - (1 + 2j)) ** 2, 0j, constraint=radius and sets.L2Ball(radius))
    assert r.converged and complex(r.x) == pytest.approx((1 + 2j) / (5**0.5 if radius else 1), rel=1e-5)


def test_new_functions_data_and_numbers_compile_nothing(compilations):
    def run(target, radius, tol, max_steps):
        f = lambda x: jnp.sum(jax.nn.softplus(x - target) + jax.nn.softplus(target - x))  # noqa: E731
        return gdjax.minimize(f, [0, 0], constraint=sets.L2Ball(radius), tol=tol, max_steps=max_steps)

    run(np.ones(2, "float32"), 1, None, None)
    with compilations() as seen:
        r = run(np.full(2, 2, "float32"), 3.5, 1e-5, 500)
    assert not seen
    np.testing.assert_allclose(r.x, 2, rtol=1e-5)


def test_a_bare_vmap_compiles_once(compilations):
    def nearest(c):
        return sets.Simplex().project(gdjax.minimize(lambda x: jnp.sum((x - c) ** 2), [0, 0]).x)

    first, second = jnp.eye(2), jnp.array([[3.0, 3], [1, 0.5]])
    jax.vmap(nearest)(first)
    with compilations() as seen:
        x = jax.vmap(nearest)(second)
    assert not seen
    np.testing.assert_allclose(x, [[0.5, 0.5], [0.75, 0.25]], rtol=1e-5)


@pytest.mark.parametrize("name", methods.__all__)
@pytest.mark.slow
def test_every_method_solves_by_name(dtype, name):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 4)) * [1, 10, 0.1, 1], rng.normal(size=30)
    r = gdjax.minimize(LeastSquares(X, y), np.zeros(4), method=getattr(methods, name)())
    assert r.converged
    np.testing.assert_allclose(r.x, np.linalg.lstsq(X, y)[0], rtol=1e-4 if dtype == "float32" else 1e-7)


@pytest.mark.parametrize("method", [methods.Spectral(), methods.Accelerated(), methods.Subgradient()], ids=type)
@pytest.mark.slow
def test_methods_for_constraints_evaluate_f_only_inside(method):
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x)
        return jnp.sum(jnp.array([1, 5, 30]) * (x - jnp.array([3, 0.5, -1])) ** 2)

    r = gdjax.minimize(f, [5, 5, 5], constraint=sets.Box(0, 1), penalty=penalties.L1(1), method=method)
    assert r.converged and np.min(seen) >= 0 and np.max(seen) <= 1
    np.testing.assert_allclose(r.x, [1, 0.4, 0], rtol=1e-4)


def test_limited_memory_retraces_bfgs_on_a_quadratic_until_it_forgets():
    # Both start from the same scaled identity, and on a quadratic the first update does not depend on the rest.
    f = lambda x: jnp.sum(jnp.arange(1, 301) * (x - 1) ** 2)  # noqa: E731
    with pytest.warns(ConvergenceWarning, match="MAX_STEPS"):
        dense, limited = (
            gdjax.minimize(f, np.zeros(300), method=m, max_steps=2) for m in (methods.BFGS(), methods.LBFGS())
        )
    np.testing.assert_allclose(dense.x, limited.x, rtol=1e-4)


@pytest.mark.parametrize("constraint", [None, sets.Box(-2, 0.9)], ids=["free", "box"])
def test_running_out_of_steps_returns_the_best_point(constraint):
    with pytest.warns(ConvergenceWarning, match="MAX_STEPS after 9 steps.*Raise `max_steps`"):
        r = gdjax.minimize(rosenbrock, [-1.2, 1], max_steps=9, history=True, constraint=constraint)
    assert r.history.step.tolist() == list(range(10))
    assert r.value == min(r.history.value) == pytest.approx(rosenbrock(r.x))


def test_history_under_jit_is_the_plain_one_with_empty_slots():
    def run():
        return gdjax.minimize(rosenbrock, [-1.2, 1], max_steps=100, history=True)

    plain, traced = run(), jax.jit(run)()
    steps = int(traced.steps)
    assert len(plain.history.value) == plain.steps + 1 and len(traced.history.value) == 101
    np.testing.assert_allclose(traced.history.x[:5], plain.history.x[:5], rtol=1e-3)
    np.testing.assert_array_equal(traced.history.x[steps], traced.x)
    assert np.all(np.isnan(traced.history.value[steps + 1 :]))


def test_tol_bounds_the_error_and_saves_work(x64):
    runs = {tol: gdjax.minimize(rosenbrock, np.zeros(10), tol=tol) for tol in (1e-2, 1e-4, 1e-10, 0.0)}
    for tol, r in runs.items():
        assert r.converged and np.max(abs(r.x - 1)) <= tol + 1e-13
    assert runs[1e-2].grad_evals < runs[0.0].grad_evals


def without_second_derivative(kind):
    grad = lambda x: np.sinh(x - 1)  # noqa: E731

    @jax.custom_vjp
    def f(x):
        return jnp.sum(jnp.cosh(x - 1))

    def backward(x, cotangent):
        return (
            cotangent
            * (jax.pure_callback(grad, x, x, vmap_method="sequential") if kind == "callback" else jnp.sinh(x - 1)),
        )

    f.defvjp(lambda x: (f(x), x), backward)
    return lambda x: f(x) ** 2


@pytest.mark.parametrize(
    ("kind", "n", "upper"), [("custom_vjp", 3, None), ("custom_vjp", 300, None), ("callback", 3, 0.5)]
)
def test_f_without_a_second_derivative(kind, n, upper):
    r = gdjax.minimize(
        without_second_derivative(kind), np.linspace(-1, 0, n), constraint=upper and sets.Box(upper=upper)
    )
    assert r.converged
    np.testing.assert_allclose(r.x, upper or 1, rtol=1e-4)


def test_an_empty_set_under_jit_is_infeasible():
    r = jax.jit(lambda cap: gdjax.minimize(bowl, [1, 2, 3], constraint=sets.Simplex() & sets.Box(upper=cap)))(0.2)
    assert r.status == Status.INFEASIBLE and r.x.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "bfgs"}, TypeError, "gdjax.methods"),
        ({"method": methods.BFGS}, TypeError, "call it"),
        ({"method": methods.BFGS(), "constraint": sets.NonNegative()}, ValueError, "cannot honour"),
        ({"method": methods.LBFGS(), "penalty": penalties.L1(1)}, ValueError, "cannot honour"),
        ({"method": methods.BFGS(), "x0": np.zeros(10**5)}, ValueError, "Use LBFGS"),
        ({"tol": -1}, ValueError, "`tol`"),
        ({"max_steps": -1}, ValueError, "`max_steps`"),
        ({"constraint": {"b": sets.NonNegative()}, "x0": {"a": 1.0}}, ValueError, "names a part that x lacks"),
        ({"f": jnp.sin}, ValueError, r"shape \(2,\)"),
    ],
)
def test_bad_arguments_are_refused(options, error, words):
    options = {"f": bowl, "x0": np.zeros(2), **options}
    with pytest.raises(error, match=words):
        gdjax.minimize(options.pop("f"), options.pop("x0"), **options)


@pytest.mark.parametrize("box", [None, sets.Box(0, 1)], ids=["free", "box"])
def test_memory_at_ten_million_entries(box):
    def run(x):
        return gdjax.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)) + jnp.sum(jnp.diff(x) ** 2), x, constraint=box)

    memory = jax.jit(run).lower(jax.ShapeDtypeStruct((10**7,), "float32")).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes + memory.argument_size_in_bytes <= 40 * 4e7


def test_a_long_float32_start_keeps_its_dtype_with_x64_on(x64):
    r = gdjax.minimize(lambda x: jnp.sum((x - 1) ** 2), np.zeros(400, "float32"))
    assert r.converged and r.x.dtype == np.float32


def test_an_f_that_cannot_be_batched():
    def on_host(fn, like, x):
        return jax.pure_callback(fn, jax.ShapeDtypeStruct(like.shape, x.dtype), x)

    @jax.custom_vjp
    def f(x):
        return on_host(lambda x: np.sum(np.cosh(x - 1)), x[0], x)

    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * on_host(lambda x: np.sinh(np.asarray(x) - 1), x, x),))
    np.testing.assert_allclose(gdjax.minimize(f, np.zeros(5)).x, 1, rtol=1e-4)


def test_strict_rank_promotion_is_for_f_alone():
    with jax.numpy_rank_promotion("raise"):
        assert gdjax.minimize(lambda x: jnp.sum((x - 1) ** 2), [0, 0]).converged


def test_many_fits_to_tall_data_take_about_the_memory_of_their_gradients():
    def fit(X, y):
        return gdjax.minimize(lambda w: jnp.sum(jnp.logaddexp(0, -y * (X @ w))), jnp.zeros(60)).x

    shapes = jax.ShapeDtypeStruct((20_000, 60), "float32"), jax.ShapeDtypeStruct((128, 20_000), "float32")
    memory = jax.jit(jax.vmap(fit, (None, 0))).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * 4 * shapes[1].size


@pytest.mark.parametrize(
    ("f", "kinked"),
    [
        (jax.nn.logsumexp, False),
        (lambda x: jax.nn.log_softmax(x)[0], False),
        (lambda x: jnp.sum(jnp.abs(jnp.arange(3.0)) * x**2), False),
        (jnp.max, True),
        (lambda x: jnp.sum(x * jax.lax.stop_gradient(jnp.sign(x))), True),
        (lambda x: jnp.sum((x * x + 1e-30) ** 0.5), True),
    ],
)
def test_what_counts_as_a_kink(f, kinked):
    lifted = tracing.lift(jax.value_and_grad(f), jnp.ones(3))
    assert lifted.program.traits(len(lifted.constants)).may_have_kinks == kinked

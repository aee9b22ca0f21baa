import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO

import gdjax
from gdjax import ConvergenceWarning, Status, solve


def poisson(*sides):
    lines = [sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n)) for n in sides]
    A = lines[0]
    for line in lines[1:]:
        A = sp.kronsum(A, line)
    return A.tocsr()


def positive_definite(rng, n, condition):
    Q = np.linalg.qr(rng.normal(size=(n, n)))[0]
    return Q * np.geomspace(1, condition, n) @ Q.T


def residual(A, x, b):
    return np.linalg.norm(b - A @ np.asarray(x, float)) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("A", "b", "x"),
    [
        ([[1, 2], [0, 1]], [1, 1], [-1, 1]),
        ([[1, 0], [0, -1]], [1, 1], [1, -1]),
        ([[1, 2], [2, 1]], [1, 0], [-1 / 3, 2 / 3]),
        ([[0, 1], [1, 0]], [1, 2], [2, 1]),
        ([[1, 0], [0, 0]], [1, 0], [1, 0]),
        *(([[4, 1], [1, 3]], [s, 2 * s], [s / 11, 7 * s / 11]) for s in (1e-25, 1e20, 0)),
        *(([[4 * s, s], [s, 3 * s]], [1, 2], [1 / 11 / s, 7 / 11 / s]) for s in (1e-25, 1e25)),
        *(([[s, 2 * s], [0, s]], [1, 1], [-1 / s, 1 / s]) for s in (1e-25, 1e25)),
    ],
)
def test_hard_systems(dtype, A, b, x):
    r = solve(jnp.array(A, dtype), jnp.array(b, dtype))
    assert r.converged and r.x.dtype == dtype
    np.testing.assert_allclose(r.x, x, rtol=20 * np.finfo(dtype).eps)


def test_an_inconsistent_system_says_so(dtype):
    with pytest.warns(ConvergenceWarning, match="inconsistent"):
        r = solve(jnp.array([[1, 0], [0, 0]], dtype), jnp.ones(2, dtype))
    assert r.status == Status.STALLED and r.residual == pytest.approx(0.5**0.5)
    np.testing.assert_allclose(r.x, [1, 0])


def test_host_data_is_solved_in_float64_and_answered_in_numpy():
    r = solve([[4, 1], [1, 3]], [1, 2])
    assert isinstance(r.x, np.ndarray) and not jax.config.jax_enable_x64
    np.testing.assert_allclose(r.x, [1 / 11, 7 / 11], rtol=1e-14)
    assert r.value == pytest.approx(-15 / 22)
    for A, b in ((np.eye(2, dtype="float32"), np.ones(2)), (np.eye(2), jnp.ones(2))):
        x = solve(A, b).x
        assert isinstance(x, jax.Array) and x.dtype == "float32"


@given(st.integers(0, 10**6), st.floats(0, 12), st.sampled_from(["definite", "singular", "indefinite", "general"]))
def test_the_reported_residual_is_the_true_one(seed, digits, kind):
    rng = np.random.default_rng(seed)
    U, V = np.linalg.qr(rng.normal(size=(2, 40, 40)))[0]
    spectrum = np.logspace(0, digits, 40) * {"singular": np.arange(40) > 3, "indefinite": (-1) ** np.arange(40)}.get(
        kind, 1
    )
    A = U * spectrum @ (V if kind == "general" else U).T
    b = A @ rng.normal(size=40)
    r = solve(A, b)
    assert r.converged and r.residual <= 1e-10
    assert r.residual == pytest.approx(residual(A, r.x, b), abs=1e-14)


def test_limits_and_tolerances_are_honoured():
    rng = np.random.default_rng(0)
    A, b = positive_definite(rng, 40, 100), rng.normal(size=40)
    with pytest.warns(ConvergenceWarning, match="max_steps"):
        short = solve(A, b, max_steps=3)
    assert short.status == Status.MAX_STEPS and short.steps == 3
    assert short.residual == pytest.approx(residual(A, short.x, b))
    with pytest.warns(ConvergenceWarning, match="tol"):
        assert solve(A, b, tol=1e-20).residual < 1e-13
    loose, full = solve(A, b, tol=1e-2), solve(A, b, history=True)
    assert 1e-4 < loose.residual <= 1e-2 and loose.steps < full.steps == solve(A, b).steps
    assert solve(A, b, x0=full.x).steps == 0
    np.testing.assert_array_equal(full.history.step, np.arange(full.steps + 1))
    assert np.all(np.diff(full.history.value) <= 1e-14)


def test_columns_of_any_size_are_each_solved():
    A = poisson(8, 5)
    B = np.random.default_rng(0).normal(size=(40, 3)) * [1e-20, 1e20, 0]
    np.testing.assert_allclose(solve(A, B).x, np.linalg.solve(A.toarray(), B), rtol=1e-7)


def test_every_sparse_format_gives_the_same_answer():
    A, x = poisson(8, 5).tocoo(), np.arange(40.0)
    order = np.random.default_rng(0).permutation(2 * A.nnz)
    halves = sp.coo_array((np.tile(A.data / 2, 2)[order], np.tile(A.coords, 2)[:, order]))
    unsorted = sp.csr_matrix((np.repeat(A.data / 2, 2), np.repeat(A.col, 2), 2 * A.tocsr().indptr))
    for matrix in (halves, unsorted, A.astype(int), *(A.asformat(f) for f in ("csc", "dia", "lil", "dok", "bsr"))):
        np.testing.assert_allclose(solve(matrix, A @ x).x, x, atol=1e-7)
    assert unsorted.nnz == 2 * A.nnz
    padded = BCOO.fromdense(jnp.asarray(A.toarray()), nse=A.nnz + 5)
    np.testing.assert_allclose(solve(padded, A @ x).x, x, atol=1e-3)


def test_a_dense_row_takes_little_memory_and_similar_matrices_share_a_program(compilations):
    n = 100_000

    def arrow(seed):
        rng = np.random.default_rng(seed)
        rows, columns = np.r_[np.zeros(n, int), rng.integers(n, size=n)], np.r_[np.arange(n), rng.integers(n, size=n)]
        links = sp.coo_array((np.ones(2 * n), (rows, columns)), (n, n))
        return sp.diags_array(2.0 * (links + links.T).sum(0)) - links - links.T

    first, second, b = arrow(0), arrow(1), np.ones(n)
    assert residual(first, solve(first, b).x, b) <= 1e-10
    with compilations() as seen:
        assert residual(second, solve(second, b).x, b) <= 1e-10
    assert not seen
    assert gdjax.objectives.Quadratic(first, b).A.size < 3 * first.nnz


def test_a_function_is_solved_on_any_pytree(compilations):
    def system(shift):
        return lambda x: {"a": shift * x["a"] + x["c"], "c": jnp.sum(x["a"]) + 9 * x["c"]}

    b = {"a": jnp.ones((2, 2)), "c": 2.0}
    solve(system(jnp.float32(2)), b)
    with compilations() as seen:
        x = solve(system(jnp.float32(1)), b).x
    assert not seen
    np.testing.assert_allclose(x["a"], np.full((2, 2), 1.4), rtol=1e-5)
    np.testing.assert_allclose(x["c"], -0.4, rtol=1e-5)


def test_preconditioners():
    scale = np.geomspace(1, 1e3, 40)
    A = sp.csr_array(scale[:, None] * poisson(8, 5).toarray() * scale)
    b, inverse = np.ones(40), np.linalg.inv(A.toarray())
    steps = [solve(A, b, preconditioner=M).steps for M in (inverse, lambda r: inverse @ r, "diagonal", None, "none")]
    assert steps[0] == steps[1] == 1 < steps[2] == steps[3] < steps[4] / 2


@pytest.mark.parametrize("sides", [(63, 50), (13, 14, 15)])
def test_grids_take_few_steps(sides):
    A = poisson(*sides)
    b = np.ones(A.shape[0])
    r = solve(A, b)
    assert r.steps < 30 and residual(A, r.x, b) <= 1e-10


def test_a_singular_grid_takes_few_steps_too():
    A, b = poisson(63, 50), np.random.default_rng(0).normal(size=3150)
    A = A - sp.diags_array(A.sum(1))
    r = solve(A.astype("float32"), b - b.mean())
    assert r.steps < 50 and residual(A, r.x, b - b.mean()) < 1e-4


def test_float32_converges_as_far_as_rounding_allows():
    A, b = poisson(30, 30), np.ones(900)
    r = solve(A.astype("float32"), b)
    assert r.converged and r.residual > 1e-6
    np.testing.assert_allclose(r.x, sp.linalg.spsolve(A, b), rtol=1e-4)


@pytest.mark.parametrize("order", "CF")
def test_a_large_matrix_is_read_in_place_at_any_address(order, compilations):
    n, rng = 730, np.random.default_rng(0)
    A, x, buffer = rng.normal(size=(n, n)), rng.normal(size=n), np.empty(n * n + 8)
    A = A + A.T + 200 * np.eye(n)
    for offset in range(8):
        view = buffer[offset : offset + n * n].reshape((n, n), order=order)
        view[...] = A
        with compilations() as seen:
            np.testing.assert_allclose(solve(view, A @ x).x, x, atol=1e-8)
        assert offset == 0 or not seen


@pytest.mark.parametrize("shape", [(30, 6), (6, 30)])
def test_rectangular_systems_get_the_least_norm_fit(shape):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(shape[0], 4)) @ rng.normal(size=(4, shape[1])), rng.normal(size=shape[0])
    r = solve(A, b)
    np.testing.assert_allclose(r.x, np.linalg.lstsq(A, b, rcond=1e-10)[0], atol=1e-12)
    assert r.converged and r.residual == pytest.approx(residual(A, r.x, b))


@pytest.mark.parametrize(
    "name",
    ["mesh3e1", "gr_30_30", "nos3", "bcsstk03", "1138_bus", "nos7", "bcsstk14", "bcsstk16", "bcsstk18", "orsirr_1"],
)
@pytest.mark.slow
def test_reference_matrices(reference_data, name):
    A = scipy.io.mmread(reference_data / "matrices" / f"{name}.mtx.gz")
    b = A @ np.random.default_rng(0).normal(size=A.shape[0])
    assert residual(A, solve(A, b).x, b) <= 1.01e-10


@pytest.mark.parametrize("name", ["well1033", "illc1033"])
def test_reference_least_squares(reference_data, name):
    A, b = (scipy.io.mmread(reference_data / "matrices" / f"{name}{end}.mtx.gz") for end in ("", "_rhs1"))
    assert np.linalg.norm(A @ solve(A, b).x - b) == pytest.approx(0.75215787, abs=1e-8)


@pytest.mark.parametrize(
    ("A", "b", "options", "words"),
    [
        ([[1, 0], [np.nan, 1]], [1, 1], {}, "`A` has NaN in row 1, column 0"),
        (sp.csr_array([[1, 0], [0, np.inf]]), [1, 1], {}, "`A` has inf in row 1, column 1"),
        (np.eye(2), [1, np.inf], {}, "`b` has inf in row 1"),
        (np.eye(2), [1, 1], {"x0": [np.nan, 1]}, "`x0` has NaN in row 0"),
        (np.eye(2), [1, 1, 1], {}, "2 rows"),
        (np.eye(2), [1, 1], {"x0": [1]}, "`x0` must have shape"),
        (np.eye(2), [1, 1], {"tol": -1}, "`tol`"),
        (np.eye(2), [1, 1], {"preconditioner": "ilu"}, "`preconditioner`"),
        (np.eye(2) * 1j, [1, 1], {}, "complex"),
        (np.ones(2), [1, 1], {}, "must be a matrix"),
        (lambda x: x[:1], [1, 1], {}, "shaped like `b`"),
    ],
)
def test_bad_input_is_refused(A, b, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        solve(A, b, **options)

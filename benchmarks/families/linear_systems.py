"""`solve` against SciPy, in plain calls on host arrays, so that conversion counts."""

import functools

import numpy as np
import scipy.io
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg

import gdjax
from benchmarks import harness

ACCURACY = 1e-8
"""On ‖b − Ax‖/‖b‖."""
MATRICES = ("mesh3e1", "gr_30_30", "nos3", "bcsstk03", "1138_bus", "nos7", "bcsstk14", "bcsstk16", "bcsstk18")


def diffusion(sides, contrast=1.0):
    """−∇·(k∇u) on a grid, with u = 0 around it. Poisson's equation if `contrast`, the range of k, is 1."""
    rng, A = np.random.default_rng(0), 0
    for axis, side in enumerate(sides):
        factors = [sp.eye_array(n) for n in sides]
        factors[axis] = sp.diags_array([1.0, -1.0], offsets=[0, -1], shape=(side + 1, side))
        difference = functools.reduce(sp.kron, factors).tocsr()
        difference.eliminate_zeros()
        A = A + difference.T @ sp.diags_array(contrast ** rng.random(difference.shape[0])) @ difference
    return A.tocsr()


def graph(n):
    """The Laplacian of a random graph, plus a little of the identity."""
    links = sp.random_array((n, n), density=4 / n, rng=np.random.default_rng(0))
    return (sp.diags_array((links + links.T).sum(0) + 1e-3) - links - links.T).tocsr()


def dense(n, spread):
    """A symmetric matrix whose eigenvalues fill 1 ± spread."""
    A = np.random.default_rng(0).standard_normal((n, n))
    A += A.T
    A *= spread / (8 * n) ** 0.5
    A.flat[:: n + 1] += 1
    return A


def read(path):
    return scipy.io.mmread(path).tocsr()


def sparse_problems(confirm):
    if confirm:
        grids = [((150, 90), 1.0), ((500, 400), 100.0), ((40, 50, 60), 10.0)]
        yield "random graph, n = 100,000", functools.partial(graph, 100_000)
    else:
        grids = [((side, side), 1.0) for side in (64, 300, 1000)] + [((60, 60, 60), 1.0)]
        folder = harness.reference_data()
        for name in MATRICES if folder else ():
            yield name, functools.partial(read, folder / "matrices" / f"{name}.mtx.gz")
    for sides, contrast in grids:
        name = f"{'Poisson' if contrast == 1 else 'diffusion'}, {' x '.join(map(str, sides))}"
        yield name, functools.partial(diffusion, sides, contrast)


def compare(A, peers):
    """The race on one matrix, and the steps that gdjax took."""
    b = A @ np.random.default_rng(1).standard_normal(A.shape[0])
    solvers = {"gdjax": lambda tol: gdjax.solve(A, b, tol=tol)}
    solvers |= {name: functools.partial(peer, A, b) for name, peer in peers.items()}

    def accurate(result):
        return np.linalg.norm(b - A @ getattr(result, "x", result)) <= ACCURACY * np.linalg.norm(b)

    entries = harness.race(solvers, accurate, tolerances=(ACCURACY, ACCURACY / 2, ACCURACY / 10, ACCURACY / 100))
    return entries, entries["gdjax"].result and int(entries["gdjax"].result.steps)


def scipy_cg(A, b, tol):
    return scipy.sparse.linalg.cg(A, b, rtol=tol, M=sp.diags_array(1 / A.diagonal()))[0]


def splu(A, b, tol):
    return scipy.sparse.linalg.splu(A.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(b)


def cholesky(A, b, tol):
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(A.T, check_finite=False), b, check_finite=False)


def run(options):
    columns = ("problem", "n", "steps", "first call s", "gdjax ms")
    table = harness.Table("Sparse systems, against SciPy's cg", *columns, "cg ms", "splu ms")
    for name, build in sparse_problems(options.confirm):
        if options.only in name:
            A = build()
            entries, steps = compare(A, {"cg": scipy_cg} | ({"splu": splu} if A.shape[0] < 100_000 else {}))
            ours, peer, direct = entries["gdjax"], entries["cg"], entries.get("splu")
            times = 1e3 * ours.seconds, 1e3 * peer.seconds, direct and 1e3 * direct.seconds
            table.row(name, A.shape[0], steps, ours.first_call, *times, ratio=peer.seconds / ours.seconds)
    table.summary("2")

    table = harness.Table("Dense systems, against Cholesky", *columns, "Cholesky ms")
    for n, spread in [(9001, 0.9)] if options.confirm else [(8000, 0.5), (8000, 0.82)]:
        name = f"dense, condition {(1 + spread) / (1 - spread):.0f}"
        if options.only in name:
            entries, steps = compare(dense(n, spread), {"Cholesky": cholesky})
            ours, peer = entries["gdjax"], entries["Cholesky"]
            times = 1e3 * ours.seconds, 1e3 * peer.seconds
            table.row(name, n, steps, ours.first_call, *times, ratio=peer.seconds / ours.seconds)
    table.summary("5")

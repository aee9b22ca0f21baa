"""Every kind of set, on 3 x 3 matrices, beside the same set written for cvxpy."""

import dataclasses
import functools
from collections.abc import Callable

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np

from gdjax import sets

jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
"""Compiles in half the time."""

SHAPE = (3, 3)
_rng = np.random.default_rng(0)
A, G, CENTER = _rng.normal(size=(2, 9)), _rng.normal(size=(30, 9)), _rng.normal(size=SHAPE) / 4
A = np.vstack([A, A[0] - 2 * A[1]])
B = A @ np.full(9, 1 / 9)
NORMAL = A[0].reshape(SHAPE)


class Cube(sets.Set):
    size: float

    def project(self, x):
        return jnp.clip(x, -self.size, self.size)

    def support(self, v):
        return self.size * jnp.abs(v).sum()


@dataclasses.dataclass
class Case:
    build: Callable
    """The set, from one positive number."""
    constraints: Callable
    """Its constraints for cvxpy, when that number is 1."""
    bounded: bool = True
    iterative: bool = False


def flat(u):
    return cp.vec(u, order="C")


def psd(u):
    return [u == u.T, (u + u.T) / 2 >> 0]


CASES = {
    "box": Case(lambda r: sets.Box(-r, [0.5, 1, 2]), lambda u: [u >= -1, u <= np.tile([0.5, 1, 2], (3, 1))]),
    "non-negative": Case(lambda r: sets.NonNegative(), lambda u: [u >= 0], bounded=False),
    "l2": Case(lambda r: sets.L2Ball(r, CENTER), lambda u: [cp.norm(flat(u - CENTER)) <= 1]),
    "l2 rows": Case(lambda r: sets.L2Ball(r, axis=1), lambda u: [cp.norm(u, axis=1) <= 1]),
    "l1": Case(sets.L1Ball, lambda u: [cp.sum(cp.abs(u)) <= 1]),
    "simplex": Case(sets.Simplex, lambda u: [u >= 0, cp.sum(u) == 1]),
    "simplex columns": Case(lambda r: sets.Simplex(r, axis=0), lambda u: [u >= 0, cp.sum(u, axis=0) == 1]),
    "halfspace": Case(lambda r: sets.Halfspace(NORMAL, -r), lambda u: [A[0] @ flat(u) <= -1], bounded=False),
    "affine": Case(lambda r: sets.Affine(A, r * B), lambda u: [A[:2] @ flat(u) == B[:2]], bounded=False),
    "polyhedron": Case(lambda r: sets.Polyhedron(G * r, np.ones(30)), lambda u: [G @ flat(u) <= 1]),
    "psd": Case(lambda r: sets.PSDCone(), psd, bounded=False),
    "nuclear": Case(lambda r: sets.NuclearBall(3 * r), lambda u: [cp.normNuc(u) <= 3]),
    "portfolio": Case(
        lambda r: sets.Simplex() & sets.Box(upper=0.3 * r) & sets.Halfspace(NORMAL * r, B[0]),
        lambda u: [u >= 0, cp.sum(u) == 1, u <= 0.3, A[0] @ flat(u) <= B[0]],
    ),
    "l1 & affine": Case(
        lambda r: sets.L1Ball(2 * r) & sets.Affine(A, B),
        lambda u: [cp.sum(cp.abs(u)) <= 2, A[:2] @ flat(u) == B[:2]],
    ),
    "capped rows": Case(
        lambda r: sets.Simplex(axis=1) & sets.Box(upper=0.6 * r),
        lambda u: [u >= 0, cp.sum(u, axis=1) == 1, u <= 0.6],
    ),
    "doubly stochastic": Case(
        lambda r: sets.Simplex(r, axis=0) & sets.Simplex(r, axis=1),
        lambda u: [u >= 0, cp.sum(u, axis=0) == 1, cp.sum(u, axis=1) == 1],
    ),
    "box & l2": Case(
        lambda r: sets.Box(-0.4 * r, 0.5) & sets.L2Ball(r), lambda u: [u >= -0.4, u <= 0.5, cp.norm(flat(u)) <= 1]
    ),
    "correlation": Case(
        lambda r: sets.PSDCone() & sets.Box(r * (2 * np.eye(3) - 1), r),
        lambda u: [*psd(u), cp.diag(u) == 1],
        iterative=True,
    ),
    "own & simplex": Case(
        lambda r: Cube(0.3 * r) & sets.Simplex(), lambda u: [u >= 0, u <= 0.3, cp.sum(u) == 1], iterative=True
    ),
}


def least(objective, constraints=lambda u: [], shape=SHAPE):
    """The minimiser and the minimum, by an interior-point solver."""
    u = cp.Variable(shape)
    problem = cp.Problem(cp.Minimize(objective(u)), constraints(u))
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-9, tol_gap_rel=1e-9, tol_feas=1e-9)
    return u.value, problem.value


def distance(u, x, step):
    return cp.sum(cp.multiply(0.5 / np.broadcast_to(step, x.shape), cp.square(u - x)))

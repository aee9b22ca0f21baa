"""Preconditioners for least squares: changes of variables that make the columns of A orthonormal, or of length 1.

AᵀA squares the condition number, so it only ever preconditions. Where even that fails, a second pass over A
recovers a factor as accurate as QR's from matrix products alone (as in CholeskyQR2, Fukaya et al., 2014).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gdjax._core import cholesky, programs, tree
from gdjax._core.node import Node
from gdjax._linear.equations import length
from gdjax.objectives.design import Design
from gdjax.objectives.matrix import Dense, per_row

_CLEAR_OF_ROUNDING = 8
"""How far the least singular value that is kept must be above the noise for the answer to have a digit or two."""
_CLEAR_GAP = 100
"""The same where others were dropped. If they fade into the noise, the rank is not known."""


class Scaling(Node):
    norms: Array
    """The lengths of the columns."""
    scale: Array

    exact = False

    def __call__(self, g: Array) -> Array:
        return g / per_row(self.scale, g) / per_row(self.scale, g)

    def measure(self, g: Array) -> Array:
        """The size of a gradient, in the units of b."""
        return length(g / per_row(self.norms, g))

    @property
    def gain(self) -> float:
        """The factor by which `measure` magnifies rounding errors."""
        return len(self.norms) ** 0.5


class Whitening(Node):
    """WWᵀ is the pseudo-inverse of the Hessian AᵀA + ridge·I, and RᵀR is the Hessian."""

    norms: Array
    W: Array
    R: Array
    deficient: Array
    """Whether the Hessian is singular."""
    sound: Array
    """Whether the dtype has digits enough for this problem."""

    exact = True

    def __call__(self, g: Array) -> Array:
        return tree.matmul(self.W, Dense(self.W).tdot(g))

    def measure(self, g: Array) -> Array:
        return length(Dense(self.W).tdot(g))

    @property
    def gain(self) -> Array:
        return jnp.sqrt(jnp.sum((self.norms[:, None] * self.W) ** 2))


@programs.jit
def scaling(A: Design, ridge: Any, uniform: Any) -> Scaling:
    """Scale each column, or all alike. The second keeps the iterates in the row space, where the least norm is."""
    norms = _norms(A, ridge)
    return Scaling(norms, jnp.where(uniform, jnp.max(_norms(A, ridge, blank=0)), norms))


def correlations(A: Design, ridge: Any, gram: Array | None) -> tuple[Array, Array]:
    """The lengths of the columns, and the Hessian for columns of length 1. `gram` is ZᵀZ, if it is known."""
    gram = A.Z.gram() if gram is None else gram
    norms = _norms(A, ridge, jnp.diagonal(gram))
    scale = A.unit / norms
    if A.means is not None:
        gram -= A.means[:, None] * A.means[None]
    hessian = scale[:, None] * gram * scale[None]
    return norms, hessian if ridge is None else hessian + jnp.diag(ridge / norms / norms)


@programs.jit
def by_cholesky(A: Design, ridge: Any, gram: Array | None) -> tuple[Whitening, Array]:
    """The quick way, which is sound if it loses at most half the digits; and the Hessian, for `by_two_passes`."""
    norms, hessian = correlations(A, ridge, gram)
    upper, inverse = cholesky.factor(hessian, jnp.eye(len(norms), dtype=norms.dtype))
    inverse = inverse.T
    sound = jnp.max(jnp.sum(inverse**2, 1)) < tree.eps(norms) ** -0.5
    # A column that varies only in its last digits is for the careful way to judge.
    sound &= jnp.all(_CLEAR_GAP * _data_noise(A) * jnp.sqrt(jnp.sum(inverse**2, 1)) < norms)
    return Whitening(norms, inverse / norms[:, None], upper * norms[None], jnp.array(False), sound), hessian


@programs.jit
def by_two_passes(A: Design, ridge: Any, norms: Array, hessian: Array) -> Whitening:
    n, eps = len(norms), tree.eps(norms)
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(hessian))
    roots = jnp.sqrt(jnp.maximum(values, n * eps))
    basis = vectors / roots[None] / norms[:, None]
    second = A.gram(basis) if ridge is None else A.gram(basis) + tree.matmul(basis.T, ridge * basis)
    # Where the Gram matrix is made in groups of columns, its lower triangle is the accurate one.
    second = jnp.nan_to_num(jnp.tril(second) + jnp.tril(second, -1).T)
    turn = jnp.linalg.eigh(second)[1]
    squares = jnp.sum(turn * tree.matmul(second, turn), 0)  # more accurate than the eigenvalues, near 0
    R = jnp.sqrt(jnp.maximum(squares, 0))[:, None] * tree.matmul(turn.T, roots[:, None] * vectors.T) * norms[None]
    # A solver that is free of units would fit the rounding errors in an empty column.
    R = jnp.where(jnp.diagonal(hessian)[None] == 0, 0, R)

    # In units of each column's rounding error, a direction is null if its singular value is below 1.
    rounding = 4 * n**0.5 * eps * norms
    noise = rounding + _data_noise(A)
    _, singular, directions = jnp.linalg.svd(jnp.nan_to_num(R / noise[None]))
    kept = singular > 1
    W = directions.T * jnp.where(kept, 1 / singular, 0)[None]
    null = jnp.where(kept[None], 0, directions.T)
    # A column that takes no part in a dependence must not seem to, or its units would magnify the error.
    involved = jnp.sum(null**2, 1) > jnp.minimum(16 * jnp.sum(W**2, 1), 1e-6)
    null = jnp.where(involved[:, None], null * (jnp.min(noise) / noise)[:, None], 0)[:, ::-1]
    order = jnp.argsort(~involved)  # Householder reflections then leave the other rows at exactly 0.
    null = jnp.where(kept[None, ::-1], 0, jnp.linalg.qr(null[order])[0])[jnp.argsort(order)]
    W /= noise[:, None]
    sound = jnp.max(jnp.sum((rounding[:, None] * W) ** 2, 0)) < _CLEAR_OF_ROUNDING**-2
    empty = jnp.sum(jnp.diagonal(hessian) == 0)
    sound &= (jnp.sum(~kept) <= empty) | jnp.all(~kept | (singular > _CLEAR_GAP))
    # Without a part in the null space, the answer is the one of least norm.
    return Whitening(norms, W - tree.matmul(null, tree.matmul(null.T, W)), R, ~jnp.all(kept), sound)


@programs.jit
def by_rows(A: Design, ridge: Any) -> Whitening:
    """For a wide matrix: an orthonormal basis of its row space, which holds the answer of least norm."""
    norms, eps = _norms(A, None), tree.eps(A.shift)
    # With its rows sorted by size, a matrix keeps its small rows' digits through Householder reflections.
    order = jnp.argsort(-_norms(A, None, blank=0))
    tall = jnp.nan_to_num(A.dense().T[order])
    directions, singular, _ = jnp.linalg.svd(tall, full_matrices=False)
    directions = directions[jnp.argsort(order)]
    # The rank is judged in units of each column's rounding error.
    noise = 4 * len(norms) ** 0.5 * eps * norms + _data_noise(A) * (1 + A.shape[1] / A.shape[0]) ** 0.5
    kept = jnp.linalg.svd(tall / noise[order, None], compute_uv=False) > 1
    clear = singular > _CLEAR_OF_ROUNDING * eps * singular[0]
    kept, sound = kept & clear, jnp.all(~kept | clear)
    singular = singular if ridge is None else jnp.hypot(singular, jnp.sqrt(ridge))
    W = directions * jnp.where(kept, 1 / singular, 0)[None]
    return Whitening(_norms(A, ridge), W, singular[:, None] * directions.T, jnp.array(True), sound)


def _norms(A: Design, ridge: Any, squares: Array | None = None, blank: float = 1) -> Array:
    norms = A.norms(squares) if ridge is None else jnp.hypot(A.norms(squares), jnp.sqrt(ridge))
    return jnp.where(norms == 0, blank, norms)


def _data_noise(A: Design) -> Array:
    """The length of the rounding errors that each column had before it was centred."""
    return 0.6 * tree.eps(A.shift) * A.mass * abs(A.shift)

"""Preconditioners for Ax = b: cheap, symmetric, positive definite stand-ins for the inverse of A."""

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import Node
from gdjax.objectives.matrix import Matrix, per_row


class Diagonal(Node):
    factors: Array

    def __call__(self, r: Array) -> Array:
        return per_row(self.factors, r) * r


class Given(Node):
    """A caller's approximate inverse."""

    inverse: Matrix

    def __call__(self, r: Array) -> Array:
        return self.inverse.dot(r)


class Cholesky(Node):
    """The inverse of a dense matrix, but for a shift that lets a singular one be factored."""

    scale: Array
    lower: Array

    def __call__(self, r: Array) -> Array:
        scale = per_row(self.scale, r)
        return scale * jax.scipy.linalg.cho_solve((self.lower, True), scale * r)


@jax.jit
def jacobi(A: Matrix) -> Diagonal:
    """The inverse of the diagonal, which removes the units of each unknown."""
    diagonal = A.diagonal()
    return Diagonal(1 / jnp.where(diagonal > 0, diagonal, _largest(diagonal)))


@jax.jit
def identity(A: Matrix) -> Diagonal:
    """A multiple of the identity, which changes no iterate."""
    diagonal = A.diagonal()
    return Diagonal(jnp.full_like(diagonal, 1 / _largest(diagonal)))


@jax.jit
def cholesky(A: Matrix) -> Cholesky:
    scale = jnp.sqrt(jacobi(A).factors)
    shift = 4 * len(scale) * tree.eps(scale) * jnp.eye(len(scale), dtype=scale.dtype)
    return Cholesky(scale, jnp.linalg.cholesky(scale[:, None] * A.dense() * scale[None] + shift))


def _largest(diagonal: Array) -> Array:
    largest = tree.max_abs(diagonal)
    return jnp.where(largest > 0, largest, 1)

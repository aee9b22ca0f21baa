"""Sets of matrices, projected through their eigenvalues or singular values.

The derivatives of `eigh` and `svd` are NaN at repeated values, where these projections are smooth. So the
decompositions are constants, and derivatives of every order come from Sylvester equations.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.tree import PyTree, matmul
from gdjax.sets import layout, numerics
from gdjax.sets.base import BuiltIn
from gdjax.sets.simplex import threshold


class PSDCone(BuiltIn):
    """The symmetric (or Hermitian) positive semidefinite matrices, in the last two axes of each leaf.

    >>> PSDCone().project([[2, 1], [-1, -3]])
    Array([[2., 0.],
           [0., 0.]], dtype=float32)
    """

    weighted = False
    bounded = False

    def bind(self, x: PyTree) -> "PSDCone":
        for leaf in jax.tree.leaves(x):
            if leaf.ndim < 2 or leaf.shape[-1] != leaf.shape[-2]:
                raise ValueError(f"PSDCone needs square matrices, but x has a leaf of shape {leaf.shape}. {_HINT}")
        return self

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        def project(leaf: Array) -> Array:
            matrix = _hermitian(layout.gather(leaf))
            values, basis = jnp.linalg.eigh(jax.lax.stop_gradient(matrix), symmetrize_input=False)
            inside = jnp.all(values >= 0, axis=-1)[..., None, None]
            nearest = jnp.where(inside, matrix, _hermitian(_assemble(basis, jnp.maximum(values, 0))))
            formula = matrix + _negative_part(matrix, basis, values)
            return layout.scatter(numerics.with_derivative(nearest, formula), leaf)

        return jax.tree.map(project, x)

    def support(self, v: PyTree) -> Array:
        values = jax.tree.map(lambda leaf: jnp.linalg.eigvalsh(layout.gather(leaf)), tree.widen(v))
        return jnp.where(numerics.most(values) <= 0, 0, jnp.inf).astype(tree.real_dtype(v))


class NuclearBall(BuiltIn):
    """The matrices whose singular values sum to at most `radius`, over all leaves jointly.

    >>> NuclearBall(2).project([[3, 0], [0, 2]])
    Array([[1.5, 0. ],
           [0. , 0.5]], dtype=float32)
    """

    radius: Any = 1.0

    weighted = False

    def __post_init__(self) -> None:
        self._set(radius=checks.number("radius", self.radius, finite=False))

    def bind(self, x: PyTree) -> "NuclearBall":
        for leaf in jax.tree.leaves(x):
            if leaf.ndim != 2:
                raise ValueError(f"NuclearBall needs matrices, but x has a leaf of shape {leaf.shape}. {_HINT}")
        return self

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        leaves, structure = jax.tree.flatten(x)
        tall = [layout.gather(leaf if leaf.shape[0] >= leaf.shape[1] else leaf.T) for leaf in leaves]
        finite = [jnp.where(jnp.isfinite(a), a, 0) for a in jax.lax.stop_gradient(tall)]  # or the SVD may not end
        lefts, values, rights = zip(*(jnp.linalg.svd(a, full_matrices=False) for a in finite), strict=True)
        radius = jnp.asarray(self.radius, tree.real_dtype(x))
        inside = (tree.total(values) <= radius) & (radius > 0)
        radius = jnp.where(inside, 0, radius)
        shrunk, tau = threshold(values, None, jax.lax.stop_gradient(radius), floor=0.0)
        nearest = [matmul(u * s, v) for u, s, v in zip(lefts, shrunk, rights, strict=True)]

        unit = jnp.where(tau > 0, tau, 1)  # in these units the squares below stay in range
        spectra = [(_adjoint(v), s / unit.astype(s.dtype)) for v, s in zip(rights, values, strict=True)]
        scaled = tree.scale(1 / unit, tall)
        level = numerics.as_root(_excess, jnp.ones_like(unit), (scaled, spectra, radius / unit))
        formula = [
            a - matmul(a, jnp.linalg.inv(_raised(b, basis, sizes, level))) * level.astype(a.dtype)
            for a, b, (basis, sizes) in zip(tall, scaled, spectra, strict=True)
        ]
        moved = numerics.nan_unless(tree.all_finite(x), numerics.with_derivative(nearest, formula))
        moved = [layout.scatter(a if a.shape == b.shape else a.T, b) for a, b in zip(moved, leaves, strict=True)]
        return tree.where(inside, x, jax.tree.unflatten(structure, moved))

    def support(self, v: PyTree) -> Array:
        norms = jax.tree.map(lambda leaf: jnp.linalg.norm(layout.gather(leaf), 2), tree.widen(v))
        return numerics.times(self.radius, numerics.most(norms))


_HINT = "Name the leaves that it is for in a partial pytree."


def _adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def _hermitian(a: Array) -> Array:
    return a / 2 + _adjoint(a) / 2


def _assemble(basis: Array, values: Array) -> Array:
    return matmul(basis * values[..., None, :], _adjoint(basis))


def _sylvester(a: Array, basis: Array, values: Array, rhs: Array) -> Array:
    """The z with az + za = rhs, given the spectrum of a ⪰ 0. It is 0 on the null space of a."""
    sums = values[..., None] + values[..., None, :]
    null = sums <= 4 * tree.eps(values) * jnp.max(values, axis=-1)[..., None, None]
    inverse = jnp.where(null, 0, 1 / jnp.where(null, 1, sums))

    def solve(_: Any, b: Array) -> Array:
        return matmul(matmul(basis, matmul(matmul(_adjoint(basis), b), basis) * inverse), _adjoint(basis))

    return jax.lax.custom_linear_solve(
        lambda z: matmul(a, z) + matmul(z, a), rhs, solve, lambda _, b: jnp.conj(solve(_, jnp.conj(b)))
    )


@jax.custom_jvp
def _negative_part(a: Array, basis: Array, values: Array) -> Array:
    """The n ⪰ 0 with a + n ⪰ 0 and (a + n)n = 0, given the spectrum of a."""
    return _assemble(basis, jnp.maximum(-values, 0))


@_negative_part.defjvp
def _negative_part_jvp(primals: Any, tangents: Any) -> Any:
    (a, basis, values), da, n = primals, tangents[0], _negative_part(*primals)
    basis, values = jax.lax.stop_gradient((basis, values))
    return n, -_sylvester(a + 2 * n, basis, jnp.abs(values), matmul(da, n) + matmul(n, da))


@jax.custom_jvp
def _square_root(a: Array, basis: Array, roots: Array) -> Array:
    return _assemble(basis, roots)


@_square_root.defjvp
def _square_root_jvp(primals: Any, tangents: Any) -> Any:
    root = _square_root(*primals)
    basis, roots = jax.lax.stop_gradient(primals[1:])
    return root, _sylvester(root, basis, roots, tangents[0])


def _raised(a: Array, basis: Array, values: Array, level: Array) -> Array:
    """√(aᴴa) with its eigenvalues raised to `level`, whose value is 1."""
    gram = matmul(_adjoint(a), a)
    floor = level.astype(a.dtype) ** 2 * jnp.eye(len(gram), dtype=a.dtype)
    lift = _negative_part(gram - floor, basis, (values - 1) * (values + 1))
    return _square_root(gram + lift, basis, jnp.maximum(values, 1))


def _excess(level: Array, given: PyTree) -> Array:
    matrices, spectra, radius = given
    raised = [_raised(a, basis, values, level) for a, (basis, values) in zip(matrices, spectra, strict=True)]
    return tree.total([jnp.diagonal(c).real - level for c in raised]) - radius

"""Sets given by linear equalities and inequalities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.tree import PyTree, matmul
from gdjax.sets import layout, numerics, one_row
from gdjax.sets.base import BuiltIn
from gdjax.sets.polyhedral import Polyhedral, Rows


class Linear(Rows, BuiltIn):
    """A set whose projection, in general, is that of a polyhedron."""

    takes_l1 = True
    bounded = False
    may_be_unbounded = True

    def bind(self, x: PyTree) -> Any:
        return self.check(x)

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        blocks, b = self.blocks(x)
        if len(b) == 1:
            return one_row.nearest([block[0] for block in blocks], b[0], self.equal, x, step)
        return Polyhedral((self,)).nearest(x, step)

    def support(self, v: PyTree) -> Array:
        return Polyhedral((self,)).support(v)

    def prox_l1(self, x: PyTree, step: Any, weight: PyTree) -> PyTree:
        return Polyhedral((self,)).prox_l1(x, step, weight)

    def conjugate_l1(self, v: PyTree, x: PyTree, weight: PyTree) -> Array:
        return Polyhedral((self,)).conjugate_l1(v, x, weight)


class Halfspace(Linear):
    """{x : a·x ≤ b}. `a` is a pytree that broadcasts to x (0 where it names no leaf), or one flat vector.

    >>> Halfspace([1, 1], 1).project([2, 0]).round(5)
    Array([ 1.5, -0.5], dtype=float32)
    """

    a: PyTree
    b: Any

    def __post_init__(self) -> None:
        self._set(a=layout.data("a", self.a), b=checks.number("b", self.b, least=-np.inf, strict=True, finite=False))

    def blocks(self, x: PyTree) -> tuple[list[Any], Any]:
        blocks, b = _blocks("a", self.a, "b", self.b, x)
        if len(b) != 1:
            raise ValueError(f"`a` has {len(b)} rows, but a Halfspace has one. Use Polyhedron(G, h) for several.")
        return blocks, b


class Affine(Linear):
    """{x : Ax = b}. Rows may be redundant. `A` acts on the flattened x, or is a pytree of (rows, *leaf.shape).

    >>> Affine([[1, 1, 0], [0, 0, 1]], [1, 5]).project([2, 0, 0]).round(5)
    Array([ 1.5, -0.5,  5. ], dtype=float32)
    """

    A: PyTree
    b: Any

    equal = True

    def __post_init__(self) -> None:
        self._set(A=layout.data("A", self.A), b=layout.data("b", layout.stack(self.b)))

    def blocks(self, x: PyTree) -> tuple[list[Any], Any]:
        return _blocks("A", self.A, "b", self.b, x)

    def bind(self, x: PyTree) -> "Affine":
        if len(self.check(x).blocks(x)[1]) < 2:
            return self
        factored = object.__new__(_Factored)
        like = jax.tree.map(lambda leaf: np.zeros(leaf.shape, jnp.promote_types(leaf.dtype, "float32")), x)
        with jax.ensure_compile_time_eval():  # or a jitted training step would factor a constant A every time
            factored._set(A=self.A, b=self.b, factors=_factor(self, like))
        return factored


class _Factored(Affine):
    """With an orthonormal basis Q of the rows, found once for a run: {x : Qx = c}. `c` is NaN if it is empty."""

    factors: tuple[Array, Array]

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        general = super().nearest(x, step)
        if step is not None:
            return general
        u = layout.ravel(x)
        basis, c = tree.cast_like(self.factors, (u, u))
        for _ in range(2):  # the second pass repairs the rounding of a long first move
            u = u - matmul(matmul(basis, u) - c, basis)
        return numerics.with_derivative(layout.unravel(u, x), general)


@jax.jit
def _factor(affine: Affine, x: PyTree) -> tuple[Array, Array]:
    rows, b = jax.lax.stop_gradient(affine.matrix(x))
    size = jnp.max(jnp.abs(rows), axis=1)
    size = jnp.where(size > 0, size, 1)
    rows, b, eps = rows / size[:, None], b / size, tree.eps(rows)
    basis, values, left = (part.T for part in jnp.linalg.svd(rows.T, full_matrices=False))  # twice as fast when tall
    kept = values > (4 + len(rows) ** 0.5) * eps * jnp.max(values, initial=0)
    basis = jnp.where(kept[:, None], basis, 0)
    c = jnp.zeros_like(values)
    for _ in range(2):
        c += jnp.where(kept, matmul(b - matmul(rows, matmul(c, basis)), left) / values, 0)
    u = matmul(c, basis)
    consistent = tree.norm(matmul(rows, u) - b) <= 64 * eps * (tree.norm(rows) * tree.norm(u) + tree.norm(b))
    return basis, numerics.nan_unless(consistent, c)


class Polyhedron(Linear):
    """{x : Gx ≤ h}. `G` acts on the flattened x, or is a pytree of (rows, *leaf.shape).

    >>> Polyhedron([[0, 1], [1, 1]], [0, 0]).project([2, 1]).round(5)
    Array([ 0.5, -0.5], dtype=float32)
    """

    G: PyTree
    h: Any

    def __post_init__(self) -> None:
        self._set(G=layout.data("G", self.G), h=layout.data("h", layout.stack(self.h), finite=False))

    def blocks(self, x: PyTree) -> tuple[list[Any], Any]:
        return _blocks("G", self.G, "h", self.h, x)

    @property
    def bounded(self) -> bool:  # type: ignore[override]
        shapes = map(np.shape, jax.tree.leaves(self.G))
        return any(shape and shape[0] > np.prod(shape[1:]) for shape in shapes)


def _blocks(name: str, a: PyTree, b_name: str, b: Any, x: PyTree) -> tuple[list[Any], Any]:
    """The coefficients of each leaf of x, with shape (rows, *leaf.shape), and the right-hand sides."""
    leaves, n = jax.tree.leaves(x), tree.size(x)
    xp: Any = jnp if checks.is_traced((a, b)) else np
    a, b = jax.tree.map(xp.asarray, (a, b))
    if isinstance(a, tuple | list) and layout.is_leaf(x):
        a = layout.stack(a)
    shape = np.shape(a) if layout.is_leaf(a) else None
    if np.ndim(b) == 2 and np.shape(b)[1] == 1:
        b = b[:, 0]
    if shape and len(shape) <= 2 and shape[-1] == n:
        pieces = xp.split(xp.reshape(a, (-1, n)), np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
        blocks = [piece.reshape(len(piece), *leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
    elif shape and len(shape) == 2 and [leaf.shape for leaf in leaves] == [(n,)]:
        raise ValueError(f"`{name}` has shape {shape}. Give `{name}` a column for each of the {n} entries of x.")
    else:
        lead = np.shape(b)[:1]
        if shape and len(leaves) == 1 and shape[1:] == leaves[0].shape:
            lead = shape[:1]
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(lead + leaf.shape, leaf.dtype), x)
        try:
            parts = layout.spread(name, a, shapes, 0.0)
        except ValueError as error:
            raise ValueError(f"{error} Give `{name}` a column for each of the {n} entries of x.") from None
        blocks = [xp.broadcast_to(part, (lead or (1,)) + leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    if np.shape(b) not in ((), (1,), (len(blocks[0]),)):
        raise ValueError(f"`{b_name}` has shape {np.shape(b)}, but `{name}` has {len(blocks[0])} rows.")
    return blocks, xp.broadcast_to(b, len(blocks[0]))

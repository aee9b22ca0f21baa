"""The Hessian at a point: as a matrix when x is small, and through its products when x is large.

Both forms find a diagonal that takes the units out of the coordinates, and solve in the coordinates so scaled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import cholesky, tree
from gdjax._core.noise import noise
from gdjax._core.problem import Point, Problem

_ENTRIES = 2**20
"""Columns of the Hessian are computed in groups, whose arrays have this many entries, or a quarter of the data's."""
_PROBES = 3

Linear = Callable[[Array], Array]


class Aim(NamedTuple):
    """How well an iterative solve must be done, for a step that will be compared with tol·length."""

    length: Array | float = 0.0
    tol: Array | float = 1.0
    softness: Array | float = 1.0
    """The least curvature to allow for."""
    reduction: Array | float = 0.03
    """Of the residual, at the least."""


class Solution(NamedTuple):
    """Of M·x = right, for a symmetric M that may be singular or indefinite."""

    x: Array
    solved: Array
    saddle: Array
    """Whether M has a clearly negative eigenvalue."""
    escape: Array
    """If so, a unit vector along which it curves down. If not, one along which it curves little."""
    weakest: Array
    """About its least eigenvalue, where its diagonal is 1."""
    shift: Array
    """What was added to that diagonal for the solve."""
    products: Array
    inverse: Array | None = None


def linearize(fn: Linear, x: Array, sizes: Array, eps: float, inside: Linear = lambda x: x) -> tuple[Linear, float]:
    """The derivative of fn at x, and its relative error. Without autodiff, by differences at points `inside`."""

    def by_differences(v: Array) -> Array:
        largest = jnp.max(abs(v) / sizes)
        h = eps ** (1 / 3) / jnp.where(largest > 0, largest, 1)
        ahead, behind = jax.lax.map(lambda h: fn(inside(x + h * v)), jnp.array([h, -h]))
        return (ahead - behind) / (2 * h)

    try:
        derivative = jax.linearize(fn, x)[1]
        # The linear part of a `custom_vjp` function traces, but can only be run backwards.
        exact = "custom_lin" not in str(jax.make_jaxpr(derivative)(x))
    except (TypeError, ValueError, RuntimeError):  # a callback, or an operation that has no rule
        exact = False
    linear, error = (derivative, eps) if exact else (by_differences, eps ** (2 / 3))
    # An infinite derivative, as of x^1.5 at a bound, is left for the line search to find.
    return lambda v: _finite(linear(v)), error


def typical(sizes: Array) -> Array:
    """Sizes for the entries of x, none of them 0."""
    return jnp.where(jnp.any(sizes > 0), jnp.maximum(sizes, jnp.max(sizes) / 1000), 1)


def measure(problem: Problem, point: Point, sizes: Array, effort: Array, dense: bool) -> "Dense | Krylov":
    """The curvature of f at the point. `sizes` are typical of each entry of x; `effort` is the work so far."""
    product, error = linearize(lambda x: problem.evaluate(x).grad, point.x, sizes, problem.eps, problem.term.project)
    # Where f is straight, take the curvature at which a step is as long as x.
    straight = jnp.where(point.grad == 0, 1 / sizes, abs(point.grad)) / sizes
    if dense:
        room = max(_ENTRIES, min(problem.traits.products // 8, 64 * _ENTRIES))
        return Dense(product, error, straight, max(1, room // (problem.traits.width * problem.lanes)))
    return Krylov(product, error, straight, effort, problem)


def _on_face(product: Linear, face: Linear | None) -> Linear:
    """The Hessian H as seen from a prox with Jacobian J: JHJ, plus the set's own curvature J(I − J)."""

    def operator(v: Array) -> Array:
        assert face is not None
        along = face(v)
        # The last term bends the directions off the face, or rounding error in them could not be solved for.
        return face(product(along) + (v - along)) + (v - along) / 256

    return product if face is None else operator


class Dense:
    def __init__(self, product: Linear, error: float, straight: Array, group: int) -> None:
        n = straight.size
        # A few columns come faster one by one, above all under `vmap`. Equal groups leave no remainder to compile.
        groups = n if n <= 4 else -(-n // group)
        columns = jnp.eye(n + -n % groups, n, dtype=straight.dtype).reshape(groups, -1, n)
        try:
            matrix = jax.lax.map(jax.vmap(product), columns).reshape(-1, n)[:n]
        except NotImplementedError:  # f holds an operation that has no rule for `vmap`
            matrix = jax.lax.map(product, jnp.eye(n, dtype=straight.dtype))
        self.matrix = matrix / 2 + matrix.T / 2
        self.bends = abs(jnp.diagonal(self.matrix))
        diagonal = _bounded(jnp.where(self.bends > 0, self.bends, straight))
        # In an indefinite matrix the largest entry of a row may be off the diagonal. Make that one 1.
        largest = self._row_sizes(diagonal)
        diagonal = _bounded(diagonal * jnp.where((self.bends == 0) & (largest > 0), largest * largest, 1))
        self.diagonal = _bounded(diagonal * jnp.maximum(self._row_sizes(diagonal), 1))
        self.error, self.products, self.faces = error, jnp.int32(n), jnp.int32(10 + n)

    def _scaled(self, unit: Array) -> Array:
        return unit[:, None] * self.matrix * unit

    def _row_sizes(self, diagonal: Array) -> Array:
        return jnp.max(abs(self._scaled(jax.lax.rsqrt(diagonal))), 1)

    def product(self, v: Array) -> Array:
        return tree.matmul(self.matrix, v)

    def norm(self, unit: Array) -> Array:
        """A bound on the eigenvalues, in coordinates with these units."""
        return jnp.max(jnp.sum(abs(self._scaled(unit)), 1))

    def neighbours(self, x: Array, tol: Array) -> Array:
        """The size that each entry of x borrows from those that it is coupled with."""
        return jnp.sqrt(tol) * tree.matmul(abs(self.matrix), abs(x)) / self.diagonal

    def solve(self, unit: Array, face: Linear | None, right: Array, aim: Aim) -> Solution:
        """By Cholesky's method, with the least shift of the diagonal that lets it succeed."""
        n = right.size
        identity, matrix = jnp.eye(n, dtype=right.dtype), self._scaled(unit)
        weights = self.diagonal * unit * unit
        if face is not None:
            jacobian = jax.vmap(face)(identity)
            matrix = jax.vmap(_on_face(lambda v: tree.matmul(matrix, v), lambda v: tree.matmul(jacobian, v)))(identity)
            weights += abs(1 - jnp.diagonal(jacobian))
        balance = jax.lax.rsqrt(_bounded(weights))
        matrix = balance[:, None] * matrix * balance

        sides = jnp.column_stack([identity, balance * right])

        def shifted(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            # A matrix that is not nearly semidefinite usually needs a large shift.
            shift = jnp.where(carry[0] < tolerated, 8 * carry[0], jnp.maximum(4 * carry[0], 1e-4))
            upper, halfway = cholesky.factor(matrix + shift * identity, sides)
            return shift, upper[-1, -1] > 0, halfway

        least = float(jnp.finfo(right.dtype).eps)
        tolerated = 32 * n**0.5 * self.error
        unfactored = (jnp.asarray(least / 2, right.dtype), jnp.array(False), sides)
        shift, _, halfway = jax.lax.while_loop(lambda c: ~c[1] & (c[0] < 4 * n), shifted, unfactored)
        both = tree.matmul(halfway[:, :n].T, halfway)
        inverse, x = both[:, :n], balance * both[:, n]

        # Inverse iteration, from the column that holds most of the lowest eigenvector.
        escape, weakest = inverse[jnp.argmax(jnp.diagonal(inverse))], 1 / jnp.max(jnp.diagonal(inverse))
        escape = jax.lax.fori_loop(0, 8 * (shift > tolerated), lambda _, v: _unit(tree.matmul(inverse, v)), escape)
        saddle, inverse = shift > 8 * tolerated, balance[:, None] * inverse * balance
        return Solution(x, tree.all_finite(x), saddle, _unit(balance * escape), weakest, shift, jnp.int32(0), inverse)


class _Gradients(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    square: Array
    products: Array
    bend: Array
    """The curvature along the last direction."""


class Krylov:
    def __init__(self, product: Linear, error: float, straight: Array, effort: Array, problem: Problem) -> None:
        self.product, self.error, self.effort, self.problem = product, error, effort, problem
        self.faces = jnp.minimum(1 + effort // 500, 10)
        probes = jnp.clip(effort // 50, _PROBES, 64)

        def equilibrate(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            """Scale rows to equal norms, which random products estimate (Bradley and Murray, 2011)."""
            unit, _, _, done = carry

            def draw(i: Array | int) -> Array:
                return unit * noise(unit.size, unit.dtype, done + i)

            def probe(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                # Drawn a pass ahead, the vector is not hashed anew for each use that f makes of an entry.
                return carry[0] + abs(unit * product(carry[1])), draw(i + 1)

            rows = jax.lax.fori_loop(0, probes, probe, (jnp.zeros_like(unit), draw(0)))[0] / probes
            logs = jnp.log(jnp.where(rows > 0, rows, 1))
            level = jnp.sum(logs) / jnp.maximum(jnp.sum(rows > 0), 1)
            # What chance could explain is left alone, since a noisy scale spoils a good one.
            chance = 6 / jnp.sqrt(probes).astype(unit.dtype)
            excess = jnp.where(rows > 0, logs - level - jnp.clip(logs - level, -chance, chance), 0)
            uneven = jnp.max(abs(excess)) > chance
            return unit * jnp.exp(-(level + excess) / 2), rows > 0, uneven, done + probes

        start = (jnp.ones_like(straight), jnp.zeros(straight.shape, bool), jnp.array(True), jnp.int32(0))
        unit, bent, _, self.products = jax.lax.while_loop(lambda c: c[2] & (c[3] < 8 * probes), equilibrate, start)
        self.diagonal = _bounded(jnp.where(bent, 1 / unit / unit, straight))
        self.bends = jnp.where(bent, self.diagonal, 0)

    def norm(self, unit: Array) -> Array:
        """About the largest eigenvalue, in coordinates with these units, by a few power steps."""
        start = 1 + noise(unit.size, unit.dtype, self.products)  # With a fixed seed, XLA would keep it for good.
        v = jax.lax.fori_loop(0, 2, lambda _, v: unit * self.product(unit * _unit(v)), start)
        return 1.5 * tree.norm(v)

    def neighbours(self, x: Array, tol: Array) -> Array:
        """The size of a typical entry of x, in the units of each."""
        return tree.norm(jnp.sqrt(self.bends) * x) / jnp.sqrt(x.size * self.diagonal)

    def solve(self, unit: Array, face: Linear | None, right: Array, aim: Aim) -> Solution:
        """By conjugate gradients: roughly if the answer is long beside x, and with care if it is short."""
        length, tol, softness, reduction = aim
        operator = _on_face(lambda v: unit * self.product(unit * v), face)
        weights: Any = 1.0 if face is None else _bounded(self.diagonal * unit * unit)
        if face is not None and self.problem.term.separable:  # It honours any units, so the weights are all alike.
            weights = jnp.max(weights)
        shift = 4 * self.error

        def iterate(c: _Gradients) -> _Gradients:
            image = operator(c.direction) + shift * weights * c.direction
            bend = tree.inner(c.direction, image)
            size = jnp.where(bend > 0, c.square / bend, 0)
            residual = c.residual - size * image
            square = tree.inner(residual, residual / weights)
            direction = jnp.where(bend > 0, residual / weights + square / c.square * c.direction, c.direction)
            return _Gradients(c.x + size * c.direction, residual, direction, square, c.products + 1, bend)

        scale = tree.norm(right / jnp.sqrt(weights))
        scale = jnp.where(scale > 0, scale, 1)

        # A rough solve is only a step, and may cost a share of what has been spent. An exact one has no substitute.
        most = jnp.where(reduction < 0.01, 100 + 10 * right.size, self.effort)
        patience = jnp.where(reduction < 0.01, most + 1, most // 4)

        def enough(c: _Gradients) -> Array:
            # A small residual may hide a long step along a flat direction. A step known to be long needs no care.
            careful = jnp.sqrt(c.square) * scale <= tol * softness * length
            long = tree.inner(c.x, c.x) > (tol * length / scale) ** 2
            far = long & (tree.inner(c.x, right) * scale > 256 * self.error * length**2)
            return ((c.square <= reduction**2) & (careful | long)) | (far & (c.products >= patience))

        def run(carry: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
            """First for the step. Then, since symmetry can hide the way down from a saddle, for a random vector."""
            checking, _, found = carry
            start, limit = right / scale, most
            if not self.problem.convex:
                random = noise(right.size, right.dtype, -self.effort * checking)
                start = jnp.where(checking, (random if face is None else face(random)) * jnp.sqrt(weights), start)
                limit = jnp.where(checking, jnp.clip(self.effort // 40, 4, 100), most)
            square = tree.inner(start, start / weights)

            def going(c: _Gradients) -> Array:
                done = jnp.where(checking, c.square <= 0.01 * square / right.size, enough(c))
                return (c.bend > 0) & (c.products < limit) & ~done

            first = _Gradients(0 * start, start, start / weights, square, jnp.int32(0), jnp.ones_like(square))
            c = jax.lax.while_loop(going, iterate, first)
            x = jnp.where(checking, found.x, jnp.where(c.products > (c.bend <= 0), c.x, c.direction) * scale)
            saddle = c.bend < -256 * self.error * tree.inner(c.direction, weights * c.direction)
            # The weakest curvature prevails in a solution.
            weakest = jnp.nan_to_num(tree.inner(c.x, start) / tree.inner(c.x, weights * c.x), nan=1)
            escape = jnp.where(saddle, c.direction, jnp.where(checking & (found.weakest < weakest), found.escape, c.x))
            solved, weakest = jnp.where(checking, found.solved, enough(c)), jnp.minimum(weakest, found.weakest)
            suspect = (c.bend > 0) & (tree.inner(x, right) <= jnp.maximum(tol**2, 1e-3) * length**2)
            found = Solution(x, solved, saddle, escape, weakest, found.shift, found.products + c.products)
            return yes, suspect & ~checking & (not self.problem.convex), found

        yes, no = jnp.array(True), jnp.array(False)
        nothing = Solution(right, no, no, right, jnp.ones_like(scale), jnp.full_like(scale, shift), jnp.int32(0))
        found = jax.lax.while_loop(lambda c: c[1], run, (no, yes, nothing))[2]
        return found._replace(escape=_unit(found.escape))


def _unit(v: Array) -> Array:
    v = v / jnp.maximum(jnp.max(abs(v)), jnp.finfo(v.dtype).tiny)
    return v * jax.lax.rsqrt(jnp.maximum(tree.inner(v, v), 0.25))


def _finite(v: Array) -> Array:
    return jnp.where(jnp.isfinite(v), v, 0)


def _bounded(v: Array) -> Array:
    """Positive numbers whose reciprocals are normal numbers too."""
    least = 1e3 * float(jnp.finfo(v.dtype).tiny)
    return jnp.clip(v, least, 1 / least)

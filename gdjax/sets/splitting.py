"""The projection on any intersection, from the projections on its members, by Douglas–Rachford splitting.

Each member but the first keeps a point w, whose projection is a, so that w − a is normal to it. The first takes
z = P((mean(2a − w) + pull·x)/(1 + pull)), and w moves by z − a. The test is on z − a: where it vanishes, z lies in
every member and x − z is a sum of their normals, which proves it the projection. (A test on the movement of z
would not: z can stand still for long at a wrong point.)
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import flat, tree
from gdjax._core.tree import PyTree, matmul
from gdjax.sets import layout, numerics
from gdjax.sets.base import BuiltIn, surely_bounded

_MEMORY, _EPOCH, _MAX_STEPS = 8, 100, 20_000


class Splitting(BuiltIn):
    """Its answer lies in the first member exactly, and in the others to rounding."""

    members: tuple[Any, ...]

    weighted = False

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        w, pull, z, found = jax.lax.stop_gradient(self)._solve(jax.lax.stop_gradient(x))
        w = jax.lax.custom_root(lambda w: self._sweep(w, x, pull)[0], w, lambda _, w: w, _solve_tangent)
        # The point that passed the test is the answer. Computed again from a far x, it could round to another.
        return numerics.nan_unless(found, _point(numerics.with_derivative(z, self._sweep(w, x, pull)[1]), x))

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        """v is split into normals of the members, by projecting x + t·v, and a rest that vanishes at the optimum."""
        fixed, v, x = jax.lax.stop_gradient((self, *tree.widen((v, x))))
        eps, size = tree.eps(x), tree.norm(x)
        last = next((i for i, member in enumerate(self.members) if surely_bounded(member)), None)
        t = numerics.probe_length(v, size * (1 / eps if last is None else 100))
        far = tree.add_scaled(x, t, v)
        w, pull, *_ = fixed._solve(far)
        _, z, a, start = fixed._sweep(w, far, pull)
        points = jnp.concatenate([z[None], a])
        normals = jnp.concatenate([(start - z)[None] * (1 + pull), (w - a) / len(w)]) / (pull * t)
        rest, reach = _vector(v) - jnp.sum(normals, axis=0), jnp.sum(normals * points, axis=1)
        if last is None:  # only a rest of the size of rounding is harmless without a bounded member
            left = tree.norm(rest)
            bound = jnp.sum(reach) + jnp.where(left <= 1000 * eps * tree.norm(v), left * (size + tree.norm(z)), jnp.inf)
        else:
            own = fixed.members[last].conjugate(_point(rest + normals[last], x), x)
            bound = jnp.sum(reach.at[last].set(own))
        bound += 16 * eps * tree.norm(normals) * tree.norm(points)
        return jnp.where(jnp.isnan(bound), jnp.inf, bound)

    @property
    def bounded(self) -> bool:
        return self.convex

    @property
    def convex(self) -> bool:
        return all(member.convex for member in self.members)

    def _sweep(self, w: Array, x: PyTree, pull: Array) -> tuple[Array, Array, Array, Array]:
        """z − a, z, a, and the point whose projection z is."""
        first, *others = self.members
        a = jnp.stack([_vector(member.prox(_point(w[i], x), 1.0)) for i, member in enumerate(others)])
        start = (jnp.mean(2 * a - w, axis=0) + pull * _vector(x)) / (1 + pull)
        z = _vector(first.prox(_point(start, x), 1.0))
        return z - a, z, a, start

    def _solve(self, x: PyTree) -> tuple[Array, Array, Array, Array]:
        """In epochs, between which the pull is reset to make the normals about as long as z, however far x is."""
        target, eps = _vector(x), tree.eps(x)
        floor = 1e-14 * tree.norm(target) + jnp.finfo(target.dtype).tiny / eps  # for an answer of 0

        def epoch(state: Any) -> Any:
            w, pull, *_, count = state
            w, (_, z, a, _), error, steps = _accelerate(lambda w: self._sweep(w, x, pull), w, 4 * eps, _EPOCH)
            size, distance, normals = tree.norm(z) + floor, tree.norm(target - z), tree.norm(w - a) / pull
            balanced = jnp.clip(size / jnp.maximum(distance, normals / 2), pull / 1000, 1)
            # Once rounding has had time to show itself as the obstacle, the test allows for more of it.
            found = (error <= eps * jnp.minimum(16 + count // 50, 200) * size) & (balanced <= 10 * pull)
            # Normals that grow and cancel each other are the sign of an empty intersection.
            hopeless = ~(normals * eps <= distance + size)
            following = jnp.where(found | (balanced < 2 * pull) & (pull < 2 * balanced), pull, balanced)
            w = jnp.where(following == pull, w, a + (w - a) * (following / pull))
            return w, following, z, found, hopeless, count + jnp.maximum(steps, 10)

        no = jnp.array(False)
        state = jnp.tile(target, (len(self.members) - 1, 1)), jnp.ones((), target.dtype), target, no, no, jnp.int32(0)
        return jax.lax.while_loop(lambda s: ~s[3] & ~s[4] & (s[5] < _MAX_STEPS), epoch, state)[:4]


def _accelerate(sweep: Callable[[Array], Any], w: Array, tolerance: float, limit: int) -> Any:
    """Iterate w ← w + sweep(w)[0] by Anderson's method, taking a plain step wherever that raised the residual.

    Returns w, its sweep, the norm of its residual, and the number of sweeps.
    """

    def iterate(state: Any) -> Any:
        w, swept, error, count, trial, changes, moves = state
        tried = sweep(trial)
        trial_error = tree.norm(tried[0])
        change = (tried[0] - swept[0]).ravel()
        length = tree.norm(change)
        useful = (count > 0) & (length > 4 * tree.eps(w) * tree.norm(trial))
        scale, slot = jnp.where(useful, 1 / length, 0), count % _MEMORY
        changes = changes.at[slot].set(scale * change)
        moves = moves.at[slot].set(scale * ((trial - w).ravel() + change))
        accept = (count == 0) | (trial_error <= error) | jnp.all(trial == w + swept[0])
        w, swept, error = tree.where(accept, (trial, tried, trial_error), (w, swept, error))
        gram = matmul(changes, changes.T) + 10 * tree.eps(w) * jnp.eye(_MEMORY, dtype=w.dtype)
        leap = matmul(jnp.linalg.solve(gram, matmul(changes, swept[0].ravel())), moves).reshape(w.shape)
        leap *= jnp.fmin(1, 10 * tree.norm(w) / tree.norm(leap))
        trial = w + swept[0] - jnp.where(accept & jnp.all(jnp.isfinite(leap)), leap, 0)
        return w, swept, error, count + 1, trial, changes, moves

    def unfinished(state: Any) -> Array:
        w, _, error, count, *_ = state
        return (count == 0) | (error > tolerance * tree.norm(w)) & (count < limit)

    swept, history = tree.zeros_like(jax.eval_shape(sweep, w)), jnp.zeros((_MEMORY, w.size), w.dtype)
    state = w, swept, jnp.zeros((), w.dtype), jnp.int32(0), w, history, history
    return jax.lax.while_loop(unfinished, iterate, state)[:4]


def _solve_tangent(linear: Callable[[Array], Array], b: Array) -> Array:
    """The linearised iteration contracts as the iteration does, and so does its transpose."""

    def solve(apply: Callable[[Array], Array], b: Array) -> Array:
        eps = tree.eps(b)
        w, _, error, _ = _accelerate(lambda w: (apply(w) - b,), jnp.zeros_like(b), 16 * eps, _MAX_STEPS // 10)
        return numerics.nan_unless(error <= eps**0.5 * tree.norm(b), w)

    return jax.lax.custom_linear_solve(linear, b, solve, solve)


def _vector(x: PyTree) -> Array:
    return flat.Layout.of(x).ravel(jax.tree.map(layout.gather, x))


def _point(vector: Array, like: PyTree) -> PyTree:
    return jax.tree.map(layout.scatter, tree.cast_like(flat.Layout.of(like).unravel(vector), like), like)

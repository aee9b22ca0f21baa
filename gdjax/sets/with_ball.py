"""An l2 ball intersected with any convex set K, exactly.

With a multiplier λ on the ball, the nearest point is the projection on K of center + (x − center)/(1 + λ·step).
Its distance from the centre falls as λ grows, so one scalar root decides.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics
from gdjax.sets.base import BuiltIn
from gdjax.sets.box import Box
from gdjax.sets.l2_ball import L2Ball
from gdjax.sets.simplex import L1Ball

_MAX_TRIALS = 200


class WithBall(BuiltIn):
    ball: L2Ball
    other: Any

    bounded = True

    def nearest(self, x: PyTree, step: PyTree | None) -> PyTree:
        given = self, x, None if step is None else numerics.centred(step)
        level, active, found = _search(jax.lax.stop_gradient(given))
        level = numerics.as_root(_excess, level, given)
        return numerics.nan_unless(found, _trial(jnp.where(active, level, jax.lax.stop_gradient(level)), given)[1])

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        """v is split into a normal of K, found by projecting x + t·v, and a rest that the ball answers for."""
        v, x = tree.widen((v, x))
        reach = jnp.where(jnp.isfinite(self.ball.radius), self.ball.radius, 0) + tree.norm(x)
        t = numerics.probe_length(v, 100 * reach)
        given = jax.lax.stop_gradient((self, tree.add_scaled(x, t, v), None))
        level = _search(given)[0]
        pulled, u = _trial(level, given)
        normal = tree.scale((1 + jnp.exp(level)) / t, tree.sub(pulled, u))
        split = tree.dot(normal, u) + self.ball.support(tree.sub(v, normal))
        split += 8 * tree.eps(x) * (tree.norm(v) + tree.norm(normal)) * reach
        whole = (
            jnp.fmin(self.ball.support(v), self.other.conjugate(v, x)) if self.other.bounded else self.ball.support(v)
        )
        return jnp.fmin(split, whole)

    @property
    def takes_l1(self) -> bool:  # type: ignore[override]
        return self.ball.takes_l1 and isinstance(self.other, Box | L1Ball)

    @property
    def weighted(self) -> bool:  # type: ignore[override]
        return getattr(self.other, "weighted", False)


def _center(given: PyTree) -> PyTree:
    return layout.fit("center", given[0].ball.center, given[1], 0.0)


def _trial(level: Array, given: PyTree) -> tuple[PyTree, PyTree]:
    """The point pulled towards the centre by λ = exp(level), and its projection on K."""
    both, x, step = given
    rates = jax.tree.map(
        lambda s: jnp.exp(jnp.log(s) + level.astype(s.dtype)), layout.steps(step if step is not None else 1.0, x)
    )
    factors = jax.tree.map(lambda r: numerics.quotient(jnp.ones_like(r), 1 + jnp.minimum(r, _huge(r))), rates)
    pulled = jax.tree.map(lambda v, c, f: jnp.where(level == -jnp.inf, v, c + (v - c) * f), x, _center(given), factors)
    return pulled, both.other.prox(pulled, 1.0 if step is None else jax.tree.map(jnp.multiply, step, factors))


def _huge(a: Array) -> float:
    return float(jnp.finfo(a.dtype).max) ** 0.95


def _excess(level: Array, given: PyTree) -> Array:
    return tree.norm(tree.sub(_trial(level, given)[1], _center(given))) - given[0].ball.radius


def _search(given: PyTree) -> tuple[Array, Array, Array]:
    """log λ, whether λ > 0, and whether the root was found: by doubling out to a bracket, then the Illinois rule."""
    both, x, step = given
    dtype, eps, center = tree.real_dtype(x), tree.eps(x), _center(given)
    radius = jnp.asarray(both.ball.radius, dtype)
    far = tree.norm(tree.sub(x, center))
    tolerance = 4 * eps * (radius + tree.norm(center)) + jnp.where(radius == 0, eps**3 * far, 0)
    guess = jnp.clip(jnp.nan_to_num(jnp.log(jnp.abs(far / radius - 1)), nan=0), -8, 60)
    edge = jnp.log(jnp.asarray(_huge(radius), dtype))

    def trial(state: Any) -> Any:
        level, (low, above), (high, below), last, _, _, count = state
        excess = _excess(level, given)
        over = excess > 0
        value = excess / (jnp.abs(excess + radius) + radius)  # bounded, so that secants do not crawl
        above = jnp.where(over, value, jnp.where(last < 0, above / 2, above))
        below = jnp.where(over, jnp.where(last > 0, below / 2, below), value)
        low, high = jnp.where(over, level, low), jnp.where(over, high, level)
        stride = 2 ** jnp.minimum(count - 2, 10).astype(dtype)
        between = jnp.where(count % 6 == 5, (low + high) / 2, low + (high - low) * above / (above - below))
        outward = jnp.where(jnp.isinf(high), jnp.minimum(low + stride, edge), high - stride)
        following = jnp.where(count == 0, guess, jnp.where(jnp.isinf(high - low), outward, between))
        closed = jnp.isfinite(high - low) & (high - low <= eps * (1 + 2 * jnp.abs(high)))
        found = jnp.where(count == 0, excess <= tolerance, (jnp.abs(excess) <= tolerance) | closed)
        done = found | jnp.isnan(excess) | over & (level >= edge)
        level = jnp.where(done, jnp.where(closed, high, level), following)
        return level, (low, above), (high, below), jnp.sign(excess), done, found, count + 1

    inf, no = jnp.array(jnp.inf, dtype), jnp.array(False)
    state = -inf, (-inf, inf), (inf, -inf), jnp.zeros_like(inf), no, no, jnp.int32(0)
    level, *_, found, _ = jax.lax.while_loop(lambda s: ~s[4] & (s[6] < _MAX_TRIALS), trial, state)
    return level, level > -inf, found & (radius >= 0)

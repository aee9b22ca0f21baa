"""Values of f near a point, along ways on which its quadratic model is blind."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.noise import noise as random
from gdjax._core.problem import Point, Problem

_ROUND = 24
"""The most points in a round: both sides at twelve scales."""
_PLAIN, _GUIDED, _RANDOM, _DONE = range(4)


class Probe(NamedTuple):
    x: Array
    """The lowest point seen."""
    value: Array
    rose: Array
    """Whether a higher value was seen: on each side along `way`, and in a later round."""
    curves_down: Array
    """Whether f curves down along a longest move, and does not rise."""
    evals: Array
    position: Array
    """In the sequence of points, some of which are skipped."""
    guide: Array
    """For each entry with no curvature at the point, the side on which f was seen to bend down, or 0."""
    parabolic: Array
    """Whether f has behaved as a parabola at this scale."""
    level: Array
    """Whether it has stayed within rounding at this scale."""

    @property
    def enclosed(self) -> Array:
        """Whether f rises around the point, and not on one side only."""
        return (self.rose[0] == self.rose[1]) & jnp.any(self.rose)


def look(
    problem: Problem, point: Point, way: Array, straight: Array, noise: Array, wanted: Array, saddle: Array
) -> Probe:
    """The lowest of the points x ± way/4ᵏ, then along the `straight` entries that fell, then with random weights.

    A round ends at the scale where f is level or a parabola, since smaller ones have nothing more to show.
    """

    def evaluate(seen: Probe) -> Probe:
        i = seen.position
        kind, side = i // _ROUND, i % 2
        t = (1 - 2 * side) * jnp.exp2(-2 * (i % _ROUND // 2).astype(way.dtype))
        along = way * jnp.where(kind == _PLAIN, 1, random(way.size, way.dtype, i // 2))
        along = jnp.where(kind == _GUIDED, seen.guide.astype(way.dtype) * way, along)
        new = problem.evaluate(problem.term.project(point.x + t * along))
        value, move = problem.total(new), new.x - point.x
        rise, bend = value - point.value, tree.inner(move, new.grad - point.grad)
        falls = straight & (move * (new.grad - point.grad) < 0) & (kind == _PLAIN)
        guide = jnp.where(falls, jnp.sign(t).astype("int8"), seen.guide)

        foreseen = tree.inner(move, point.grad) + bend / 2 + problem.term.value(new.x) - problem.term.value(point.x)
        parabolic = (seen.parabolic | (side == 0)) & (bend > 0) & (abs(rise - foreseen) <= bend / 8 + noise) & ~saddle
        level = (seen.level | (side == 0)) & (abs(rise) + abs(bend) / 8 <= noise)
        following = jnp.where(jnp.any(guide != 0) & (kind == _PLAIN), _GUIDED, jnp.where(parabolic, _DONE, _RANDOM))
        over = (side == 1) & (parabolic | level | (i % _ROUND == _ROUND - 1))
        lower = jnp.isfinite(value) & (value < seen.value)
        return Probe(
            x=jnp.where(lower, new.x, seen.x),
            value=jnp.where(lower, value, seen.value),
            rose=seen.rose | ((jnp.arange(3) == jnp.where(kind == _PLAIN, side, 2)) & ~(rise <= noise)),
            curves_down=seen.curves_down | ((i < 2) & (rise <= noise) & (bend < 0)),
            evals=seen.evals + 1,
            position=jnp.where(over, jnp.maximum(following, kind + 1) * _ROUND, i + 1).astype("int32"),
            guide=guide,
            parabolic=parabolic,
            level=level,
        )

    no, count = jnp.array(False), jnp.int32(0)
    start = Probe(point.x, point.value, jnp.zeros(3, bool), no, count, count, jnp.zeros_like(way, "int8"), no, no)
    return jax.lax.while_loop(lambda seen: wanted & (seen.position < _DONE * _ROUND), evaluate, start)

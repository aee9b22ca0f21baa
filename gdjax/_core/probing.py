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
_AXIS, _PLAIN, _GUIDED, _RANDOM, _VALLEY, _DONE = range(6)
_DESCENT = 6
"""The points on each side in the search for a valley."""


class Ways(NamedTuple):
    """Where to look."""

    axis: Array
    """A direction of hardly any curvature."""
    along_axis: Array
    way: Array
    """The way down from a saddle, or a move of each entry in which f is flat."""
    along_way: Array
    straight: Array
    """The entries with no curvature at all."""
    steps: Array
    """A step size for each entry."""
    clear: Array
    """A rise that is far more than rounding, the model or `tol` allow."""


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
    wall: Array
    """The position of the nearest point that was clearly higher, though not as on a parabola, or −1."""
    lower: Array
    """A gradient step from the last point."""

    @property
    def enclosed(self) -> Array:
        """Whether f rises around the point, and not on one side only."""
        return (self.rose[0] == self.rose[1]) & jnp.any(self.rose)


def look(problem: Problem, point: Point, ways: Ways, noise: Array, saddle: Array) -> Probe:
    """The lowest of the points x ± v/4ᵏ, in rounds. v is the axis, the way, its entries that fell, or a random mix.

    A round ends at the scale where f is level or a parabola, since smaller ones have nothing more to show.
    Where f rose as a higher power, the line may have left a curved valley. The last round descends from it.
    """
    way, after_axis = ways.way, jnp.where(ways.along_way, _PLAIN, _VALLEY)

    def evaluate(seen: Probe) -> Probe:
        i = seen.position
        kind, side, place = i // _ROUND, i % 2, i % _ROUND
        valley = kind == _VALLEY
        at = jnp.where(valley, seen.wall // 2 * 2 + place // _DESCENT, i)
        t = (1 - 2 * (at % 2)) * jnp.exp2(-2 * (at % _ROUND // 2).astype(way.dtype))
        weights = jnp.where(kind == _GUIDED, seen.guide.astype(way.dtype), random(way.size, way.dtype, i // 2))
        along = jnp.where(at // _ROUND == _AXIS, ways.axis, way * jnp.where(at // _ROUND == _PLAIN, 1, weights))
        x = jnp.where(valley & (place % _DESCENT > 0), seen.lower, point.x + t * along)
        new = problem.evaluate(problem.term.project(x))
        value, move = problem.total(new), new.x - point.x
        rise, bend = value - point.value, tree.inner(move, new.grad - point.grad)
        falls = ways.straight & (move * (new.grad - point.grad) < 0) & (kind == _PLAIN)
        guide = jnp.where(falls, jnp.sign(t).astype("int8"), seen.guide)

        foreseen = tree.inner(move, point.grad) + bend / 2 + problem.term.value(new.x) - problem.term.value(point.x)
        parabolic = (seen.parabolic | (side == 0)) & (bend > 0) & (abs(rise - foreseen) <= bend / 8 + noise) & ~saddle
        level = (seen.level | (side == 0)) & (abs(rise) + abs(bend) / 8 <= noise)
        higher = (kind <= _PLAIN) & (place < _ROUND // 2) & (rise > ways.clear) & (rise < 0.4 * bend) & ~saddle
        wall = jnp.where(higher, i, seen.wall)
        following = jnp.where(jnp.any(guide != 0) & (kind == _PLAIN), _GUIDED, jnp.where(parabolic, _VALLEY, _RANDOM))
        following = jnp.where(kind == _AXIS, after_axis, jnp.maximum(following, kind + 1))
        following += (following == _VALLEY) & ((wall < 0) | (seen.value < point.value - ways.clear) | problem.convex)
        over = jnp.where(valley, place == 2 * _DESCENT - 1, (side == 1) & (parabolic | level | (place == _ROUND - 1)))
        # Polyak's step, doubled: on a parabola it ends near the bottom, if that is about as low as the point.
        downhill = jnp.where(way == 0, ways.steps * (new.grad - point.grad), 0)
        share = 2 * tree.ratio(rise, tree.inner(downhill, new.grad - point.grad))
        lowest = jnp.isfinite(value) & (value < seen.value - valley * ways.clear / 64)
        return Probe(
            x=jnp.where(lowest, new.x, seen.x),
            value=jnp.where(lowest, value, seen.value),
            rose=seen.rose
            | ((jnp.arange(3) == jnp.where(kind == _PLAIN, side, 2)) & (kind != _AXIS) & ~valley & ~(rise <= noise)),
            curves_down=seen.curves_down | ((i // 2 == _PLAIN * _ROUND // 2) & (rise <= noise) & (bend < 0)),
            evals=seen.evals + 1,
            position=jnp.where(over, following * _ROUND, i + 1).astype("int32"),
            guide=guide,
            parabolic=parabolic,
            level=level,
            wall=wall,
            lower=new.x - jnp.maximum(share, 0) * downhill,
        )

    no, zero, guide = jnp.array(False), jnp.int32(0), jnp.zeros_like(way, "int8")
    first = zero + _ROUND * jnp.where(ways.along_axis, _AXIS, jnp.where(ways.along_way, _PLAIN, _DONE))
    start = Probe(point.x, point.value, jnp.zeros(3, bool), no, zero, first, guide, no, no, zero - 1, point.x)
    return jax.lax.while_loop(lambda seen: seen.position < _DONE * _ROUND, evaluate, start)

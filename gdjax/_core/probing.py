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
    kind: Array
    """Of the round."""
    place: Array
    """Of the next point in the round."""
    guide: Array
    """For each entry with no curvature at the point, the side on which f was seen to bend down, or 0."""
    parabolic: Array
    """Whether f has behaved as a parabola at this scale."""
    level: Array
    """Whether it has stayed within rounding at this scale."""
    bank: tuple[Array, Array]
    """The round and place of the nearest point that was clearly higher, though not as on a parabola, or −1."""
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

    def evaluate(seen: Probe) -> Probe:
        kind, place, side = seen.kind, seen.place, seen.place % 2
        new = problem.evaluate(problem.term.project(_trial(point.x, ways, seen)))
        value, move, change = problem.total(new), new.x - point.x, new.grad - point.grad
        rise, bend = value - point.value, tree.inner(move, change)
        foreseen = tree.inner(move, point.grad) + bend / 2 + problem.term.value(new.x) - problem.term.value(point.x)
        parabolic = (bend > 0) & (abs(rise - foreseen) <= bend / 8 + noise) & ~saddle
        lowest = jnp.isfinite(value) & (value < seen.value - (kind == _VALLEY) * ways.clear / 64)
        falls = ways.straight & (move * change < 0) & (kind == _PLAIN)
        rose = (kind != _AXIS) & (kind != _VALLEY) & ~(rise <= noise)
        bank = (kind <= _PLAIN) & (place < _ROUND // 2) & (rise > ways.clear) & (rise < 0.4 * bend) & ~saddle
        # Polyak's step, doubled: on a parabola it ends near the bottom, if that is about as low as the point.
        uphill = jnp.where(ways.way == 0, ways.steps * change, 0)
        share = jnp.maximum(2 * tree.ratio(rise, tree.inner(uphill, change)), 0)
        seen = seen._replace(
            x=jnp.where(lowest, new.x, seen.x),
            value=jnp.where(lowest, value, seen.value),
            rose=seen.rose | (rose & (jnp.arange(3) == jnp.where(kind == _PLAIN, side, 2))),
            curves_down=seen.curves_down | ((kind == _PLAIN) & (place < 2) & (rise <= noise) & (bend < 0)),
            evals=seen.evals + 1,
            guide=jnp.where(falls, (1 - 2 * side).astype("int8"), seen.guide),
            parabolic=(seen.parabolic | (side == 0)) & parabolic,
            level=(seen.level | (side == 0)) & (abs(rise) + abs(bend) / 8 <= noise),
            bank=tree.where(bank & (not problem.convex), (kind, place), seen.bank),
            lower=new.x - share * uphill,
        )
        return _following(ways, seen, seen.value < point.value - ways.clear)

    no, zero, guide = jnp.array(False), jnp.int32(0), jnp.zeros_like(point.x, "int8")
    kind = zero + jnp.where(ways.along_axis, _AXIS, jnp.where(ways.along_way, _PLAIN, _DONE))
    rose, bank = jnp.zeros(3, bool), (zero - 1, zero)
    start = Probe(point.x, point.value, rose, no, zero, kind, zero, guide, no, no, bank, point.x)
    return jax.lax.while_loop(lambda seen: seen.kind < _DONE, evaluate, start)


def _trial(x: Array, ways: Ways, seen: Probe) -> Array:
    """The next point. The last round returns to the bank of the valley, on each side, and descends."""
    valley, at_bank = seen.kind == _VALLEY, (seen.bank[0], seen.bank[1] // 2 * 2 + seen.place // _DESCENT)
    kind, place = tree.where(valley, at_bank, (seen.kind, seen.place))
    t = (1 - 2 * (place % 2)) * jnp.exp2(-2 * (place // 2).astype(x.dtype))
    mix = random(x.size, x.dtype, (kind * _ROUND + place) // 2)
    weights = jnp.where(kind == _GUIDED, seen.guide.astype(x.dtype), mix)
    along = jnp.where(kind == _AXIS, ways.axis, ways.way * jnp.where(kind == _PLAIN, 1, weights))
    return jnp.where(valley & (seen.place % _DESCENT > 0), seen.lower, x + t * along)


def _following(ways: Ways, seen: Probe, escaped: Array) -> Probe:
    """Move on: in this round, or to the start of the next that has something to show."""
    kind, place = seen.kind, seen.place
    settled = (place % 2 == 1) & (seen.parabolic | seen.level | (place == _ROUND - 1))
    over = jnp.where(kind == _VALLEY, place == 2 * _DESCENT - 1, settled)
    later = jnp.where(jnp.any(seen.guide != 0) & (kind == _PLAIN), _GUIDED, jnp.where(seen.parabolic, _VALLEY, _RANDOM))
    later = jnp.where(kind == _AXIS, jnp.where(ways.along_way, _PLAIN, _VALLEY), jnp.maximum(later, kind + 1))
    later += (later == _VALLEY) & ((seen.bank[0] < 0) | escaped)
    return seen._replace(kind=jnp.where(over, later, kind).astype("int32"), place=jnp.where(over, 0, place + 1))

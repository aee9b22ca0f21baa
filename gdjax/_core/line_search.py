"""A line search written as state, so that a method evaluates f at one place, once a pass.

It seeks the weak Wolfe conditions, which suit kinks too (Lewis and Overton, 2013). Where values differ by rounding
only, it integrates slopes in their place (Hager and Zhang, 2005).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.problem import Point, Problem

_DECREASE = 1e-4
_FLATTENING = 0.9
_MOST_TRIALS = 50


class Line(NamedTuple):
    """The points x + t·direction. With a set or a penalty, t stops at 1."""

    direction: Array
    slope: Array
    """The derivative of f + h at t = 0, or an upper bound on it."""
    allowance: Array
    """How far the value may rise. It is 0 for a method that descends at every step."""
    target: Array | None = None
    """The point at t = 1 as the prox gave it, with exact zeros and bounds."""

    @classmethod
    def along(cls, point: Point, direction: Array) -> "Line":
        slope = tree.inner(point.grad, direction)
        return cls(direction, slope, jnp.zeros_like(slope))

    @classmethod
    def to(cls, problem: Problem, point: Point, target: Array, slope: Array) -> "Line":
        return cls(target - point.x, slope, jnp.zeros_like(slope), None if problem.free else target)

    @classmethod
    def downhill(cls, problem: Problem, point: Point, steps: Array) -> "Line":
        """To the proximal gradient point, with a step size for each entry."""
        if problem.free:
            return cls.along(point, -steps * point.grad)
        target = problem.term.prox(point.x - steps * point.grad, steps)
        # The slope itself is a difference of large terms on the boundary. This bound on it is not.
        return cls.to(problem, point, target, -tree.inner((target - point.x) / steps, target - point.x))

    def at(self, problem: Problem, x: Array, t: Array) -> Array:
        between = x + t * self.direction
        if self.target is None:
            return between
        return jnp.where(t == 1, self.target, between if problem.term.convex else problem.term.project(between))


class Search(NamedTuple):
    """The next t to try, between the longest that was too short and the shortest that was too long."""

    t: Array
    low: Array
    high: Array
    trials: Array
    walled: Array
    """Whether `high` is outside the domain of f, and not just on the boundary of the set."""

    @classmethod
    def begin(cls, like: Array) -> "Search":
        zero = jnp.zeros_like(like)
        return cls(zero + 1, zero, zero + jnp.inf, zero, jnp.array(False))


class Outcome(NamedTuple):
    accepted: Array
    failed: Array
    poor: Array
    """Whether the step was taken for want of a good one."""
    change: Array
    """In value, from slopes if the values cannot tell."""
    search: Search


def judge(
    line: Line, search: Search, rise: Array, bend: Array, noise: Array, moved: Array, grow: Array, kinks: bool
) -> Outcome:
    """Accept the trial at `search.t`, choose the next, or give up.

    Args:
        rise: the value at the trial, less the value at t = 0.
        bend: the same for the slope.
        noise: the rounding error of a value.
        moved: whether the trial differs from x.
        grow: whether a step that leaves the slope as steep as it was should be made longer.
        kinks: whether f may have kinks, and the method can learn from a step that gains nothing.
    """
    t, low, high, trials, walled = search
    finite = jnp.isfinite(rise) & jnp.isfinite(bend)
    change = jnp.where(abs(rise) <= noise, t * (line.slope + bend / 2), rise)
    lower = finite & (change <= line.allowance + _DECREASE * t * line.slope)
    # Near a barrier the slope flattens only at the very edge, from which there is no quick way back.
    room = jnp.where(walled, high > 4 * t, line.target is None)
    short = lower & grow & room & (bend < (_FLATTENING - 1) * line.slope) & (t > low)
    low, high = jnp.where(short, t, low), jnp.where(lower, high, t)

    # Interpolate, within limits that widen with each trial: a first guess may be in the wrong units.
    reach = 4 * jnp.exp2(trials)
    longer = t * jnp.clip(jnp.where(bend > 0, -line.slope / bend, reach), 2, reach)
    parabola = jnp.where(finite, -line.slope * t / (2 * (change - line.slope * t)), 0)
    shorter = t * jnp.fmin(jnp.fmax(parabola, 2 / reach**2), 0.5)
    between = jnp.where(high > 4 * low, jnp.sqrt(low) * jnp.sqrt(high), (low + high) / 2)
    following = jnp.where(low == 0, shorter, jnp.where(high == jnp.inf, longer, between))

    # Out of trials or of room, fall back on the longest step that descended, if the values agree that it did.
    spent = (trials >= _MOST_TRIALS) | (following <= low) | (following >= high)
    done = lower & ~short & ((t != search.low) | (rise < 0))
    # On a kink, no step may descend. One just across it costs nothing, and shows the method where the kink runs.
    null = (trials >= 2) & (abs(rise) <= noise) & kinks
    done |= null & (bend > -line.slope)
    failed = ~done & ((t == search.low) | (spent & (low == 0))) | (~moved & (done | (high < jnp.inf)))
    walled = jnp.where(lower, walled, ~finite & ((line.target is None) | (t < 1)))
    search = Search(jnp.where(spent, low, following), low, high, trials + 1, walled)
    return Outcome(done & moved, failed, null | (trials >= _MOST_TRIALS), change, search)

"""The exact line search of the polyhedral projection."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree

_MAX_TRIALS = 200


def search(
    z: Array, lower: Array, upper: Array, normal: Array, move: Array, gain: Array, guess: Array, limit: Array
) -> tuple[Array, Array]:
    """The t ≤ limit at which gain + normal·(clip(z − t·move) − clip(z)) falls to 0, and what is left of it at t = ∞.

    The function is piecewise linear: each entry waits until it enters its bounds, crosses them, and stops. Newton's
    method alone can cycle on it, so it is kept in a bracket. If there is no root, t is the last breakpoint.
    """
    eps, u = tree.eps(z), jnp.clip(z, lower, upper)
    room = jnp.where(move > 0, u - lower, jnp.where(move < 0, upper - u, 0))
    speed, pull, moves = jnp.where(room > 0, jnp.abs(move), 1), jnp.abs(normal), room > 0
    entry = jnp.abs(z - u) / speed
    capacity = jnp.where(moves, pull * room, 0)
    left = gain - jnp.sum(capacity)

    # An entry with room for all of the gain bounds t alone. Failing one, all have stopped by the last exit.
    finish = entry + jnp.minimum(room, gain / jnp.where(moves, pull, 1)) / speed
    alone = jnp.min(jnp.where(capacity >= gain, finish, jnp.inf))
    last = jnp.minimum(alone, jnp.max(jnp.where(moves, finish, 0))) * (1 + 2 * eps)
    high = jnp.where((left > 0) & (limit < jnp.inf), limit, jnp.minimum(last, limit))
    low = jnp.min(jnp.where(moves, entry, jnp.inf)) + gain / jnp.sum(jnp.where(moves, pull * speed, 0))
    low = jnp.clip(low, jnp.finfo(z.dtype).tiny, high)

    def trial(state: Any) -> Any:
        t, low, high, _, count = state
        travel = (t - entry) * speed
        value = gain - jnp.sum(pull * jnp.clip(travel, 0, room))
        slope = jnp.sum(jnp.where((travel >= 0) & (travel < room), pull * speed, 0))
        low, high = jnp.where(value > 0, t, low), jnp.where(value > 0, high, t)
        newton = t + value / slope
        found = (jnp.abs(value) <= 16 * eps * gain) | (jnp.abs(newton - t) <= eps * t)
        middle = jnp.where(high > 4 * low, jnp.sqrt(low) * jnp.sqrt(high), low + (high - low) / 2)
        trust = (newton > low) & (newton < high) & ((count < 12) | (count % 2 == 0))
        closed = ~(high - low > 2 * eps * high)
        following = jnp.where(trust, newton, jnp.where(found, t, jnp.where(closed, high, middle)))
        return following, low, high, ~(found | closed), count + 1

    start = jnp.where(high == limit, high, jnp.clip(guess, low, high))
    state = jnp.where(left > 0, high, start), low * (1 - 2 * eps), high, left <= 0, jnp.int32(0)
    return jax.lax.while_loop(lambda s: s[3] & (s[4] < _MAX_TRIALS), trial, state)[0], left

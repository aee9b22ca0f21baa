"""Projection on {u : lower ≤ u ≤ upper, rows·u ≤ limits}, some rows being equalities.

For multipliers λ the nearest point of the box is u = clip(z), z = x − step·rowsᵀλ. The dual is concave and piecewise
quadratic in λ, with gradient rows·u − limits. Each iteration takes a Newton step on the rows that hold a multiplier
and on the most violated one, with an exact line search, in which any number of entries may reach or leave their bounds.
Where these rows are dependent the dual is linear, and the step follows that line instead (as in Goldfarb–Idnani);
if it has no end, the set is empty. z is updated and never recomputed, so that later steps repair the rounding of
earlier ones, and u satisfies the rows to its own precision however far away x was.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import Node, static
from gdjax._core.tree import matmul
from gdjax.sets import box, numerics
from gdjax.sets.basis import Basis
from gdjax.sets.dual_search import search

_FEW_ROWS = 8  # up to here a basis is rebuilt sooner than the code to update it compiles


class _State(Node):
    z: Array
    multipliers: Array
    basis: Basis
    free: Array
    """The entries within their bounds when the basis was built."""
    residual: Array
    tolerance: Array
    excused: Array
    """For each row that others imply, the residual that their rounding accounts for."""
    interrupted: Array
    """Whether the last step stopped short of meeting the held rows, so that no other should join them yet."""
    stalls: Array
    count: Array
    solved: Array
    empty: Array


class Polytope(Node):
    """The constraints on one vector. The set need not be bounded."""

    lower: Array
    upper: Array
    rows: Array
    limits: Array
    equal: tuple[bool, ...] = static()

    def nearest(self, x: Array, step: Array | None) -> Array:
        scaled, metric = self._normalised(), None if step is None else numerics.centred(step)
        fixed, point, weights = jax.lax.stop_gradient((scaled, x, metric))
        state = _solve(fixed, point, weights)
        free = fixed.is_free(state.z)
        basis, *_ = _span(fixed, Basis.empty(fixed.rows), free, weights, fixed.holds(state.multipliers))

        # On the face that was found, the answer is the projection on an affine set.
        rows = numerics.with_derivative(basis.vectors, matmul(basis.mixes, scaled.rows))
        start = jnp.where(free, x, jnp.where(state.z > fixed.upper, self.upper, self.lower))
        moves = jnp.where(free, rows if metric is None else rows * metric, 0)
        excess = matmul(rows, start) - matmul(basis.mixes, jnp.where(basis.members, scaled.limits, 0))
        formula = start - matmul(matmul(_inverse_at_identity(matmul(moves, rows.T)), excess), moves)
        nearest = numerics.with_derivative(jnp.clip(state.z, fixed.lower, fixed.upper), formula)
        return numerics.nan_unless(state.solved, nearest)

    def support(self, v: Array) -> Array:
        """The linear program, by weak duality. Its multipliers are those of projecting a point far along v."""
        if not self.equal:
            return jnp.sum(box.support(v, self.lower, self.upper))
        p, v, eps = *jax.lax.stop_gradient((self._normalised(), v)), tree.eps(v)
        numbers = [jnp.where(jnp.isfinite(a), a, 0) for a in (p.lower, p.upper, p.limits)]
        size, largest = tree.max_abs(numbers), tree.max_abs(v)
        far, unit = jnp.where(size > 0, size, 1) / eps**1.25, jnp.where(largest > 0, largest, 1)
        state = _solve(p, v / unit * far, None)
        y, u = jnp.where(largest > 0, state.multipliers / far * unit, 0), jnp.clip(state.z, p.lower, p.upper)
        rest, terms = v - matmul(y, p.rows), jnp.abs(v) + matmul(jnp.abs(y), jnp.abs(p.rows))
        # What is left of v by rounding alone does not make an entry without bounds unbounded.
        gains = box.support(rest, p.lower, p.upper)
        noise = state.solved & (jnp.abs(rest) <= (16 + jnp.sqrt(state.count)) * eps * jnp.max(terms))
        gains = jnp.where(noise & jnp.isinf(gains), rest * u + jnp.abs(rest) * jnp.max(jnp.abs(u)), gains)
        paid = numerics.times(y, p.limits)
        bound = jnp.sum(gains) + jnp.sum(paid) + 2 * eps * (jnp.sum(jnp.abs(paid)) + tree.abs_dot(terms, u))
        return jnp.where(jnp.isnan(bound), jnp.inf, bound).astype(v.dtype)

    def is_free(self, z: Array) -> Array:
        return (z >= self.lower) & (z <= self.upper) & (self.lower < self.upper)

    def holds(self, multipliers: Array) -> Array:
        """The rows that are to hold with equality."""
        return jnp.array(self.equal) | (multipliers > 0)

    def _normalised(self) -> "Polytope":
        size = jax.lax.stop_gradient(jnp.max(jnp.abs(self.rows), axis=1))
        size = jnp.where(size > 0, size, 1)
        return self.replace(rows=self.rows / size[:, None], limits=self.limits / size)


def _solve(p: Polytope, x: Array, step: Array | None) -> _State:
    (m, n), eps, equal = p.rows.shape, tree.eps(x), jnp.array(p.equal)
    limit = 500 + 50 * m + 200 * min(m, n)
    floor = eps**3 * jnp.abs(x) + jnp.finfo(x.dtype).tiny / eps  # ends the approach to a vertex at 0

    def measure(state: _State, moved: Array) -> _State:
        """The residuals, and the rounding that they may be put down to, which is eased if they will not fall."""
        u = jnp.clip(state.z, p.lower, p.upper)
        late = jnp.minimum(state.count // (limit // 40) - 4, 8)  # at a vertex where far too many rows meet
        ease = 2 ** jnp.maximum(jnp.minimum(state.stalls // 2, 6), late).astype(x.dtype)
        blur = jnp.minimum(jnp.where(state.stalls > 16, jnp.inf, moved), jnp.max(jnp.abs(u))) / 4
        scale = jnp.sum(jnp.abs(p.rows) * (eps * jnp.maximum(jnp.abs(u), blur) + floor), axis=1)
        tolerance = 2 * ease * (scale + eps * jnp.where(jnp.isinf(p.limits), 0, jnp.abs(p.limits)))
        residual = jnp.sum(p.rows * u, axis=1) - p.limits
        error = jnp.where(p.holds(state.multipliers), jnp.abs(residual), residual)
        solved = jnp.all(error <= jnp.maximum(tolerance, state.excused))
        empty = state.empty | ~jnp.all(error < jnp.inf) | ~jnp.all((p.lower <= p.upper) & jnp.isfinite(state.z))
        residual = jnp.where(jnp.isinf(residual), 0, residual)
        return state.replace(residual=residual, tolerance=tolerance, solved=solved & ~empty, empty=empty)

    def iterate(state: _State) -> _State:
        tolerance, u = state.tolerance, jnp.clip(state.z, p.lower, p.upper)
        state, (normal, direction, gain), full, excused = _direction(p, state, step)
        move = normal if step is None else step * normal
        room = jnp.where(~equal & (direction < 0), state.multipliers / -direction, jnp.inf)
        t, left = search(state.z, p.lower, p.upper, normal, move, gain, full, jnp.min(room))
        t = jnp.where(gain > 0, t, 0)
        z = state.z - t * move
        z = jnp.where(jnp.abs(z - u) <= 8 * eps * jnp.abs(t * move), u, z)  # from afar, land on the bound
        multipliers = state.multipliers + t * direction
        multipliers = jnp.where(equal, multipliers, jnp.where(room <= t, 0, jnp.maximum(multipliers, 0)))
        following = jnp.clip(z, p.lower, p.upper)
        margin = 16 * (tree.abs_dot(direction, tolerance) + eps * (gain + tree.abs_dot(normal, following)))
        stalled = jnp.max(jnp.abs(following - u)) <= 64 * eps * jnp.max(jnp.abs(u))
        excused = jnp.minimum(excused, 128 * tolerance + 128 * eps * jnp.max(jnp.abs(u)))
        excused = jnp.where(stalled, jnp.maximum(excused, state.excused), 0)
        state = state.replace(
            z=z,
            multipliers=multipliers,
            excused=excused,
            interrupted=state.interrupted | (t >= jnp.min(room)),
            stalls=jnp.where(stalled, state.stalls + 1, 0),
            count=state.count + 1,
            empty=(left > margin) & jnp.isinf(jnp.min(room)),
        )
        return measure(state, jnp.abs(following - u))

    zeros, none, no = jnp.zeros(m, x.dtype), jnp.int32(0), jnp.array(False)
    state = _State(x, zeros, Basis.empty(p.rows), jnp.zeros(n, bool), zeros, zeros, zeros, no, none, none, no, no)
    return jax.lax.while_loop(
        lambda s: ~s.solved & ~s.empty & (s.count < limit), iterate, measure(state, jnp.zeros_like(x))
    )


def _direction(p: Polytope, state: _State, step: Array | None) -> tuple[_State, Any, Array, Array]:
    """The state with a new basis; an ascent as (rowsᵀd, d, slope); its Newton length; the residuals excused."""
    residual, tolerance, held = state.residual, state.tolerance, p.holds(state.multipliers)
    free, squares = p.is_free(state.z), p.rows**2 * (1 if step is None else step)
    if len(held) == 1:  # the line search alone solves it
        sign, gain = jnp.sign(residual), jnp.abs(residual[0])
        return state, (sign * p.rows[0], sign, gain), gain / jnp.sum(jnp.where(free, squares[0], 0)), state.excused

    allowed = jnp.maximum(tolerance, state.excused)
    settled = ~state.interrupted | jnp.all(~held | (jnp.abs(residual) <= allowed))
    violated = settled & ~held & (residual > allowed)
    distances = jnp.where(violated, residual / jnp.sqrt(jnp.sum(squares, axis=1)), -1)
    worst = violated & (jnp.arange(len(held)) == jnp.argmax(distances))
    basis = _reuse(p, state.basis, held, jnp.all(free == state.free))
    basis, line, excused = _span(p, basis, free, step, held, (worst, residual, tolerance))

    # A part of the step that only chases rounding, under light weights, would blind the search to the rest.
    parts = matmul(basis.mixes, residual)
    clear = jnp.abs(parts) > matmul(jnp.abs(basis.mixes), tolerance) / 4
    parts = jnp.where(clear | ~jnp.any(clear), parts, 0)
    # The worst row joins only if its multiplier would grow.
    parts = jnp.where((parts < 0) & jnp.any(worst & (basis.mixes != 0), axis=1), 0, parts)
    full = jnp.max(jnp.abs(parts))  # kept apart, lest its square overflow
    parts /= jnp.where(full > 0, full, 1)
    newton = matmul(parts, basis.vectors), matmul(parts, basis.mixes), full * jnp.sum(parts**2)
    state = state.replace(basis=basis, free=free, interrupted=line[2] > 0)
    return state, tree.where(line[2] > 0, line, newton), full, excused


def _reuse(p: Polytope, basis: Basis, held: Array, same_weights: Array) -> Basis:
    """What the last iteration's basis can offer to this one."""
    if len(held) <= _FEW_ROWS:
        return Basis.empty(p.rows)
    stale = basis.members & ~held
    choice = jnp.where(same_weights, jnp.minimum(jnp.sum(stale), 2), 2)
    branches = [lambda b: b, lambda b: b.without(jnp.argmax(stale)), lambda b: Basis.empty(p.rows)]
    return jax.lax.switch(choice, branches, basis)


def _span(
    p: Polytope, basis: Basis, free: Array, step: Array | None, held: Array, errors: Any = None
) -> tuple[Basis, tuple[Array, Array, Array], Array]:
    """Add the held rows to the basis, then the worst one. Stop at a dependent row that the others contradict.

    Returns the basis; that row's line of ascent, as (rowsᵀd, d, slope), or zeros; and the residuals excused.
    """
    m, n = p.rows.shape
    zeros = jnp.zeros(m, p.rows.dtype)
    worst, residual, tolerance = errors or (jnp.zeros(m, bool), zeros, zeros)
    weights = jnp.where(free, jnp.ones((), zeros.dtype) if step is None else step, 0)

    def add(state: Any) -> Any:
        basis, _, excused, waiting = state
        i = jnp.argmax(waiting * (1 + held))
        basis, dependent, vector, mix = basis.add(p.rows, i, weights, 2 if step is None else 3)
        slope, noise = jnp.sum(mix * residual), tree.abs_dot(mix, tolerance)
        ascends = dependent & (jnp.where(held[i], jnp.abs(slope), slope) > noise)
        sign, row = jnp.where(ascends, jnp.sign(slope), 0), jnp.arange(m) == i
        excused = jnp.where(row & dependent & ~ascends, 2 * noise, excused)
        return basis, (sign * vector, sign * mix, sign * slope), excused, waiting & ~row & ~ascends

    line = jnp.zeros(n, zeros.dtype), zeros, zeros[0]
    state = basis, line, zeros, (held | worst) & ~basis.members
    return jax.lax.while_loop(lambda s: jnp.any(s[3]), add, state)[:3]


@jax.custom_jvp
def _inverse_at_identity(a: Array) -> Array:
    """The inverse of a matrix whose value is the identity (or 0 in unused slots), for its derivatives."""
    return jnp.eye(len(a), dtype=a.dtype)


@_inverse_at_identity.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> Any:
    inverse = _inverse_at_identity(*primals)
    return inverse, -matmul(matmul(inverse, tangents[0]), inverse)

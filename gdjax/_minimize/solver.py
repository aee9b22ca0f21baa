"""The iteration of `minimize`: a method takes cheap steps, and now and then the curvature is measured.

That happens when the method comes to rest, since only curvature can tell a minimiser from a small step, and when
the steps since the last time have cost about as much. Either way the Newton step is taken next.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import line_search, loop, stopping, tree
from gdjax._core.line_search import Line, Search
from gdjax._core.node import Node, static
from gdjax._core.problem import Point, Problem
from gdjax._core.result import RUNNING, Status, first_status
from gdjax._minimize.state import Review, State
from gdjax.methods.base import Method, Move, first_step_size

_RESTING, _STUCK, _DUE = -2, -3, -4
"""Statuses that ask for the curvature: the next step is tiny, no step can be found, or it is time."""
_PATIENCE = 24
_TINY = 12
"""Up to this n the curvature is measured at the start too, so that not even the first step depends on units."""


class Strategy(Node):
    method: Method
    dense: bool = static()
    """Whether to form the Hessian."""
    gives_way: bool = static(default=False)
    """Whether to stall early among kinks, because a method for them follows."""
    budget: int = static(default=2**31 - 1)
    """The gradients and Hessian products after which to stall, because something stronger follows."""


class Minimizer(Node):
    """A strategy on a problem whose x is one real vector."""

    problem: Problem
    strategy: Strategy
    tol: Array
    max_steps: Array

    @property
    def method(self) -> Method:
        return self.strategy.method

    def start(self, x0: Array) -> tuple[Point, Array]:
        point, status = self.problem.start(x0)
        return point._replace(value=self.problem.total(point)), status

    def init(self, x0: Array) -> State:
        point, status = self.start(x0)
        step_size = first_step_size(point)
        line = Line.downhill(self.problem, point, jnp.full_like(x0, step_size))
        zero, count, no = jnp.zeros_like(point.value), jnp.int32(0), jnp.array(False)
        period, rest = jnp.int32(self._period(x0.size)), jnp.full_like(zero, self.tol * self.method.stride)
        due = count if x0.size <= _TINY and self.method.buys_curvature else period
        return State(
            step=count,
            status=status,
            evals=count + 1,
            point=point,
            start=point,
            best=None if self.method.monotone and not self.problem.traits.may_have_kinks else point,
            noise=zero,
            on_edge=no,
            line=line,
            search=Search.begin(zero),
            on_newton=no,
            trusted=no,
            poor_steps=count,
            memory=self.method.init(point, step_size),
            review=Review(
                point.value, zero + jnp.inf, count, period, due, rest, zero, zero - 1, count, stopping.Drift.at(point)
            ),
        )

    def _period(self, n: int) -> int:
        """The number of steps that cost about as much as a measurement of the curvature."""
        if not self.method.buys_curvature:
            return 200 + n
        if not self.strategy.dense:
            return 150
        return int(4 + 1.2 * min(self.problem.hessian_cost(n), n))

    def advance(self, state: State, count: int | Array) -> State:
        first = state.step

        def cycle(state: State) -> State:
            steps = jnp.minimum(count - (state.step - first), state.review.due - state.step)
            state = loop.until(self._trial, state, steps)
            due = (state.status == RUNNING) & (state.step >= state.review.due)
            state = state._replace(status=jnp.where(due, _DUE, state.status))
            if state.best is not None:  # The point to judge is the best, if that is clearly lower.
                noise = self._noise(state, tree.abs_dot(state.point.grad, state.x))
                back = (state.status < RUNNING) & (state.best.value < state.point.value - noise)
                state = state._replace(point=tree.where(back, state.best, state.point))
            # This runs at most once. Unlike `cond`, it is skipped under `vmap` when no lane needs it.
            return jax.lax.while_loop(lambda s: s.status < RUNNING, self._review, state)

        return loop.until(cycle, state, count)

    def _noise(self, state: State, terms: Array) -> Array:
        """The rounding error of a value. `terms` is Σ|xᵢ∇f(x)ᵢ|, by which the rounding of x reaches it."""
        return state.noise + 8 * self.problem.eps * (abs(state.point.value) + terms)

    def _trial(self, state: State) -> State:
        """Evaluate f once: at the next point of the line search."""
        problem, old, line, t = self.problem, state.point, state.line, state.search.t
        new = problem.evaluate(line.at(problem, old.x, t))
        new = new._replace(value=problem.total(new))
        s, y = new.x - old.x, new.grad - old.grad
        stride, length, terms = _sizes(s, new.x, old.grad * old.x)
        rise, bend, noise = new.value - old.value, tree.inner(y, line.direction), self._noise(state, terms)
        rise, runaway = self._discounted(state, new, rise, stride)
        grow = (self.method.monotone | state.on_newton) & ~runaway
        kinks = problem.traits.may_have_kinks and self.method.monotone
        outcome = line_search.judge(line, state.search, rise, bend, noise, stride > 0, grow, kinks)

        accepted = outcome.accepted
        point, step = tree.where(accepted, new, old), state.step + accepted
        memory, proposal = self.method.propose(state.memory, problem, point, Move(accepted, s, y, outcome.change, t))
        # A step this small proves nothing, but makes it worth the price of looking.
        short = stride <= jnp.maximum(state.review.rest, 8 * problem.eps) * length
        slight = jnp.where(short, self.tol * (state.start.value - point.value) + noise, problem.eps * noise)
        confirmed = (state.search.trials == 0) & state.on_newton & (abs(bend - state.review.bend) <= state.review.claim)
        poor_steps = state.poor_steps + (accepted & outcome.poor)
        stuck = outcome.failed | (accepted & ~(proposal.slope < 0)) | _toils(poor_steps, state.review.period, s.size)
        endings = [
            (confirmed, Status.CONVERGED),
            (accepted & runaway, Status.DIVERGED),
            (step >= self.max_steps, Status.MAX_STEPS),
            (stuck, _STUCK),
            (accepted & (-proposal.slope <= slight), _RESTING),
            # Only Newton steps keep clear of a barrier.
            (accepted & state.search.walled & (self.strategy.dense and self.method.buys_curvature), _DUE),
        ]
        # A small rise that the slopes at both ends are far from explaining is rounding error. A large one is a jump.
        unexplained = (state.search.trials > 0) & (rise > 8 * t * (abs(line.slope) + abs(bend)))
        rounded = unexplained & (rise < problem.eps**0.5 * (abs(old.value) + abs(state.start.value)))
        revealed = jnp.maximum(state.noise, jnp.where(rounded, 4 * rise, 0))
        on_edge = outcome.search.walled & ~accepted & (stride <= 64 * problem.eps * length)
        gained = accepted & (rise < -noise)
        best = state.best and tree.where(point.value < state.best.value, point, state.best)
        return state._replace(
            step=step,
            status=first_status(endings),
            evals=state.evals + 1,
            point=point,
            best=best,
            noise=jnp.where(gained, 0, revealed),
            on_edge=(state.on_edge | on_edge) & ~gained,
            line=tree.where(accepted, proposal, line),
            search=tree.where(accepted, Search.begin(t), outcome.search),
            on_newton=state.on_newton & ~accepted,
            trusted=jnp.where(state.on_newton, accepted & (state.search.trials <= 1), state.trusted),
            poor_steps=poor_steps,
            memory=memory,
        )

    def _discounted(self, state: State, new: Point, rise: Array, stride: Array) -> tuple[Array, Array]:
        """The rise to a trial, made huge if there would be no way back from it, and whether f has no lower bound."""
        old, traits, most = state.point, self.problem.traits, float(jnp.finfo(rise.dtype).max)
        huge, plunges = most**0.75, rise < -1e3 * abs(old.value)
        runaway = (new.value < -huge + jnp.minimum(1e3 * state.start.value, 0)) | ((stride > huge) & plunges)
        lost = (stride > huge) & ~runaway
        if traits.may_underflow and not traits.may_have_kinks:
            # A leap to where a slope underflows may have crossed a valley.
            leap = abs(new.x - old.x) > abs(old.x) + abs(state.start.x)
            lost |= jnp.any((new.grad == 0) & (old.grad != 0) & leap)
        return jnp.where(lost, most, rise), runaway

    def _review(self, state: State) -> State:
        """Measure the curvature, judge the point, and set out along the Newton step."""
        # Tied to the status, the measurement cannot be hoisted out of its loop, where it would run uncalled for.
        point, due = jax.lax.optimization_barrier((state.point, state.status == _DUE))
        problem, last = self.problem, state.review
        noise = self._noise(state, tree.abs_dot(point.grad, point.x))
        # A step taken in passing gets a share of the work so far. A verdict gets what it needs.
        effort = jnp.where(due, state.evals // 2, 100 + state.evals + last.products)
        effort = jnp.minimum(effort, 10 * point.x.size)
        found = stopping.examine(problem, point, state.start, noise, self.tol, effort, ~due, self.strategy.dense)
        newton = found.newton

        kinked = problem.traits.may_have_kinks & ~state.trusted
        gain = last.value - point.value
        crawling = self.strategy.gives_way & kinked & (gain < 0.01 * newton.decrement)
        slight = gain < 1e-5 * stopping.value_scale(point.value, state.start)
        crawling |= _toils(state.poor_steps, last.period, point.x.size) & slight
        progress = ((gain > noise) & ~crawling) | ((newton.decrement < last.decrement / 4) & ~newton.solution.saddle)
        idle = jnp.where(progress, 0, last.idle + jnp.where(due & ~crawling & ~found.faint, 1, 4))
        drift = last.drift.update(point, state.start)
        endless = drift.is_endless(found, problem.eps)
        # In a valley too flat for the dtype, luck may shorten a step. On the edge of a barrier, its curvature drowns
        # all other. A start may sit on a sharp bend that one real step would leave behind.
        blind = (endless | state.on_edge) & (newton.solution.weakest < 64 * problem.eps)
        close = found.close & ~blind & (state.evals > 1)
        spent = state.evals + last.products > self.strategy.budget
        # A decrement that grows may be the way out of a saddle. If nothing ever comes of it, it was rounding.
        steady = (newton.decrement <= 16 * last.decrement) | (idle >= _PATIENCE)
        endings = [
            (found.postponed, Status.MAX_STEPS),
            (close & jnp.all(newton.line.direction == 0), Status.CONVERGED),
            (found.faint & ~progress & ~endless & ~blind & steady, Status.CONVERGED),
            (found.plateau | (idle >= _PATIENCE) | (spent & ~close), Status.STALLED),
        ]

        # Away from a minimum the Hessian may be indefinite, and then the method's own line is the better one.
        descends = (newton.line.slope <= 0) & tree.all_finite(newton.line) & jnp.any(newton.line.direction != 0)
        # On a singular Hessian the search for a face can go astray. A line that just failed is not tried again.
        descends &= problem.free | ~(state.on_newton & (state.status == _STUCK)) | close | found.faint
        on_newton = descends & ~(due & newton.solution.saddle & problem.free & ~found.escaped)
        leaps = problem.free & jnp.where(on_newton, ~close & ~found.escaped, state.step == 0)
        own_line = due & self.method.monotone & (state.step > 0)
        otherwise = tree.where(own_line, state.line, Line.downhill(problem, point, newton.steps))
        line = tree.where(on_newton, newton.line, otherwise)
        use = (~kinked & (on_newton | ~due)) | ((last.idle < _PATIENCE // 2) & (idle >= _PATIENCE // 2))
        period = jnp.where(kinked, jnp.minimum(last.period, 2**28) * 2, self._period(point.x.size))
        claim = jnp.where(close, jnp.where(found.exact, jnp.inf, 0.4 * newton.decrement), -1)
        decrement = jnp.where(gain > noise, newton.decrement, jnp.fmin(newton.decrement, last.decrement))
        decrement = jnp.where(newton.solution.saddle, last.decrement, decrement)  # a shifted one says too little
        products, rest = last.products + found.products, jnp.where(due, last.rest, last.rest / 10)
        value = jnp.minimum(point.value, last.value)
        return state._replace(
            status=first_status(endings),
            point=point,
            line=line,
            search=Search.begin(noise)._replace(t=jnp.where(leaps, _first_try(line, point, state.start), 1)),
            on_newton=on_newton,
            poor_steps=jnp.zeros_like(state.poor_steps),
            memory=self.method.absorb(state.memory, newton, use),
            review=Review(
                value, decrement, idle, period, state.step + period, rest, newton.bend, claim, products, drift
            ),
        )

    def answer(self, state: State) -> Point:
        """The last point, unless the run failed and had seen a lower one."""
        if state.best is None:
            return state.point
        higher = (state.status != int(Status.CONVERGED)) & (state.point.value > state.best.value)
        return tree.where(higher, state.best, state.point)


def _toils(poor_steps: Array, period: Array, n: int) -> Array:
    """Whether the poor steps fill the time between measurements, or are more than it takes to learn n kinks."""
    return poor_steps >= jnp.minimum(period, 5 + 2 * min(n, 100))


def _sizes(s: Array, x: Array, terms: Array) -> tuple[Array, Array, Array]:
    """max|s|, max|x| and Σ|terms|, in one pass. Sizes are ordered as their bits are, and integers compare faster."""
    bits, real = jnp.zeros((), f"int{8 * x.dtype.itemsize}"), jnp.zeros((), x.dtype)

    def combine(a: Any, b: Any) -> tuple[Array, Array, Array]:
        return jnp.maximum(a[0], b[0]), jnp.maximum(a[1], b[1]), a[2] + b[2]

    sizes = abs(s).view(bits.dtype), abs(x).view(bits.dtype), abs(terms)
    stride, length, total = jax.lax.reduce(sizes, (bits, bits, real), combine, (0,))
    return stride.view(x.dtype), length.view(x.dtype), total


def _first_try(line: Line, point: Point, start: Point) -> Array:
    """The share of a Newton step that at most doubles any entry. Where f saturates, a leap may never come back."""
    own = abs(point.x) + abs(start.x)
    return 1 / jnp.max(jnp.where(own > 0, abs(line.direction) / (own + 1e-6 * jnp.max(own)), 0), initial=1)

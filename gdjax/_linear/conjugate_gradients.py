"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952), for every column of b at once.

The residual that the recurrence carries drifts from b − Ax. So it only proposes that the run is over: the true
residual decides, and the method restarts from it for as long as that helps.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import loop, tree
from gdjax._core.node import Node
from gdjax._core.result import RUNNING, History, Result, Status, first_status
from gdjax._linear.equations import Equations, dots
from gdjax.objectives.matrix import power_of_two


class Answer(NamedTuple):
    """A point whose residual was recomputed, with one value and error for each column."""

    x: Array
    value: Array
    residual: Array
    error: Array


class State(NamedTuple):
    x: Array
    """In multiples of `unit`, as are r, g and p."""
    r: Array
    """b − Ax."""
    g: Array | None
    """The direction of steepest descent, or None where that is r."""
    p: Array
    gamma: Array
    """g·Mg at the step before, or inf after a restart."""
    error: Array
    """In multiples of the tolerance; inf after a breakdown."""
    goal: Array
    """The error at which to look at the true residual."""
    best: Answer
    unit: Array
    step: Array
    status: Array


class ConjugateGradients(Node):
    """Ends as CONVERGED, MAX_STEPS, STALLED (rounding), DIVERGED (the method does not apply) or BAD_START."""

    equations: Equations
    limit: Any
    """The step count at which to give up."""

    def init(self, x0: Array | None, step: Any) -> State:
        unit = power_of_two(self.equations.size())
        x = self.equations.start(unit) if x0 is None else jnp.where(self.equations.size() > 0, x0 / unit, 0)
        x = jnp.where(jnp.isfinite(x), x, 0) if x0 is None else x
        inf = jnp.full_like(unit, jnp.inf)
        blank = State(x, x, None, x, inf, inf, inf, Answer(x, inf, inf, inf), unit, jnp.int32(step), jnp.int32(0))
        state = self.verify(blank, first=True)
        status = jnp.where((state.status == RUNNING) & ~self.equations.applies(), int(Status.DIVERGED), state.status)
        return state._replace(status=jnp.where(tree.all_finite(state.r), status, int(Status.BAD_START)))

    def iterate(self, s: State) -> State:
        equations = self.equations
        g = s.r if s.g is None else s.g
        z = equations.preconditioner(g)
        gamma = dots(g, z)
        active = s.error > s.goal
        p = z + jnp.where(active, gamma / s.gamma, 0) * s.p
        q = equations.A.dot(p)
        alpha = gamma / equations.curvature(p, q)
        sound = (alpha > 0) & (alpha < jnp.inf)
        x, r = (jnp.where(active & sound, v + alpha * dv, v) for v, dv in ((s.x, p), (s.r, -q)))
        g = equations.descent(x, r, s.unit)
        error = jnp.where(active, jnp.where(sound, equations.error(x, r, g, s.unit), jnp.inf), s.error)
        return s._replace(x=x, r=r, g=g, p=p, gamma=gamma, error=error, step=s.step + 1)

    def verify(self, s: State, first: bool = False) -> State:
        """Judge x by its true residual, and prepare a restart from there."""
        equations = self.equations
        r = equations.b / s.unit - equations.A.dot(s.x)
        g = equations.descent(s.x, r, s.unit)
        error = equations.error(s.x, r, g, s.unit)
        value, residual = equations.value(s.x, r, s.unit), equations.residual(r, g, s.unit)
        claimed = (s.error <= s.goal) & (not first)
        stuck = claimed & ~(error < s.best.error / 2)
        passed = (error <= 1) | equations.excuses(s.x, r, g, s.unit, claimed, stuck)
        broken = self.broken(s) & (not first)
        better = first | passed | jnp.where(claimed | broken, error < s.best.error, value <= s.best.value)
        answer = Answer(jnp.where(passed, equations.polish(s.x, g), s.x), value, residual, error)
        endings = [
            (jnp.all(passed), Status.CONVERGED),
            (jnp.any(broken & ~passed), Status.DIVERGED),
            (jnp.all(passed | stuck), Status.STALLED),
            (s.step >= self.limit, Status.MAX_STEPS),
        ]
        return s._replace(
            r=r,
            g=g,
            gamma=jnp.full_like(s.gamma, jnp.inf),
            error=jnp.where(passed | stuck, 0, error),
            goal=jnp.full_like(error, 0.99) if first else jnp.fmax(0.5, error / 100),
            best=tree.where(better, answer, s.best),
            status=first_status(endings),
        )

    def broken(self, s: State) -> Array:
        """With a positive definite matrix, the residual can grow by no more than the root of the condition number."""
        return ~(s.error * self.equations.growth <= s.best.error) | jnp.isinf(s.error)

    def advance(self, state: State, count: int | Array) -> State:
        def due(s: State) -> Array:
            return jnp.all(s.error <= s.goal) | jnp.any(self.broken(s)) | (s.step >= self.limit)

        def cycle(s: State) -> State:
            # The first step is unconditional, so that every cycle makes progress.
            def going(t: State) -> Array:
                return (t.step == s.step) | (~due(t) & (t.step - state.step < count))

            s = jax.lax.while_loop(going, self.iterate, s)
            return loop.once_if(due(s), lambda: self.verify(s), s)

        return loop.until(cycle, state, count)

    def observe(self, s: State) -> History:
        value = jnp.sum(self.equations.value(s.x, s.r, s.unit) * s.unit * s.unit)
        residual = jnp.max(self.equations.residual(s.r, s.g, s.unit))
        return History(s.step, value, residual, s.x * s.unit)

    def report(self, s: State) -> Result:
        now = self.observe(s)
        best = s.best.x * s.unit, jnp.sum(s.best.value * s.unit * s.unit), jnp.max(s.best.residual)
        x, value, residual = tree.where(s.status == RUNNING, (now.x, now.value, now.residual), best)
        status = jnp.where(s.status == RUNNING, int(Status.MAX_STEPS), s.status)
        status = jnp.where(~tree.all_finite(x) & (status == Status.CONVERGED), int(Status.STALLED), status)  # overflow
        x = jnp.where(jnp.isfinite(x), x, 0)
        return Result(x, value, status, residual, jnp.full_like(value, jnp.inf), s.step, s.step + 1)

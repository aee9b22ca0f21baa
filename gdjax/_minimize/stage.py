"""One method's run on the caller's problem: from a pytree to a vector, and back to a `Result`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import certificate, flat, stopping, tree
from gdjax._core.node import Node
from gdjax._core.problem import Objective, Point, Problem
from gdjax._core.prox import Free
from gdjax._core.result import RUNNING, History, Result, Status
from gdjax._core.traits import Traits
from gdjax._core.tree import PyTree
from gdjax._minimize.solver import Minimizer, Strategy
from gdjax._minimize.state import State


class _Unfolded(Objective):
    """z ↦ (f + h)(P(z)) + c‖z − P(z)‖, which needs no constraint and has the same minimisers (Norkin, 2023)."""

    problem: Problem
    c: Array

    def evaluate(self, x: Array) -> Point:
        inside, pull_back = jax.vjp(self.problem.term.project, x)
        point, distance = self.problem.evaluate(inside), tree.norm(x - inside)
        grad = pull_back(point.grad + self.problem.term.slope(inside))[0]
        outwards = (x - inside) / jnp.where(distance > 0, distance, 1)
        return Point(x, self.problem.total(point) + self.c * distance, grad + self.c * outwards)

    @property
    def traits(self) -> Traits:
        return self.problem.traits._replace(operations=self.problem.traits.operations | {"abs"})


class Stage(Node):
    problem: Problem
    x0: PyTree
    """The caller's start, in the dtype of the run."""
    strategy: Strategy
    tol: Any
    max_steps: Any
    before: Result | None = None
    """The outcome of an earlier stage that stalled. This one goes on from its point."""

    @property
    def _layout(self) -> flat.Layout:
        return flat.Layout.of(self.x0)

    @property
    def _unfolds(self) -> bool:
        return not (self.problem.free or self.strategy.method.proximal)

    @property
    def _minimizer(self) -> Minimizer:
        problem = flat.flatten(self.problem, self._layout)
        if self._unfolds:
            assert self.before is not None
            c = self.before.residual + abs(self.before.value) / (1 + tree.norm(self.before.x))
            problem = problem.replace(objective=_Unfolded(problem, c), term=Free(), convex=False)
        return Minimizer(problem, self.strategy, self.tol, self.max_steps)

    def init(self) -> State:
        x0 = self._layout.ravel(self.x0)
        if self.before is None:
            return self._minimizer.init(x0)
        state = self._minimizer.init(self._layout.ravel(tree.cast_like(self.before.x, self.x0)))
        return state._replace(step=self.before.steps, start=self._minimizer.start(x0)[0])

    def advance(self, state: State, count: int | Array) -> State:
        return self._minimizer.advance(state, count)

    def _describe(self, point: Point) -> tuple[Point, Array, Array]:
        """The point as the caller sees it, with f + h and the gap there."""
        problem, x = self.problem, self._layout.unravel(point.x)
        exact = all(leaf.dtype == dtype for leaf, dtype in zip(jax.tree.leaves(x), problem.dtypes, strict=True))
        if exact and not self._unfolds:
            value, point = point.value, Point(x, point.value - problem.term.value(x), self._layout.unravel(point.grad))
        else:
            point = problem.evaluate(tree.cast_like(problem.narrow(problem.term.project(x) if self._unfolds else x), x))
            value = problem.total(point).astype(tree.real_dtype(x))
        return point, value, certificate.gap(problem, problem.start(self.x0)[0], [point]).astype(value.dtype)

    def observe(self, state: State) -> History:
        point, value, gap = self._describe(state.point)
        return History(state.step, value, self.problem.residual(point), self.problem.narrow(point.x), gap=gap)

    def report(self, state: State) -> Result:
        point, value, gap = self._describe(self._minimizer.answer(state))
        unstarted = state.status >= int(Status.BAD_START)
        # Where the curvature could not settle it, a gap at the level of rounding does.
        proved = gap <= 256 * self.problem.eps * stopping.value_scale(value, state.start)
        status = jnp.where((state.status == int(Status.STALLED)) & proved, int(Status.CONVERGED), state.status)
        result = Result(
            x=self.problem.narrow(tree.where(unstarted, self.x0, point.x)),
            value=value,
            status=jnp.where(state.status == RUNNING, int(Status.MAX_STEPS), status),
            residual=self.problem.residual(point),
            gap=jnp.where(unstarted, jnp.inf, gap),
            steps=state.step,
            grad_evals=state.evals,
            hessian_products=state.review.products,
        )
        if self.before is None:
            return result
        before = self.before
        better = ~unstarted & (result.converged | (value <= before.value))
        return tree.where(better, result, before).replace(
            steps=state.step,
            grad_evals=before.grad_evals + state.evals,
            hessian_products=tree.add(before.hessian_products, state.review.products),
        )

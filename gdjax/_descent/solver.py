"""Projected gradient descent for a fixed number of steps, and what it keeps on the way."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import certificate, loop, tree
from gdjax._core.node import Node, static
from gdjax._core.problem import Point, Problem
from gdjax._core.result import RUNNING, History, Result, Status
from gdjax._core.tree import PyTree
from gdjax.averaging import POWERS, Mean
from gdjax.step_sizes import Rule

OUTPUTS = ("average", "weighted", "last", "best")
_BLOW_UP = 100
"""A run has blown up if f rose while both x and the gradient grew by this factor."""


class State(NamedTuple):
    step: Array
    status: Array
    x: PyTree
    start: dict[str, Any]
    """The projected x0, and f there."""
    memory: dict[str, Any]
    """The rule's."""
    means: dict[str, Mean]
    """Of the iterates, by kind: only those that the output or the gap needs."""
    best: dict[str, Any] | None
    cuts: dict[str, Mean]
    """Means of the tangent planes at the iterates, for the gap."""
    refuted: Array
    """Whether the values seen contradict convexity."""


class Descent(Node):
    """x(t+1) = P(x(t) − α∇f(x(t)))."""

    problem: Problem
    rule: Rule
    output: str = static()

    def init(self, x0: PyTree) -> State:
        point, status = self.problem.at(0).start(x0)
        x = point.x
        kinds = {self.output} & set(POWERS)
        # Late tangents prove the most. The plain mean's own tangents keep its gap below the theorem's bound.
        proof = kinds | {"weighted"} if self.problem.provable else set()
        if self.problem.objective.quadratic:
            # The tangent at a mean of points is at least as high as the mean of their tangents, and costs less.
            kinds, proof = kinds | proof, set()
        return State(
            step=jnp.int32(0),
            status=status,
            x=x,
            start={"x": x, "value": point.value},
            memory=self.rule.init(x),
            means={kind: Mean.start(x) for kind in kinds},
            best={"x": x, "value": jnp.full_like(self.problem.total(point), jnp.inf)}
            if self.output == "best"
            else None,
            cuts={kind: Mean.start(certificate.tangent(jax.lax.stop_gradient(point), x)) for kind in proof},
            refuted=jnp.array(False),
        )

    def resume(self, stored: State) -> State:
        """A stored state, ready to go on. If f has changed, what was learnt of it proves nothing."""
        start, status = self.problem.at(0).start(stored.start["x"])
        now, then = start.value, stored.start["value"]
        same = abs(now - then) <= 64 * self.problem.eps * abs(then)
        # A step that was taken had a sound start, whatever the data is now.
        return stored._replace(
            status=jnp.where((stored.step > 0) | (stored.status != RUNNING), stored.status, status),
            start={**stored.start, "value": jnp.where(same, then, now)},
            best=stored.best and {**stored.best, "value": jnp.where(same, stored.best["value"], jnp.inf)},
            refuted=stored.refuted | (~same & (stored.step > 0)),
        )

    def step(self, state: State, t: Array, rows: Any) -> State:
        problem = self.problem.on(rows)
        point = problem.evaluate(state.x)
        x, memory = self.rule.step(state.memory, problem, point, t)
        means = {kind: mean.include(point.x, t, POWERS[kind]) for kind, mean in state.means.items()}
        state = state._replace(x=x, memory=memory, means=means, best=self._better(state.best, point, t))
        return self._include_tangent(state, jax.lax.stop_gradient(point), t) if state.cuts else state

    def _better(self, best: dict[str, Any] | None, point: Point, t: Array | int) -> dict[str, Any] | None:
        if best is None:
            return None
        value = self.problem.total(point)
        if period := self.problem.objective.period:
            # A low value on one batch is luck, so the iterates that compete are judged on all rows, once an epoch.
            problem, x = jax.lax.stop_gradient((self.problem, point.x))
            judge = lambda _: (False, problem.total(problem.evaluate(x)))  # noqa: E731
            # Under vmap a `cond` would run at every step.
            value = jax.lax.while_loop(lambda c: c[0], judge, (t % period == 0, jnp.full_like(value, jnp.inf)))[1]
        return tree.where((value < best["value"]) & (value > -jnp.inf), {"x": point.x, "value": value}, best)

    def _include_tangent(self, state: State, point: Point, t: Array) -> State:
        anchor = _anchor(state)
        cut = certificate.tangent(point, anchor.x)
        refuted = certificate.refutes(self.problem, cut, anchor, anchor.x, anchor.value)
        refuted |= certificate.refutes(self.problem, state.cuts["weighted"].value, anchor, point.x, point.value)
        cuts = {kind: mean.include(cut, t, POWERS[kind]) for kind, mean in state.cuts.items()}
        return state._replace(cuts=cuts, refuted=state.refuted | refuted)

    def _settle(self, before: State, after: State, whole: Array | bool) -> State:
        means, cuts = (
            {kind: tree.where(whole, mean.settle(), mean) for kind, mean in group.items()}
            for group in (after.means, after.cuts)
        )
        running = before.status == RUNNING
        sound = running & tree.all_finite((after.x, means))
        state = tree.where(sound, after._replace(means=means, cuts=cuts), before)
        status = jnp.where(running & ~sound, int(Status.DIVERGED), before.status)
        return state._replace(status=status, best=tree.where(running, after.best, before.best))

    def advance(self, state: State, count: int | Array) -> State:
        return loop.repeat(self.step, self.problem.objective.draw, self._settle, state, count)

    def observe(self, state: State) -> History:
        points = self._candidates(self.problem.at(state.step), state)
        last, answer = points["last"], points[self.output]
        value, residual = self.problem.total(last), self.problem.residual(last)
        x = self.problem.narrow(state.x)
        return History(state.step, value, residual, x, self.problem.total(answer), self._gap(state, answer, points))

    def report(self, state: State, x0: PyTree) -> Result:
        """The result, with any divergence that only now shows."""
        problem, batched = self.problem, bool(self.problem.objective.period)
        if batched and state.best:
            state = state._replace(best=self._better(state.best, Point(state.x, state.start["value"], None), 0))
        sample = problem.replace(objective=problem.objective.sample())
        points = self._candidates(sample, state, start=state.start["x"])
        start, last, answer = points["start"], points["last"], points[self.output]
        rose = problem.total(last) > problem.total(start)
        steepening = tree.ratio(tree.norm(last.grad), tree.norm(start.grad))
        blown_up = rose & (steepening > _BLOW_UP) & (tree.norm(last.x) > _BLOW_UP * tree.norm(start.x))
        if not (batched or problem.traits.may_have_kinks) and self.rule.proportional:
            # Far from the origin, a smooth f can blow up for long before x grows.
            blown_up |= (
                rose
                & (steepening > 10 * _BLOW_UP)
                & (tree.norm(tree.sub(last.x, start.x)) > problem.eps**0.5 * tree.norm(start.x))
            )
        if batched or not self.rule.proportional:
            # Noise, or steps of a set length, can do all that to a run that began near an optimum at 0.
            blown_up &= tree.max_abs(last.x) > _BLOW_UP
        failed = blown_up | ~tree.all_finite((last.value, answer.value))
        state = state._replace(status=jnp.where((state.status == RUNNING) & failed, int(Status.DIVERGED), state.status))

        for point in points.values():
            value = problem.total(point)
            better = jnp.isfinite(value) & ~(jnp.isfinite(answer.value) & (problem.total(answer) <= value))
            answer = tree.where((state.status == int(Status.DIVERGED)) & better, point, answer)
        unstarted = state.status >= int(Status.BAD_START)
        return Result(
            x=problem.narrow(tree.where(unstarted, x0, answer.x)),
            value=problem.total(answer),
            status=jnp.where(state.status == RUNNING, int(Status.COMPLETED), state.status),
            residual=problem.residual(answer),
            gap=jnp.where(unstarted, jnp.inf, self._gap(state, answer, points)),
            steps=state.step,
            grad_evals=state.step + state.memory.get("trials", 0),
            aux=answer.aux,
            x_last=problem.narrow(tree.where(unstarted, x0, state.x)),
        )

    def measure(self, x: PyTree, status: Array) -> dict[str, Any]:
        """The fields of a result that `report` took from a sample of the batches, now from all of them."""
        point = self.problem.evaluate(tree.widen(x))
        lost = (status == int(Status.COMPLETED)) & ~jnp.isfinite(point.value)
        status = jnp.where(lost, int(Status.DIVERGED), status)
        value, residual = self.problem.total(point), self.problem.residual(point)
        return {"value": value, "residual": residual, "aux": point.aux, "status": status}

    def _candidates(self, problem: Problem, state: State, **others: PyTree) -> dict[str, Point]:
        """f at every point that could be returned."""
        # Rounding, or a set that is not convex, can leave a mean outside.
        xs = {kind: self.problem.term.project(mean.value) for kind, mean in state.means.items()}
        xs = {kind: tree.where(tree.all_finite(x), x, state.x) for kind, x in xs.items()}
        xs |= {"last": state.x, **others} | ({"best": state.best["x"]} if state.best else {})
        # One loop, so that f is compiled once for all of them.
        stacked = jax.lax.map(problem.evaluate, jax.tree.map(lambda *leaves: jnp.stack(leaves), *xs.values()))
        points = {kind: jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i, kind in enumerate(xs)}
        if state.best and not self.problem.objective.period:
            last, best = points["last"], points["best"]
            points["best"] = tree.where(self.problem.total(last) < self.problem.total(best), last, best)
        return points

    def _gap(self, state: State, answer: Point, points: dict[str, Point]) -> Array:
        cuts = [mean.value for mean in state.cuts.values()]
        gap = certificate.gap(self.problem, _anchor(state), [answer, *points.values()], cuts)
        return jnp.where(state.refuted, jnp.inf, gap)


def _anchor(state: State) -> Point:
    return jax.lax.stop_gradient(Point(state.start["x"], state.start["value"], None))

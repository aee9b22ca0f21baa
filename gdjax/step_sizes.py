"""Rules that choose α in x ← P(x − α∇f(x)). Pass one as `step_size=` to `gradient_descent`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.node import Node
from gdjax._core.problem import Point, Problem
from gdjax._core.tracing import Lifted
from gdjax._core.tree import PyTree

__all__ = ["Backtracking", "DoG", "LineSearch", "Polyak"]

_MOST_TRIALS = 200
"""Enough halvings or doublings to cross any sensible range of units."""


class Rule(Node):
    """How `gradient_descent` moves. What it remembers is a dict of arrays, and part of the stored state."""

    proportional = True
    """Whether a step is a multiple of the gradient."""

    def init(self, x: PyTree) -> dict[str, Any]:
        return {}

    def size(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[Any, dict[str, Any]]:
        """The size of step t, and the new memory. Gradients that it evaluates are counted in "trials"."""
        raise TypeError(f"{type(self).__name__} must define size(self, memory, problem, point, t).")

    def step(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[PyTree, dict[str, Any]]:
        step_size, memory = self.size(memory, problem, point, t)
        return problem.descend(point, step_size), memory


class Constant(Rule):
    step_size: Any

    def size(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[Any, dict[str, Any]]:
        return _unless_negative(self.step_size), memory


class Scheduled(Rule):
    schedule: Lifted

    def size(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[Any, dict[str, Any]]:
        return _unless_negative(self.schedule(t)), memory


class Polyak(Rule):
    """α = (f(x) − f*) / ‖∇f(x)‖², for when the least value f* = `optimum` is known (Polyak, 1969).

    For convex f, the best iterate is within RL/√T of f*, though neither R nor L is given.
    """

    optimum: Any

    def __post_init__(self) -> None:
        self._set(optimum=checks.number("optimum", self.optimum, least=-jnp.inf))

    def size(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[Any, dict[str, Any]]:
        steepness = tree.norm(point.grad)
        excess = jnp.maximum(problem.total(point) - self.optimum, 0)
        return tree.ratio(tree.ratio(excess, steepness), steepness), memory


class DoG(Rule):
    """Distance over gradients: α = max ‖xᵢ − x0‖ / √Σ‖∇f(xᵢ)‖², over the steps so far. Nothing to tune.

    The first step has length 10⁻⁶(1 + ‖x0‖). See Ivgi, Hinder and Carmon, "DoG is SGD's best friend", 2023.
    """

    def init(self, x: PyTree) -> dict[str, Any]:
        distance = 1e-6 * (1 + tree.norm(x))
        return {"origin": x, "distance": distance, "gradients": jnp.zeros_like(distance)}

    def size(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[Any, dict[str, Any]]:
        distance = jnp.maximum(memory["distance"], tree.norm(tree.sub(point.x, memory["origin"])))
        gradients = tree.norm((memory["gradients"], point.grad))
        return tree.ratio(distance, gradients), {**memory, "distance": distance, "gradients": gradients}


class _Search(Rule):
    """A rule that tries sizes, beginning near the last one. What it finds is a constant to a derivative."""

    def init(self, x: PyTree) -> dict[str, Any]:
        return {"size": jnp.zeros((), tree.real_dtype(x)), "trials": jnp.int32(0)}

    def search(self, problem: Problem, point: Point, guess: Array) -> tuple[Array, Array]:
        """A step size, and the number of trials that it took."""
        raise TypeError(f"{type(self).__name__} must define search(self, problem, point, guess).")

    def size(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[Any, dict[str, Any]]:
        problem, point, last = jax.lax.stop_gradient((problem, point, memory["size"]))
        length = tree.norm(point.x)
        first = tree.ratio(jnp.where(length > 0, length, 1), tree.norm(point.grad))
        size, trials = self.search(problem, point, jnp.where(last > 0, last, first))
        return size, {"size": jnp.where(size > 0, size, last), "trials": memory["trials"] + trials}


class _Bracket(NamedTuple):
    low: Array
    low_value: Array
    low_slope: Array
    high: Array
    high_slope: Array
    trials: Array


class LineSearch(_Search):
    """The α that minimises φ(α) = f(P(x − α∇f(x))): double a trial size while that helps, then bisect.

    Both phases go by the sign of φ′. Going by values alone, the minimum may lie below the last size that helped.
    """

    def search(self, problem: Problem, point: Point, guess: Array) -> tuple[Array, Array]:
        def narrow(b: _Bracket) -> _Bracket:
            size = jnp.where(b.high < jnp.inf, (b.low + b.high) / 2, jnp.where(b.low > 0, 2 * b.low, guess))
            x, velocity = jax.jvp(lambda a: problem.descend(point, a), (size,), (jnp.ones_like(size),))
            trial = problem.evaluate(x)
            value = problem.total(trial)
            slope = tree.dot(trial.grad, velocity) + jax.jvp(problem.term.value, (x,), (velocity,))[1]
            lower = jnp.isfinite(value) & (value <= b.low_value + _noise(problem, point))
            short = b._replace(low=size, low_value=value, low_slope=slope)
            long = b._replace(high=size, high_slope=jnp.where(lower, slope, jnp.nan))
            # Where the projection undoes the step, x is stationary, and no smaller size can help.
            stationary = (slope == 0) & (tree.max_abs(tree.sub(x, point.x)) == 0)
            long = long._replace(high=jnp.where(stationary, b.low, size))
            return tree.where(lower & (slope < 0), short, long)._replace(trials=b.trials + 1)

        zero, nan = jnp.zeros_like(guess), jnp.full_like(guess, jnp.nan)
        b = _Bracket(zero, problem.total(point), nan, zero + jnp.inf, nan, jnp.int32(0))
        b = jax.lax.while_loop(lambda b: (b.low < 0.999 * b.high) & (b.trials < _MOST_TRIALS), narrow, b)
        # The zero of φ′, interpolated in the last bracket, is exact for a quadratic.
        share = jnp.clip(b.low_slope / (b.low_slope - b.high_slope), 0, 1)
        return jnp.where(jnp.isfinite(share), b.low + share * (b.high - b.low), b.low), b.trials


class Backtracking(_Search):
    """Try twice the last α, and halve it until the move d satisfies f(x + d) ≤ f(x) + ⟨∇f(x), d⟩ + ‖d‖²/2α.

    For smooth f every step then descends, and α stays near the inverse of the local curvature.
    """

    def search(self, problem: Problem, point: Point, guess: Array) -> tuple[Array, Array]:
        def halve(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            size = carry[0] / 2
            trial = problem.evaluate(problem.descend(point, size))
            move = tree.sub(trial.x, point.x)
            length = tree.norm(move)
            allowed = tree.ratio(length, 2 * size) * length
            excess = trial.value - point.value - tree.dot(point.grad, move)
            # Once values differ by rounding only, the change of gradient measures the same excess.
            by_slopes = tree.dot(tree.sub(trial.grad, point.grad), move) / 2
            unresolved = abs(excess - allowed) <= _noise(problem, point)
            good = tree.all_finite((trial.value, trial.grad)) & (jnp.where(unresolved, by_slopes, excess) <= allowed)
            return size, good, length > 0, carry[3] + 1

        carry = (4 * guess, jnp.array(False), jnp.array(False), jnp.int32(0))
        size, good, moved, trials = jax.lax.while_loop(lambda c: ~c[1] & (c[3] < _MOST_TRIALS), halve, carry)
        # A size that moves nothing would pass for ever, and double until it overflows.
        return jnp.where(good & moved, size, 0), trials


def _noise(problem: Problem, point: Point) -> Array:
    return 4 * problem.eps * (abs(point.value) + tree.abs_dot(point.grad, point.x))


def _unless_negative(step_size: Any) -> Array:
    """A traced size cannot be refused before the run. As NaN it ends the run as DIVERGED."""
    return jnp.where(step_size >= 0, step_size, jnp.nan)

"""`minimize`: to convergence, with nothing to tune."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._api import pose
from gdjax._core import checks, flat, implicit, lanes, loop, programs, sharding, tracing, tree
from gdjax._core.problem import Problem
from gdjax._core.result import History, Result, Status, warn_of_failure
from gdjax._core.tree import PyTree
from gdjax._minimize.solver import Strategy
from gdjax._minimize.stage import Stage
from gdjax.methods import BFGS, LBFGS, Spectral, Subgradient
from gdjax.methods.base import Method

_MAX_STEPS = 20_000
_DENSE_IF_HARD = 320
"""The largest n at which the Hessian is formed for a constrained problem that its products did not solve."""
_BFGS_FOR_KINKS = 1000
"""The largest n at which an n × n matrix is worth its cost among kinks."""
_BFGS_LIMIT = 20_000

_ADVICE = {
    Status.MAX_STEPS: "x is the best point seen, and not yet a minimiser. Raise `max_steps`, or check that f has a "
    "minimum.",
    Status.STALLED: "no lower point could be found, but x cannot be confirmed as a minimiser. That is usual at the "
    "minimum of an f with kinks. Otherwise check that f has a minimum and a correct gradient, or use float64.",
    Status.DIVERGED: "f decreases without bound. Check its sign, or add a constraint or a penalty.",
}
_init, _report, _promote = programs.jit(Stage.init), programs.jit(Stage.report), jax.jit(tree.promote)


def minimize(
    f: Callable[..., Any],
    x0: PyTree,
    *,
    method: Method | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    constraint: Any = None,
    penalty: Any = None,
    convex: bool = False,
    distance: Any = None,
    history: bool | int = False,
    progress: bool = False,
) -> Result:
    """Find a local minimiser of f, and say truthfully whether it was found.

    Args:
        f: a JAX function, called as `f(x, *args)`, that returns one real number.
        x0: the start: an array or any pytree of arrays. It is projected first.
        method: one of `methods`. By default it is chosen from the size of x and the constraints.
        tol: the relative error allowed in x, as the Newton step estimates it. By default 1e-4 in float32 and
            1e-7 in float64.
        max_steps: by default 20,000.
        args: further arguments of f.
        has_aux: f returns `(value, aux)`, and `Result.aux` is aux at the returned point.
        constraint: a set from `sets`, a projection function, or a partial pytree of these.
        penalty: a penalty from `penalties`, or a partial pytree of them.
        convex: a promise that f is convex. With a bounded set or `distance`, it makes `Result.gap` finite.
        distance: a bound on ‖x0 − x*‖.
        history: record every step (True) or every so many steps (a number) in `Result.history`.
        progress: show a progress bar.

    Returns:
        A `Result`. Its `x`, `value` and `aux` can be differentiated with respect to anything that f, the set or
        the penalty depends on.

    >>> r = minimize(lambda x: (x[0] - 1) ** 2 + 10 * (x[1] - 2) ** 2, [0, 0])
    >>> bool(r.converged), r.x.round(4).tolist()
    (True, [1.0, 2.0])
    """
    x0 = checks.point("x0", x0)
    x = _promote(x0)
    problem = pose.pose(
        f,
        x0,
        x,
        args=args,
        has_aux=has_aux,
        constraint=constraint,
        penalty=penalty,
        convex=convex,
        distance=distance,
        order=1,
    )

    def solve(problem: Problem, x: PyTree) -> Result:
        result = run(problem, x, method=method, tol=tol, max_steps=max_steps, history=history, progress=progress)
        return result.replace(aux=_aux(problem, result.x, x)) if has_aux else result

    result = sharding.automatic(solve, problem, x, like=x)
    warn_of_failure(result, _ADVICE)
    return result


def run(
    problem: Problem,
    x: PyTree,
    *,
    method: Method | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool | int = False,
    progress: bool = False,
) -> Result:
    """`minimize` on a posed problem, from an x whose leaves have one precision. It does not warn."""
    every = pose.record_interval(history)
    max_steps = _MAX_STEPS if max_steps is None else checks.count("max_steps", max_steps)
    tol = default_tol(problem) if tol is None else checks.number("tol", tol)
    if method is not None:
        _check(problem, flat.Layout.of(x).size, method)
    in_turn, inputs = _InTurn(max_steps, every, bool(progress)), (problem, x, tol, method)
    if not tracing.is_tracing():
        return in_turn(inputs, 1, lanes.Haste())
    result = lanes.in_groups(in_turn, jax.lax.stop_gradient(inputs), max(problem.traits.width, tree.size(x)))
    return differentiable(problem, result, x)


@dataclasses.dataclass(frozen=True)
class _InTurn:
    """Runs the first strategy, and each of the others if the one before stalls."""

    max_steps: int
    every: int
    progress: bool

    def __call__(self, inputs: tuple[Problem, PyTree, Any, Any], together: int, haste: lanes.Haste) -> Result:
        problem, x, tol, method = inputs
        problem, n = problem.replace(lanes=together), flat.Layout.of(x).size
        first, *others = _default(problem, n) if method is None else [Strategy(method, problem.affords_hessian(n))]
        steps = (jnp if checks.is_traced(haste) else np).minimum(np.int32(self.max_steps), haste.steps)
        stage = Stage(problem, x, first, tol, steps)
        result = self._complete(stage.replace(problem=problem.replace(hurried=haste.before_probing)))
        for strategy in others:
            go_on = functools.partial(self._take_over, stage.replace(strategy=strategy), result)
            result = loop.once_if(result.status == int(Status.STALLED), go_on, result)
        return result

    def _complete(self, stage: Stage) -> Result:
        report = functools.partial(_report, stage)
        return loop.run(stage, _init(stage), self.max_steps, report, every=self.every, progress=self.progress)

    def _take_over(self, stage: Stage, result: Result) -> Result:
        later = self._complete(stage.replace(before=result.replace(history=None)))
        return later.replace(history=result.history and later.history and _join(result.history, later.history))


def default_tol(problem: Problem) -> float:
    return 1e-7 if problem.eps < 1e-10 else 1e-4


def _default(problem: Problem, n: int) -> list[Strategy]:
    """What to try first, and what takes over each time that the one before stalls."""
    small, kinks = problem.affords_hessian(n), problem.traits.may_have_kinks
    if problem.free and small:
        return [Strategy(BFGS(), dense=True)]
    # On very long vectors, reading more pairs costs more than it saves.
    strategies = [Strategy(LBFGS(6 if n < 10**6 else 4) if problem.free else Spectral(), small, kinks)]
    if not (problem.free or small) and n <= _DENSE_IF_HARD:
        strategies = [strategies[0].replace(budget=1000), strategies[0].replace(dense=True)]
    return strategies + [Strategy(BFGS() if n <= _BFGS_FOR_KINKS else Subgradient(), small)] * kinks


def _check(problem: Problem, n: int, method: Any) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"`method` must be one of `gdjax.methods`, such as LBFGS(), but got {checks.describe(method)}.")
    if not (problem.free or method.proximal):
        raise ValueError(
            f"{type(method).__name__} cannot honour a `constraint` or `penalty`. Use Spectral(), or no `method`."
        )
    if isinstance(method, BFGS) and n > _BFGS_LIMIT:
        raise ValueError(f"BFGS keeps an n × n matrix, and is limited to n = {_BFGS_LIMIT}; x has {n}. Use LBFGS().")


def _join(first: History, second: History) -> History:
    """The records of two stages as one history, with any empty slots last."""
    both = jax.tree.map(lambda a, b: jnp.concatenate([a, b[1:]]), first, second)
    if not checks.is_traced(both):
        return both
    order = jnp.argsort(both.step < 0, stable=True)[: len(first.step)]
    return jax.tree.map(lambda column: column[order], both)


def differentiable(problem: Problem, result: Result, like: PyTree) -> Result:
    layout = flat.Layout.of(like)
    flattened, x = flat.flatten(problem, layout), layout.ravel(tree.cast_like(result.x, like))
    outputs = implicit.minimiser(flattened, x), implicit.least_value(flattened, x, result.value)
    x, value = implicit.only_if(result.converged, outputs, problem)
    return result.replace(x=problem.narrow(layout.unravel(x)), value=value)


@programs.jit
def _aux(problem: Problem, x: PyTree, like: PyTree) -> PyTree:
    return problem.evaluate(tree.cast_like(x, like)).aux

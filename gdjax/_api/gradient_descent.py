"""`gradient_descent`: a fixed number of compiled steps."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gdjax import step_sizes
from gdjax._api import pose
from gdjax._core import checks, loop, tracing, tree
from gdjax._core.problem import Objective
from gdjax._core.result import Result, Status, warn_of_failure
from gdjax._core.tree import PyTree
from gdjax.methods.descent import OUTPUTS, Descent

_ADVICE = {
    Status.DIVERGED: "the iterates blew up or left the domain of f. Use a smaller `step_size`, or leave it out, "
    "and check that f has a minimum."
}
_init, _report = jax.jit(Descent.init), jax.jit(Descent.report)


def gradient_descent(
    f: Callable[..., Any],
    x0: PyTree,
    *,
    steps: int,
    step_size: Any = None,
    output: str = "average",
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    constraint: Any = None,
    penalty: Any = None,
    convex: bool = False,
    distance: Any = None,
    history: bool | int = False,
) -> Result:
    """Take T = `steps` steps of x ← P(x − α∇f(x)), and return the mean of x(0) .. x(T−1).

    Args:
        f: a JAX function, called as `f(x, *args)`, that returns one real number.
        x0: the start: an array or any pytree of arrays. It is projected first.
        steps: T.
        step_size: α, as a number, an optax schedule or a rule from `step_sizes`. By default `DoG()`.
        output: which point to return: "average", "weighted" (a mean that forgets early iterates), "last" or
            "best". Means suit convex f only.
        args: further arguments of f.
        has_aux: f returns `(value, aux)`, and `Result.aux` is aux at the returned point.
        constraint: a set from `sets`, a projection function, or a partial pytree of these.
        penalty: a penalty from `penalties`, or a partial pytree of them.
        convex: a promise that f is convex. With a bounded set or `distance`, it makes `Result.gap` finite.
        distance: a bound on ‖x0 − x*‖.
        history: record every step (True) or every so many steps (a number) in `Result.history`.

    Returns:
        A `Result`, whose status is COMPLETED unless the run failed. It never claims convergence.

    >>> r = gradient_descent(lambda x: (x - 3) ** 2, 0.0, steps=2, step_size=0.25)
    >>> float(r.x), float(r.x_last)
    (0.75, 2.25)
    """
    steps = checks.count("steps", steps)
    every = pose.record_interval(history)
    if output not in OUTPUTS:
        raise ValueError(f"`output` must be one of {OUTPUTS}, but got {output!r}.")
    rule = _rule(step_size)
    x0 = checks.point("x0", x0)
    x = tree.widen(x0)
    problem = pose.pose(
        _in_dtypes_of(x0, f),
        x0,
        x,
        args=args,
        has_aux=has_aux,
        constraint=constraint,
        penalty=penalty,
        convex=convex,
        distance=distance,
        order=0,
    )
    problem = problem.replace(objective=problem.objective.prepare(steps), eps=max(problem.eps, tree.eps(x0)))
    solver = Descent(problem, rule, output)
    result = loop.run(solver, _init(solver, x), steps, lambda state: _report(solver, state, x)[0], every=every)
    warn_of_failure(result, _ADVICE)
    return result


def _in_dtypes_of(x0: PyTree, f: Callable[..., Any]) -> Callable[..., Any]:
    """Half-precision leaves are updated in float32, where small steps count, but f sees its own dtypes."""
    if isinstance(f, Objective) or not callable(f):
        return f
    return lambda x, *args: f(tree.cast_like(x, x0), *args)


def _rule(step_size: Any) -> step_sizes.Rule:
    if step_size is None:
        return step_sizes.DoG()
    if isinstance(step_size, step_sizes.Rule):
        return step_size
    if isinstance(step_size, type) or not callable(step_size):
        return step_sizes.Constant(checks.number("step_size", step_size))
    schedule = tracing.lift(step_size, np.int32(0))
    if getattr(schedule.output, "shape", None) != ():
        raise TypeError("As a function, `step_size` must map the step count to one number, as a schedule does.")
    return step_sizes.Scheduled(schedule)

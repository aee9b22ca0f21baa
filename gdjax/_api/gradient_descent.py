"""`gradient_descent`: a fixed number of compiled steps."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from gdjax import step_sizes
from gdjax._api import pose
from gdjax._core import checks, implicit, loop, programs, sharding, tracing, tree
from gdjax._core.problem import Objective, Problem
from gdjax._core.result import Result, Status, warn_of_failure
from gdjax._core.tree import PyTree
from gdjax._descent import stored
from gdjax._descent.optimizer import Optimizer
from gdjax._descent.solver import OUTPUTS, Descent, State

_ADVICE = {
    Status.DIVERGED: "the iterates blew up or left the domain of f. Use a smaller `step_size` or learning rate, "
    "or leave it out, and check that f has a minimum."
}


def gradient_descent(
    f: Callable[..., Any],
    x0: PyTree,
    *,
    steps: int,
    step_size: Any = None,
    optimizer: Any = None,
    output: str = "average",
    data: Any = None,
    resume: Any = None,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    constraint: Any = None,
    penalty: Any = None,
    convex: bool = False,
    distance: Any = None,
    history: bool | int = False,
    progress: bool = False,
) -> Result:
    """Take T = `steps` steps of x ← P(x − α∇f(x)), and return the mean of x(0) .. x(T−1).

    Args:
        f: a JAX function, called as `f(x, *args)`, that returns one real number.
        x0: the start: an array or any pytree of arrays. It is projected first.
        steps: T.
        step_size: α, as a number, an optax schedule or a rule from `step_sizes`. By default `DoG()`.
        optimizer: any optax transformation, in place of `step_size`. It is given the gradient, and `value`,
            `grad` and `value_fn` if it wants them. Under a constraint it acts as in `transforms.constrain`.
        output: which point to return: "average", "weighted" (a mean that forgets early iterates), "last" or
            "best". Means suit convex f only.
        data: `Minibatches`. f is then called as `f(x, batch, *args)`. The result's value, residual and aux are
            means over all the rows, a history's are those of one batch, and there is no gap.
        resume: an earlier result's `state`, from which `steps` more are run. Repeat that call's other arguments.
        args: further arguments of f.
        has_aux: f returns `(value, aux)`, and `Result.aux` is aux at the returned point.
        constraint: a set from `sets`, a projection function, or a partial pytree of these.
        penalty: a penalty from `penalties`, or a partial pytree of them.
        convex: a promise that f is convex. With a bounded set or `distance`, it makes `Result.gap` finite.
        distance: a bound on ‖x0 − x*‖.
        history: record every step (True) or every so many steps (a number) in `Result.history`.
        progress: show a progress bar.

    Returns:
        A `Result`, whose status is COMPLETED unless the run failed. It never claims convergence.

    Raises:
        Interrupted: on Ctrl-C, with a `result` that can be resumed.

    >>> r = gradient_descent(lambda x: (x - 3) ** 2, 0.0, steps=2, step_size=0.25)
    >>> float(r.x), float(r.x_last)
    (0.75, 2.25)
    """
    steps = checks.count("steps", steps)
    every = pose.record_interval(history)
    if output not in OUTPUTS:
        raise ValueError(f"`output` must be one of {OUTPUTS}, but got {output!r}.")
    if optimizer is not None and step_size is not None:
        raise ValueError("Pass either `step_size` or `optimizer`. An optimizer holds its own learning rate.")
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
        data=data,
    )
    rule = _rule(step_size) if optimizer is None else None
    arrays = None if resume is None else stored.read(resume)

    def run(problem: Problem, rule: step_sizes.Rule | None, x: PyTree, arrays: dict[str, Any] | None) -> Result:
        problem = problem.replace(objective=problem.objective.prepare(steps))
        solver = Descent(problem, rule or Optimizer.of(optimizer, problem, x), output)
        state = _init(solver, x) if arrays is None else _resumed(solver, x, arrays, steps)
        result = loop.run(solver, state, steps, lambda state: _report(solver, state, x), every=every, progress=progress)
        return result if data is None else result.replace(**_measure(solver, result.x, result.status))

    result = sharding.automatic(run, problem.replace(eps=max(problem.eps, tree.eps(x0))), rule, x, arrays, like=x)
    warn_of_failure(result, _ADVICE)
    return result


def _resumed(solver: Descent, x: PyTree, arrays: dict[str, Any], steps: int) -> State:
    wanted = _blank.eval_shape(solver, x)
    if isinstance(solver.rule, Optimizer) and solver.rule.habits.shares:
        arrays = stored.with_forces(arrays, wanted)
    stored.check(arrays, wanted, solver.problem.dtypes)
    if not checks.is_traced(arrays["step"]) and int(arrays["step"]) + steps >= 2**31:
        raise ValueError(f"`steps` must keep a run below 2**31 steps in all, but {arrays['step']} were taken before.")
    return _unpack(solver, x, arrays)


_init, _measure = programs.jit(Descent.init), programs.jit(Descent.measure)


@programs.jit
def _blank(solver: Descent, x: PyTree) -> dict[str, jax.Array]:
    return stored.pack(_init(solver, x), solver.problem.dtypes)


@programs.jit
def _unpack(solver: Descent, x: PyTree, arrays: dict[str, Any]) -> State:
    return solver.resume(stored.unpack(arrays, _init(solver, x), solver.problem.dtypes))


@programs.jit
def _report(solver: Descent, state: State, x: PyTree) -> Result:
    result = solver.report(state, x)
    completed = result.status == int(Status.COMPLETED)
    outputs = implicit.only_if(completed, (result.x, result.x_last, result.value), (solver, x))
    result = result.replace(**dict(zip(("x", "x_last", "value"), outputs, strict=True)))
    return result.replace(state=stored.pack(state, solver.problem.dtypes))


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
    if isinstance(step_size, optax.GradientTransformation):
        raise TypeError("`step_size` got an optax transformation. Pass it as `optimizer`.")
    if isinstance(step_size, type) or not callable(step_size):
        return step_sizes.Constant(checks.number("step_size", step_size))
    schedule = tracing.lift(step_size, np.int32(0))
    if getattr(schedule.output, "shape", None) != ():
        raise TypeError("As a function, `step_size` must map the step count to one number, as a schedule does.")
    return step_sizes.Scheduled(schedule)

"""From the arguments that `gradient_descent` and `minimize` share, to a checked `Problem`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gdjax._core import checks, programs, sharding, tracing, tree
from gdjax._core.problem import Function, Objective, Problem
from gdjax._core.prox import Free
from gdjax._core.tree import PyTree
from gdjax.minibatches import Batched, Minibatches
from gdjax.sets.compose import compose


def pose(
    f: Callable[..., Any],
    x0: PyTree,
    x: PyTree,
    *,
    args: tuple[Any, ...],
    has_aux: bool,
    constraint: Any,
    penalty: Any,
    convex: bool,
    distance: Any,
    order: int,
    data: Any = None,
) -> Problem:
    """The problem on points like x, which is x0 in the dtypes that the method works in.

    `order` is the number of times that the method differentiates the gradient.
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function of x, but got {checks.describe(f)}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"`args` must be a tuple, but got {checks.describe(args)}. For one, write `args=(data,)`.")
    if data is not None and not isinstance(data, Minibatches):
        raise TypeError(
            f"`data` must be Minibatches(arrays, size=, key=), but got {checks.describe(data)}. "
            "To give f all the data at every step, use `args`."
        )
    term = compose(constraint, penalty, x) or Free()
    objective: Objective
    if isinstance(f, Objective):
        if args or has_aux or data:
            raise TypeError(f"{type(f).__name__} holds its own data, and takes no `args`, `data` or `has_aux`.")
        f.check(x)
        objective, eps = f, tree.eps(x)
    else:
        inputs = () if data is None else (data.example,)
        function = Function(_differentiate(_with_aux(f, has_aux), (x, *inputs), tuple(args), order))
        objective = function if data is None else Batched(function, data)
        eps = max(tree.eps(x), tree.eps(function.value_and_grad.output[0][0].dtype))
    if distance is not None:
        distance = checks.number("distance", distance, finite=False)
    dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(x0))
    # Nothing that is computed from a batch proves a gap.
    return Problem(objective, term, distance, data is None and (bool(convex) or objective.convex), dtypes, eps)


def record_interval(history: bool | int) -> int:
    """The steps between records, or 0 for none."""
    return int(history) if isinstance(history, bool) else checks.count("history", history)


def _differentiate(f: Callable[..., Any], inputs: tuple[Any, ...], args: tuple[Any, ...], order: int) -> tracing.Lifted:
    value = tracing.lift(f, *inputs, args=args)
    if value.program.mesh is None and value.program.shows_its_derivatives:
        # Differentiating takes several times as long as tracing, and this way an equal f does not repeat it.
        return tracing.lift(_value_and_grad, *inputs, args=(value,), order=order)
    with sharding.inside(value.program.mesh):  # JAX differentiates on Explicit axes only inside their mesh.
        return tracing.lift(jax.value_and_grad(f, has_aux=True), *inputs, args=args, order=order)


@programs.jit
def _value_and_grad(*arguments: Any) -> PyTree:
    *inputs, f = arguments
    return jax.value_and_grad(f, has_aux=True)(*inputs)


def _with_aux(f: Callable[..., Any], has_aux: bool) -> Callable[..., tuple[jax.Array, PyTree]]:
    def checked(*inputs: Any) -> tuple[jax.Array, PyTree]:
        output = f(*inputs)
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(f"With `has_aux=True`, f must return (value, aux), but gave {checks.describe(output)}.")
        value, aux = output if has_aux else (output, None)
        if isinstance(value, tuple):
            raise TypeError("f must return one number, but gave a tuple. For (value, aux), pass `has_aux=True`.")
        if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
            raise ValueError(f"f must return one number, but gave {checks.describe(value)}. Sum it, or take its mean.")
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(f"f must return a real floating-point number, but gave {jnp.result_type(value)}.")
        return jnp.asarray(value, jnp.result_type(value)), aux

    return checked

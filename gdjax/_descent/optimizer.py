"""An optax transformation as a rule of `gradient_descent`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gdjax._core import checks, tracing, tree
from gdjax._core.node import static
from gdjax._core.problem import Point, Problem
from gdjax._core.prox import Prox
from gdjax._core.tree import PyTree
from gdjax._descent import constrained
from gdjax.step_sizes import Rule


class Optimizer(Rule):
    """The transformation as traced programs, so that equal ones compile once. Its state is a flat dict."""

    start: tracing.Lifted
    update: tracing.Lifted
    term: Prox | None
    habits: constrained.Habits = static()

    proportional = False

    @classmethod
    def of(cls, optimizer: Any, problem: Problem, x: PyTree) -> "Optimizer":
        optimizer = with_extra_args(optimizer)
        layout: dict[str, Any] = {}

        def start(x: PyTree) -> dict[str, Array]:
            state = optimizer.init(x)
            # Lookahead expects its caller to keep a second, slow copy of x.
            state = (state, x) if isinstance(state, optax.LookaheadState) else state
            layout.update(structure=jax.tree.structure(state), names=list(tree.named(state)))
            return tree.named(state)

        def update(grad: PyTree, state: Any, x: PyTree, value: Array, value_fn: Any) -> tuple[PyTree, Any]:
            before = layout["structure"].unflatten([state[name] for name in layout["names"]])
            extra = {"value": value, "grad": grad, "value_fn": value_fn}
            if type(before) is tuple and before and isinstance(before[0], optax.LookaheadState):
                both, after = optimizer.update(grad, before[0], optax.LookaheadParams(x, before[1]), **extra)
                u, after = both.fast, (after, tree.add(before[1], both.slow))
            else:
                u, after = optimizer.update(grad, before, x, **extra)
            after = tree.named(after)
            return tree.cast_like(u, x), {name: _as(after[name], leaf.dtype) for name, leaf in state.items()}

        lifted = tracing.lift(start, x)
        number: Any = jax.ShapeDtypeStruct((), tree.real_dtype(x))
        merit = constrained.Merit(_first.eval_shape(problem), None if problem.free else x, number)
        stepping, habits = constrained.survey(update, x, lifted.output, x, number, merit)
        habits = habits.given(layout["structure"].unflatten(layout["names"]))
        return cls(lifted, stepping, None if problem.free else problem.term, habits)

    def init(self, x: PyTree) -> dict[str, Any]:
        memory = {"optimizer": {name: _as(leaf, jax.typeof(leaf).dtype) for name, leaf in self.start(x).items()}}
        if self.term is not None:
            memory["constraint"] = constrained.init(self.term, x, self.habits)
        return {**memory, "trials": jnp.int32(0)} if self.habits.searches else memory

    def step(self, memory: dict[str, Any], problem: Problem, point: Point, t: Array) -> tuple[PyTree, dict[str, Any]]:
        state, after = memory["optimizer"], {}
        if self.term is None:
            u, state = self._update(point.grad, state, point.x, point.value, constrained.Merit.plain(problem, point.x))
            x = tree.add(point.x, u)
        else:
            x, _, state, after["constraint"] = constrained.step(
                self._update, state, memory["constraint"], problem, point
            )
        if self.habits.searches:
            trials = sum(count for name, count in state.items() if name.endswith("num_linesearch_steps"))
            if self.term is not None:
                trials += after["constraint"]["search"]["trials"] - memory["constraint"]["search"]["trials"]
            after["trials"] = (memory["trials"] + trials).astype("int32")
        return x, {**after, "optimizer": state}

    def _update(self, grad: PyTree, state: Any, x: PyTree, value: Array, merit: Any) -> tuple[PyTree, Any]:
        return self.update(grad, state, x, value.astype(tree.real_dtype(x)), merit)


def with_extra_args(optimizer: Any) -> Any:
    """The transformation, checked, and ignoring the keyword arguments that it has no use for."""
    if isinstance(optimizer, type) or not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"`optimizer` must be an optax transformation, such as optax.adam(1e-3), "
            f"but got {checks.describe(optimizer)}."
        )
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)


@jax.jit
def _first(problem: Problem) -> Problem:
    return problem.at(0)


def _as(leaf: Any, dtype: Any) -> Array:
    """A state's leaf in a firm dtype, as a loop needs it."""
    return leaf if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(leaf, dtype)

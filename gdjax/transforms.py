"""Constraints and averaging as optax transformations, for a training loop of your own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gdjax._core import tree
from gdjax._core.node import static
from gdjax._core.problem import Objective, Point, Problem
from gdjax._core.prox import Free, Prox
from gdjax._core.tree import PyTree
from gdjax._descent import constrained
from gdjax._descent.optimizer import with_extra_args
from gdjax.averaging import POWERS, Mean
from gdjax.sets.compose import compose

__all__ = ["average_iterates", "averaged_params", "constrain"]


class ConstrainState(NamedTuple):
    inner_state: Any
    memory: dict[str, Any]


class AverageState(NamedTuple):
    terms: Array
    mean: Mean
    dtypes: PyTree
    """A zero in the dtype of each parameter."""


def constrain(optimizer: Any, constraint: Any = None, *, penalty: Any = None) -> optax.GradientTransformationExtraArgs:
    """The optimizer, with updates that keep the parameters in a set, and lead to the true constrained optimum.

    The optimizer is given g + n, where n estimates the force of the constraint. With its update u,
    z = x + u + ηn, x ← P(z) and n ← (z − x)/η. Around `optax.sgd` this is x ← P(x − αg). A box only clips.

    Args:
        optimizer: the whole chain that makes the updates, with its clipping, decay and learning rate.
        constraint: as for `gradient_descent`: a set, a projection function, or a partial pytree of these.
        penalty: a penalty, or a partial pytree of them. Leave it out of the loss.

    >>> from gdjax import sets
    >>> optimizer, x = constrain(optax.sgd(1.0), sets.L2Ball(5)), jnp.zeros(2)
    >>> updates, state = optimizer.update(jnp.array([-6.0, -8.0]), optimizer.init(x), x)
    >>> optax.apply_updates(x, updates)
    Array([3., 4.], dtype=float32)
    """
    inner = with_extra_args(optimizer)

    def init(params: PyTree) -> ConstrainState:
        params = jax.tree.map(jnp.asarray, params)
        state, term = inner.init(params), compose(constraint, penalty, params)
        if term is None:
            return ConstrainState(state, {})
        return ConstrainState(state, constrained.init(term, params, _habits(inner, params).given(state)))

    def update(grads: PyTree, state: ConstrainState, params: PyTree = None, **extra: Any) -> tuple[PyTree, Any]:
        params = _required("constrain", params, grads)
        term = compose(constraint, penalty, params)
        if term is None:
            updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
            return updates, ConstrainState(inner_state, {})
        searches = "search" in state.memory
        if searches and "value_fn" not in extra:
            raise TypeError("This optimizer evaluates the loss. Pass it as `update(..., value_fn=loss)`.")

        def propose(grad: PyTree, state: Any, x: PyTree, value: Array, merit: Any) -> tuple[PyTree, Any]:
            own = {"value": value, "grad": grad}
            own = {name: item for name, item in own.items() if searches or name in extra}
            if searches:
                own["value_fn"] = lambda y: constrained.merit_value(merit, tree.cast_like(y, x))
            return inner.update(grad, state, x, **{**extra, **own})

        problem = _problem(_bound(extra) if searches else None, term, params)
        # What a line search has cached of the loss belongs to its own trial point, and not to the parameters.
        point = problem.evaluate(params) if searches else Point(params, extra.get("value", 0.0), grads)
        x, updates, inner_state, memory = constrained.step(propose, state.inner_state, state.memory, problem, point)
        bound = {i for _, at in constrained.parts(term, x) for i in at.leaves}
        triples = enumerate(zip(*map(jax.tree.leaves, (params, x, updates)), strict=True))
        leaves = [_difference(old, new) if i in bound or searches else u for i, (old, new, u) in triples]
        return jax.tree.unflatten(jax.tree.structure(params), leaves), ConstrainState(inner_state, memory)

    return optax.GradientTransformationExtraArgs(init, update)


def average_iterates(output: str = "average") -> optax.GradientTransformation:
    """Keep the mean of the parameters x(0) .. x(T−1) that `update` was given, and change no update.

    With `output="weighted"` the mean forgets early iterates. Read it with `averaged_params`.

    >>> optimizer, x = optax.chain(optax.sgd(1.0), average_iterates()), jnp.array(0.0)
    >>> state = optimizer.init(x)
    >>> for _ in range(3):
    ...     updates, state = optimizer.update(jnp.array(-1.0), state, x)
    ...     x = optax.apply_updates(x, updates)
    >>> float(x), float(averaged_params(state))
    (3.0, 1.0)
    """
    if output not in POWERS:
        raise ValueError(f"`output` must be one of {tuple(POWERS)}, but got {output!r}.")

    def init(params: PyTree) -> AverageState:
        # Copies, so that a training step may donate both the parameters and the state.
        params = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), params)
        return AverageState(jnp.int32(0), Mean.start(params), jax.tree.map(lambda p: jnp.zeros((), p.dtype), params))

    def update(updates: PyTree, state: AverageState, params: PyTree = None) -> tuple[PyTree, AverageState]:
        params = _required("average_iterates", params, updates)
        mean = state.mean.include(params, state.terms, POWERS[output]).settle()
        return updates, AverageState(optax.safe_increment(state.terms), mean, state.dtypes)

    return optax.GradientTransformation(init, update)


def averaged_params(state: Any, params: PyTree = None) -> PyTree:
    """The mean that `average_iterates` keeps, from anywhere inside an optimizer's state.

    Under `optax.partition` the means of the groups are put together. Leaves in none come from `params`.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, AverageState))
    means = [tree.cast_like(node.mean.value, node.dtypes) for node in nodes if isinstance(node, AverageState)]
    if not means:
        raise ValueError("`state` holds no mean. Add `average_iterates()` to the optimizer's chain.")

    def choose(path: Any, *options: Any) -> Any:
        found = [leaf for leaf in options[: len(means)] if not isinstance(leaf, optax.MaskedNode)]
        if len(found) > 1:
            raise ValueError("`state` holds several means of the same parameters. Pass the part with one of them.")
        if not found and params is None:
            raise ValueError(f"No mean covers `params{jax.tree_util.keystr(path)}`. Pass `params` to fill it in.")
        return found[0] if found else options[-1]

    trees = means if params is None else [*means, params]
    return jax.tree.map_with_path(choose, *trees, is_leaf=lambda node: isinstance(node, optax.MaskedNode))


class _Loss(Objective):
    function: Any = static()

    def evaluate(self, x: PyTree) -> Point:
        value, grad = jax.value_and_grad(self.function)(x)
        return Point(x, value, jax.tree.map(jnp.conj, grad))


def _problem(loss: Callable[[PyTree], Array] | None, term: Prox, x: PyTree) -> Problem:
    return Problem(_Loss(loss), term, None, False, (), tree.eps(x))


def _bound(extra: dict[str, Any]) -> Callable[[PyTree], Array]:
    """`value_fn` with the keyword arguments that it names, as optax calls it."""
    names = list(inspect.signature(extra["value_fn"]).parameters)[1:]
    return functools.partial(extra["value_fn"], **{name: extra[name] for name in names if name in extra})


def _habits(optimizer: Any, params: PyTree) -> constrained.Habits:
    def update(grad: PyTree, _: None, x: PyTree, value: Array, value_fn: Any) -> Any:
        return optimizer.update(grad, optimizer.init(x), x, value=value, grad=grad, value_fn=value_fn)

    merit = constrained.Merit.plain(_problem(lambda x: tree.dot(x, x), Free(), params), params)
    try:
        return constrained.survey(update, params, None, params, merit.size, merit)[1]
    except TypeError:  # It wants keyword arguments of its own, so assume the worst.
        return constrained.Habits(searches=False, mixes=True, shares=True)


def _difference(old: Array, new: Array) -> Array:
    """new − old, shortened where rounding would carry their sum past `new`, and so over a bound."""
    update = new - old
    if jnp.iscomplexobj(update):
        return update
    past = jnp.sign((old + update) - new) * jnp.sign(update) > 0
    return jnp.where(past, update * (1 - float(jnp.finfo(update.dtype).eps)), update)


def _required(name: str, params: PyTree, updates: PyTree) -> PyTree:
    """The parameters that have an update. Equinox's users pass the whole model, and None for the rest."""
    if params is None:
        raise ValueError(f"`{name}` needs the parameters. Call `update(grads, state, params)`.")
    return jax.tree.map(lambda u, p: u if u is None else jnp.asarray(p), updates, params, is_leaf=lambda u: u is None)

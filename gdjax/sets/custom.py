"""Sets and penalties that users wrote, traced afresh on each call so that equal ones compile once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import checks, tracing, tree
from gdjax._core.node import static
from gdjax._core.prox import Prox
from gdjax._core.tree import PyTree
from gdjax.sets import layout, numerics
from gdjax.sets.base import Set, is_built_in

_ENTRYWISE = frozenset(
    {"abs", "broadcast_in_dim", "clamp", "convert_element_type", "ge", "gt", "jit", "le", "lt", "max", "min", "neg"}
    | {"select_n"}
)


class Custom(Prox):
    """A user's term as traced programs. They take the dtypes of x, and one scalar step."""

    proximal: tracing.Lifted
    evaluate: tracing.Lifted | None
    bound: tracing.Lifted | None
    is_convex: bool = static()

    def prox(self, x: PyTree, step: Any) -> PyTree:
        like, step = self.proximal.output, step if layout.is_scalar(step) else numerics.least(step)
        return tree.cast_like(self.proximal(tree.cast_like(x, like), jnp.asarray(step, tree.real_dtype(like))), x)

    def value(self, x: PyTree) -> Array:
        return super().value(x) if self.evaluate is None else self.evaluate(tree.cast_like(x, self.proximal.output))

    def metric(self, step: PyTree) -> PyTree:
        return step if self.separable else super().metric(step)

    @property
    def separable(self) -> bool:
        """A projection of one array by entrywise operations, such as a clip, is the same in any diagonal metric."""
        one_array = len(jax.tree.leaves(self.proximal.output)) == 1
        return self.evaluate is None and one_array and self.proximal.program.primitives <= _ENTRYWISE

    def conjugate(self, v: PyTree, x: PyTree) -> Array:
        if self.bound is None:
            return super().conjugate(v, x)
        return self.bound(*(tree.cast_like(y, self.proximal.output) for y in (v, x)))

    @property
    def bounded(self) -> bool:
        return self.bound is not None

    @property
    def convex(self) -> bool:
        return self.is_convex


def prepare(name: str, term: Any, x: PyTree) -> Prox:
    """A set, a penalty or a projection function, checked against x and ready to be an argument of `jit`."""
    if isinstance(term, Prox) and is_built_in(type(term)):
        return term.bind(x)
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=_sharding(leaf)), x)
    if not isinstance(term, Prox):
        return Custom(_lift_prox(name, lambda y, step: term(y), like, ()), None, None, False)
    term, kind = term.bind(x), type(term)
    # Declared fields are data, so that new numbers compile nothing. Attributes set by hand are captured.
    args = (term,) if vars(term).keys() <= {field.name for field in dataclasses.fields(term)} else ()

    def method(name: str) -> Callable[..., Any]:
        return (lambda *inputs: getattr(inputs[-1], name)(*inputs[:-1])) if args else getattr(term, name)

    is_set, project = issubclass(kind, Set), method("project")
    prox = (lambda y, step, *rest: project(y, *rest)) if is_set else method("prox")
    conjugate = f"{name}.{'support' if is_set else 'conjugate'}"
    return Custom(
        _lift_prox(name, prox, like, args),
        None if is_set else _lift_number(f"{name}.value", method("value"), (like,), args),
        _lift_number(conjugate, method("conjugate"), (like, like), args) if term.bounded else None,
        bool(term.convex),
    )


def _sharding(leaf: Array) -> Any:
    sharding = jax.typeof(leaf).sharding
    return None if sharding.mesh.empty else sharding


def _lift_prox(name: str, prox: Callable[..., PyTree], like: PyTree, args: tuple[Any, ...]) -> tracing.Lifted:
    def checked(x: PyTree, *rest: Any) -> PyTree:
        result = prox(x, *rest)
        have, want = ((jax.tree.structure(y), [jnp.shape(v) for v in jax.tree.leaves(y)]) for y in (result, x))
        if have != want:
            raise ValueError(
                f"`{name}` must return a point like x, {want[0]} with shapes {want[1]}, but returned "
                f"{have[0]} with shapes {have[1]}. It should map x to the nearest allowed point."
            )
        if any(jnp.result_type(leaf).kind == "b" for leaf in jax.tree.leaves(result)):
            raise TypeError(f"`{name}` returned booleans. It should map x to the nearest allowed point.")
        return tree.cast_like(result, x)

    return tracing.lift(checked, like, jax.ShapeDtypeStruct((), tree.real_dtype(like)), args=args, order=1)


def _lift_number(name: str, fn: Callable[..., Any], like: tuple[PyTree, ...], args: tuple[Any, ...]) -> tracing.Lifted:
    def checked(*points: PyTree) -> Array:
        result = fn(*points)
        if result is None or jnp.shape(result) != ():
            raise ValueError(f"`{name}` must return one number, but returned {checks.describe(result)}. Sum it.")
        return jnp.asarray(result, tree.real_dtype(points[0]))

    return tracing.lift(checked, *like, args=args)

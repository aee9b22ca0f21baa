"""Where a set or a penalty sits in x: at a subtree, on each slice along an axis, or on one long vector."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, frames, tree
from gdjax._core.tree import PyTree

Axis = int | tuple[int, ...] | None


def place(
    name: str, spec: PyTree, x: PyTree, is_item: Callable[[Any], bool], start: int = 0
) -> Iterator[tuple[str, Any, PyTree, int]]:
    """For each item of a partial pytree: its name, itself, the subtree of x there, and its first leaf's index."""
    if spec is None:
        return
    if is_item(spec) or is_leaf(spec):
        yield name, spec, x, start
        return
    parts = {}
    for key, (_, child) in _children(x).items():
        parts[key] = child, start
        start += len(jax.tree.leaves(child))
    for key, (label, child) in _children(spec).items():
        if key in parts and parts[key][0] is not None:
            yield from place(name + label, child, parts[key][0], is_item, parts[key][1])
        elif jax.tree.leaves(child, is_leaf=is_item):
            has = f"has only {[key for key in parts if parts[key][0] is not None]}" if parts else "is one array"
            raise ValueError(f"`{name}{label}` names a part that x lacks: there x {has}. Mirror x's structure.")


def is_leaf(node: Any) -> bool:
    return jax.tree_util.all_leaves([node])


def _children(node: PyTree) -> dict[Any, tuple[str, PyTree]]:
    """By bare key, so that a dict can name the fields of a dataclass or the places of a tuple."""
    if is_leaf(node) or node is None:
        return {}
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    keys = [getattr(key, "key", getattr(key, "name", getattr(key, "idx", key))) for (key,), _ in pairs]
    return {key: (jax.tree_util.keystr(path), child) for key, (path, child) in zip(keys, pairs, strict=True)}


def data(name: str, value: PyTree, *, finite: bool = True, real: bool = True) -> PyTree:
    """A pytree of numbers that a set holds. Host data stays on the host, with all its precision."""

    def convert(leaf: Any) -> Any:
        leaf = leaf.todense() if hasattr(leaf, "todense") else leaf
        array = frames.as_array(name, leaf)
        if array.dtype.kind in "OSUMm" or (real and array.dtype.kind == "c"):
            raise TypeError(f"`{name}` must hold {'real ' * real}numbers, but got {checks.describe(leaf)}.")
        if checks.is_traced(array):
            return array * 1.0
        floating = jnp.issubdtype(array.dtype, jnp.inexact)
        host = np.asarray(array, None if floating else float)
        if np.isnan(host).any() or (finite and np.isinf(host).any()):
            raise ValueError(f"`{name}` holds NaN{' or inf' * finite}. Replace those entries with numbers.")
        if host.ndim == 0:
            return host.item()
        return array if floating and isinstance(array, jax.Array) else host.copy()

    return jax.tree.map(convert, value, is_leaf=lambda v: checks.is_number_list(v) or hasattr(v, "todense"))


def spread(name: str, value: PyTree, x: PyTree, default: float) -> list[Any]:
    """A partial pytree of arrays as one for each leaf of x, checked to broadcast to it."""
    leaves = jax.tree.leaves(x)
    values: list[Any] = [default] * len(leaves)
    if isinstance(value, tuple | list) and is_leaf(x):
        value = stack(jax.tree.map(lambda v: default if v is None else v, value, is_leaf=lambda v: v is None))
    for label, item, part, start in place(name, value, x, is_leaf):
        for i, leaf in enumerate(jax.tree.leaves(part), start):
            have, want = np.shape(item), np.shape(leaf)
            if len(have) > len(want) or any(a not in (1, b) for a, b in zip(have[::-1], want[::-1], strict=False)):
                raise ValueError(f"`{label}` has shape {have}, which does not broadcast to x's shape {want}.")
            values[i] = item
    return values


def stack(value: PyTree) -> Any:
    """Nested sequences as one array, on the host unless they are traced."""
    return jnp.asarray(value) if checks.is_traced(value) else np.asanyarray(value)


def fit(name: str, value: PyTree, x: PyTree, default: float) -> PyTree:
    """`spread`, in the structure and dtypes of x."""
    return tree.cast_like(jax.tree.unflatten(jax.tree.structure(x), spread(name, value, x, default)), x)


def is_scalar(step: Any) -> bool:
    return isinstance(step, numbers.Number) or getattr(step, "shape", None) == ()


def steps(step: Any, x: PyTree) -> PyTree:
    """A step for each leaf of x, in the leaf's real dtype."""
    each = jax.tree.map(lambda _: step, x) if is_scalar(step) else step
    return jax.tree.map(lambda leaf, s: jnp.asarray(jnp.real(s), jnp.finfo(leaf.dtype).dtype), x, each)


def axis(value: Any) -> Axis:
    """The `axis` argument, checked."""
    many = value if isinstance(value, tuple | list) else (value,)
    if value is not None and not all(isinstance(a, numbers.Integral) and not isinstance(a, bool) for a in many):
        raise TypeError(f"`axis` must be an integer, a tuple of them or None, but got {checks.describe(value)}.")
    return None if value is None else tuple(map(int, many)) if many is value else int(value)


def check_axis(owner: object, axis: Axis, x: PyTree) -> None:
    for leaf in jax.tree.leaves(x) if axis is not None else ():
        if not all(-leaf.ndim <= a < leaf.ndim for a in np.atleast_1d(np.asarray(axis))):
            raise ValueError(
                f"{type(owner).__name__} has `axis`={axis}, but x has a leaf of shape {leaf.shape}. "
                "Choose another axis, or name the leaves that it is for in a partial pytree."
            )


def axes(axis: Axis, leaf: Array) -> list[int]:
    return [a % leaf.ndim for a in np.atleast_1d(np.asarray(axis)).tolist()]


def check_real(owner: object, x: PyTree) -> None:
    if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(x)):
        raise ValueError(
            f"{type(owner).__name__} needs a real x, but x is complex. Hold its real and imaginary parts apart."
        )


def along(axis: Axis, fn: Callable[..., PyTree], x: PyTree, *others: PyTree) -> PyTree:
    """`fn(x, *others)` on all of x at once if `axis` is None, else on each slice along it of each leaf.

    Each of `others` is None, or a pytree that broadcasts to x.
    """
    if axis is None:
        return fn(x, *others)

    def on_leaf(leaf: Array, *rest: Any) -> Array:
        inner = axes(axis, leaf)
        outer = [a for a in range(leaf.ndim) if a not in inner]
        mapped = fn
        for _ in outer:
            mapped = jax.vmap(mapped)
        full = jax.tree.map(lambda a: jnp.zeros_like(leaf, a.dtype) + a, rest)
        result = mapped(*jax.tree.map(lambda a: a.transpose(outer + inner), (leaf, *full)))
        return result.transpose(np.argsort(outer + inner).tolist()) if result.ndim == leaf.ndim else result

    rests = [jax.tree.map(lambda _: None, x) if other is None else other for other in others]
    return jax.tree.map(lambda leaf, *rest: on_leaf(leaf, *rest) if leaf.size else leaf, x, *rests)


def gather(leaf: Array) -> Array:
    """The leaf whole on each device. On explicit meshes JAX will not factor or contract it otherwise."""
    sharding = jax.typeof(leaf).sharding
    return jax.sharding.reshard(leaf, sharding.update(spec=jax.P())) if any(sharding.spec) else leaf


def scatter(leaf: Array, like: Array) -> Array:
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(leaf, sharding) if any(sharding.spec) else leaf


def ravel(x: PyTree) -> Array:
    """All entries as one vector, of the widest dtype."""
    return jnp.concatenate([gather(leaf).ravel() for leaf in jax.tree.leaves(x)])


def unravel(vector: Array, like: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(like)
    pieces = jnp.split(vector, np.cumsum([leaf.size for leaf in leaves])[:-1])

    def shaped(piece: Array, leaf: Array) -> Array:
        return scatter((piece if jnp.iscomplexobj(leaf) else piece.real).reshape(leaf.shape).astype(leaf.dtype), leaf)

    return jax.tree.unflatten(structure, map(shaped, pieces, leaves))

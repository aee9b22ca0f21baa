"""Solvers run on meshes with Auto axes, where the compiler places every array, whatever the caller's mesh is.

On Explicit axes each reshape, product and loop would have to state its layout. So an entry point crosses over
once, with `automatic`, and a user's function, which was traced on the caller's mesh, crosses back for each call.
Crossing changes the type of an array and moves no data.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gdjax._core import tree
from gdjax._core.tree import PyTree


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `vmap`, `grad` or another transformation."""
    here = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return here != core.get_opaque_trace_state()


def automatic(fn: Callable[..., PyTree], *args: PyTree, like: PyTree = None) -> PyTree:
    """`fn(*args)`, with every Explicit axis made Auto while it runs. Without such axes it is just that call.

    `args` must hold all the arrays that `fn` uses. Each output is laid out as the leaf of `like` that has its
    shape and the most similar path, or else replicated.
    """
    arrays = [leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)]
    mesh: Any = explicit_mesh(map(jax.typeof, arrays))
    if mesh is None:
        return fn(*args)
    if not is_tracing():
        placed = [a.sharding.mesh for a in arrays if isinstance(a.sharding, NamedSharding)]
        mesh = next((m for m in placed if m.abstract_mesh == mesh), None) or jax.sharding.get_mesh()
    layouts = {path: jax.typeof(leaf) for path, leaf in tree.named(like).items()}

    def restore(path: Any, leaf: Any) -> Any:
        name = _letters(jax.tree_util.keystr(path))
        fits = [other for other, aval in layouts.items() if aval.shape == np.shape(leaf)]
        model = max(fits, key=lambda other: name.endswith(_letters(other)) * len(other), default=None)
        return _cast(leaf, mesh, P() if model is None else layouts[model].sharding.spec)

    auto = _with_auto_axes(mesh)
    with inside(auto):
        outputs = fn(*jax.tree.map(lambda leaf: _cast(leaf, auto) if _is_explicit(leaf) else leaf, args))
    with inside(mesh):
        return jax.tree.map_with_path(restore, outputs)


def as_traced(fn: Callable[..., list[Any]], mesh: AbstractMesh | None, avals: Sequence[Any], inputs: list[Any]) -> Any:
    """`fn(*inputs)`, for a function that was traced on these types and this Explicit mesh."""
    if mesh is None or jax.sharding.get_abstract_mesh() != (auto := _with_auto_axes(mesh)):
        return fn(*inputs)
    with inside(mesh):
        outputs = fn(*(_cast(leaf, mesh, aval.sharding.spec) for leaf, aval in zip(inputs, avals, strict=True)))
    return [_cast(leaf, auto) for leaf in outputs]


def inside(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """The context of a mesh, concrete or abstract, if there is one."""
    if mesh is None:
        return contextlib.nullcontext()
    return jax.set_mesh(mesh) if isinstance(mesh, Mesh) else jax.sharding.use_abstract_mesh(mesh)


def explicit_mesh(avals: Iterable[Any]) -> AbstractMesh | None:
    """The mesh of the context or of these types, if it has Explicit axes."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals if hasattr(aval, "sharding"))]
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def is_spread(arrays: PyTree) -> bool:
    """Whether any of the arrays lies on several devices, where a factorisation would gather it."""
    return any(jax.typeof(a).sharding.mesh.size > 1 for a in jax.tree.leaves(arrays) if isinstance(a, jax.Array))


def of_rows(array: Array, rows: int) -> P | None:
    """The layout for some rows of an array: its own, unless they are too few to share out evenly."""
    known = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
    if not isinstance(known, NamedSharding) or not any(known.spec):
        return None
    first, *others = known.spec
    parts = math.prod(known.mesh.shape[axis] for axis in jax.tree.leaves(first))
    return P(None if rows % parts else first, *others)


def stand_in(array: Array, shape: tuple[int, ...], layout: P | None) -> jax.ShapeDtypeStruct:
    """The type of an array like this one, of another shape. Only on Explicit axes is the layout part of it."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.ShapeDtypeStruct(shape, array.dtype, sharding=None if mesh.empty else NamedSharding(mesh, layout or P()))


def lay_out(array: Array, layout: P | None) -> Array:
    """Ask the compiler for a layout on Auto axes."""
    mesh = jax.typeof(array).sharding.mesh
    if layout is None or not mesh.are_all_axes_auto:
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, layout))


def agreement(arrays: PyTree) -> Callable[..., list[int]]:
    """A function that gives the least of each of its numbers over the processes that hold these arrays."""
    if jax.process_count() == 1 or all(getattr(a, "is_fully_addressable", True) for a in jax.tree.leaves(arrays)):
        return lambda *numbers: list(numbers)
    return lambda *numbers: multihost_utils.process_allgather(np.array(numbers, "int32")).min(axis=0).tolist()


def to_host(array: Any) -> np.ndarray:
    """All of an array, of which other processes may hold parts."""
    here = array.is_fully_addressable or array.is_fully_replicated
    return np.asarray(array if here else multihost_utils.process_allgather(array, tiled=True))


def _is_explicit(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and AxisType.Explicit in jax.typeof(leaf).sharding.mesh.axis_types


def _with_auto_axes(mesh: Any) -> Any:
    types = tuple(AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    return mesh.update(axis_types=types)


def _cast(leaf: Any, mesh: Any, spec: Any = None) -> Any:
    """The leaf on the same devices under other axis types. With no `spec` it stays where it is."""
    if not isinstance(mesh, Mesh):
        return jax.sharding.reshard(leaf, NamedSharding(mesh, spec or P()))
    layout = NamedSharding(mesh, leaf.sharding.spec if spec is None else spec)
    return jax.device_put(leaf, layout) if isinstance(leaf, jax.Array) else leaf


def _letters(path: str) -> str:
    return "".join(filter(str.isalnum, path))

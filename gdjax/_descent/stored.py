"""`Result.state`: the one format that outlives a process. It is a flat dict of plain arrays.

Version 2 has these entries, where a name in brackets stands for one entry per leaf, followed by the leaf's path.

    version, step          integers
    precision              the mantissa bits of each leaf of x0
    [x], [start]           the iterate, and the projected x0
    start_value            f there
    [mean.KIND.high/low]   the two parts of each running mean
    [best], best_value     for `output="best"`
    [cut.KIND....], refuted   the tangent planes behind the gap, and whether they contradict convexity
    [rule.NAME]            what the step rule or the optimizer remembers

There is no status: a run that diverged is stored at its last sound step. A batch depends on the step alone.
A change to any name or meaning needs a new version, and a way to read the old one. Version 1 lacks only the
force of a box under an optimizer with a global clip.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, tree
from gdjax._core.certificate import Cut
from gdjax._core.result import RUNNING, Status
from gdjax._core.tree import PyTree
from gdjax._descent.solver import State
from gdjax.averaging import Mean

VERSION = 2
_CAUSES = {
    "x": "x0 has another structure, shape or dtype",
    "precision": "x0 has another structure or dtype",
    "rule": "the `optimizer` or `step_size` is of another kind, or the constraint or penalty that it works under",
    "mean": "`output`, `convex` or `distance` differs",
    "best": "`output` differs",
    "cut": "`output`, `convex`, `distance` or the constraint differs",
}


def _walk(state: State, visit: Callable[[str, Array], Array]) -> State:
    """Replace each stored array by `visit(name, array)`. The format's names are all here."""

    def each(name: str, value: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, leaf: visit(name + jax.tree_util.keystr(path), leaf), value)

    def mean(name: str, value: Mean, part: Callable[[str, Any], Any]) -> Mean:
        return Mean(part(f"{name}.high", value.high), part(f"{name}.low", value.low))

    def cut(name: str, c: Cut) -> Cut:
        return Cut(each(f"{name}.height", c.height), each(f"{name}.slope", c.slope), each(f"{name}.scale", c.magnitude))

    def point(name: str, value: dict[str, Any]) -> dict[str, Any]:
        return {"x": each(name, value["x"]), "value": each(f"{name}_value", value["value"])}

    def memory(name: str, value: Any) -> Any:
        if not isinstance(value, dict) or name == "rule.origin":
            return each(name, value)
        join = lambda key: name + key if name == "rule.optimizer" else f"{name}.{key}"  # noqa: E731
        return {key: memory(join(key), item) for key, item in value.items()}

    return state._replace(
        step=each("step", state.step),
        x=each("x", state.x),
        start=point("start", state.start),
        memory=memory("rule", state.memory),
        means={kind: mean(f"mean.{kind}", value, each) for kind, value in state.means.items()},
        best=state.best and point("best", state.best),
        cuts={kind: mean(f"cut.{kind}", value, cut) for kind, value in state.cuts.items()},
        refuted=each("refuted", state.refuted),
    )


def pack(state: State, dtypes: tuple[Any, ...]) -> dict[str, Array]:
    stored = {"version": jnp.int32(VERSION), "precision": jnp.asarray(_precision(dtypes))}

    def put(name: str, leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            stored[name] = jax.random.key_data(leaf)
        else:  # NumPy's files cannot hold bfloat16.
            stored[name] = tree.widen(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
        return leaf

    _walk(state, put)
    return stored


def unpack(stored: dict[str, Array], like: State, dtypes: tuple[Any, ...]) -> State:
    """The state that was packed, RUNNING unless it has a traced version that `read` could not refuse."""

    def get(name: str, leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(stored[name], impl=jax.random.key_impl(leaf))
        return jnp.asarray(stored[name], leaf.dtype)

    fits = (
        (stored["version"] >= 1) & (stored["version"] <= VERSION) & jnp.all(stored["precision"] == _precision(dtypes))
    )
    return _walk(like, get)._replace(status=jnp.where(fits, RUNNING, int(Status.BAD_START)).astype("int32"))


def read(stored: Any) -> dict[str, Any]:
    """`resume` as a dict of arrays, refused unless its version is known."""
    if not isinstance(stored, Mapping) or "version" not in stored:
        raise TypeError(
            f"`resume` must be the `state` of an earlier result, but got {checks.describe(stored)}"
            + (" with no version." if isinstance(stored, Mapping) else ". Pass `resume=result.state`.")
        )
    stored = {name: leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for name, leaf in stored.items()}
    if not checks.is_traced(stored["version"]) and not np.isin(stored["version"], (1, VERSION)).all():
        raise ValueError(
            f"`resume` has format version {stored['version']}, but this gdjax reads versions up to {VERSION}. "
            "Use the release that wrote it, or a later one."
        )
    return stored


def with_forces(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """A state of version 1, with the forces that it lacks at 0, where a new run has them."""
    if not checks.is_traced(stored["version"]) and np.any(np.asarray(stored["version"]) != 1):
        return stored
    forces = {name: like for name, like in wanted.items() if name.startswith("rule.constraint.forces")}
    return {name: np.zeros(like.shape, like.dtype) for name, like in forces.items()} | stored


def check(stored: dict[str, Any], wanted: dict[str, Any], dtypes: tuple[Any, ...]) -> None:
    """Refuse a state unless it has the names, shapes and dtypes that are wanted."""

    def kind(entries: dict[str, Any], name: str) -> str:
        return f"{entries[name].dtype}{list(entries[name].shape)}" if name in entries else "nothing"

    wrong = [name for name in {*stored, *wanted} if kind(stored, name) != kind(wanted, name)]
    if wrong:
        groups = {name: next((g for g in _CAUSES if str(name).startswith(g)), "") for name in wrong}
        name = min(wrong, key=lambda name: ([*_CAUSES, ""].index(groups[name]), str(name)))
        raise ValueError(
            f"`resume` does not fit this call: under {name!r} it has {kind(stored, name)}, where the call needs "
            f"{kind(wanted, name)}. Most likely {_CAUSES.get(groups[name], 'f returns another dtype')}. "
            "Repeat the arguments of the run that made it, or start afresh from its `x_last`."
        )
    if not checks.is_traced(stored["precision"]) and np.any(np.asarray(stored["precision"]) != _precision(dtypes)):
        raise ValueError(f"`resume` does not fit this call: {_CAUSES['precision']}. Pass x0 as it was then.")


def _precision(dtypes: tuple[Any, ...]) -> np.ndarray:
    return np.array([jnp.finfo(dtype).nmant for dtype in dtypes], "int32")

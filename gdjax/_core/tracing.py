"""Turn a Python function into a pytree: its captured arrays are leaves, its program is static.

`jit` caches by the identity of a function, so it recompiles for each new lambda and answers a rebound global
from a stale cache. Here the function is traced on every call and programs are compared by structure.
All handling of jaxprs is in this file.
"""

import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gdjax._core import frames, sharding
from gdjax._core.node import Node, static
from gdjax._core.sharding import is_tracing
from gdjax._core.traits import Traits
from gdjax._core.tree import PyTree

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_LABELS = ("name", "out_trees")  # parameters that do not change what an equation computes
_RULE_THUNKS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd")


class Program:
    """A jaxpr without its constants, equal to any other that computes the same thing."""

    def __init__(self, jaxpr: core.Jaxpr, out_tree: Any, order: int) -> None:
        self.jaxpr, self.out_tree = jaxpr, out_tree
        self.mesh = sharding.explicit_mesh(var.aval for var in jaxpr.invars)
        self._key = (_structure(jaxpr, order), out_tree, self.mesh)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._hash == other._hash and self._key == other._key

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        """The names of the operations that it applies to floating-point numbers."""
        return _names(_equations(self.jaxpr))

    @property
    def shows_its_derivatives(self) -> bool:
        """Whether equal programs have equal derivatives. A rule of the caller's may read anything."""
        return all(_is_stock(eqn) for eqn in _equations(self.jaxpr) if eqn.primitive.name in _CUSTOM_RULES)

    def traits(self, constants: int) -> Traits:
        """Of the function of all but the first few inputs."""
        return _traits(self, constants)


class Lifted(Node):
    """A traced function, callable on arguments of the shapes and dtypes that it was traced with."""

    constants: list[Any]
    program: Program = static()

    def __call__(self, *args: PyTree) -> PyTree:
        jaxpr, inputs = self.program.jaxpr, [*self.constants, *jax.tree.leaves(args)]
        run = functools.partial(jax.core.eval_jaxpr, jaxpr, [])
        outputs = sharding.as_traced(run, self.program.mesh, [var.aval for var in jaxpr.invars], inputs)
        return jax.tree.unflatten(self.program.out_tree, outputs)

    @property
    def output(self) -> PyTree:
        """The shapes and dtypes of what it returns."""
        return jax.tree.unflatten(self.program.out_tree, [v.aval for v in self.program.jaxpr.outvars])


def lift(fn: Callable[..., PyTree], *examples: PyTree, args: tuple[Any, ...] = (), order: int = 0) -> Lifted:
    """Trace `fn(*examples, *args)` into a pytree that is called on arguments like the examples.

    Arrays and floats in `args` become constants; anything else in them (integers, strings) is fixed.
    `order` is the number of times that the package will differentiate the result.
    """
    leaves, treedef = jax.tree.flatten(args)
    data = {i: array for i, leaf in enumerate(leaves) if (array := _as_data(leaf)) is not None}

    def wrapper(data: dict[int, Any], *inputs: PyTree) -> PyTree:  # new on each call, so never cached
        return fn(*inputs, *jax.tree.unflatten(treedef, [data.get(i, leaf) for i, leaf in enumerate(leaves)]))

    closed, shapes = jax.make_jaxpr(wrapper, return_shape=True)(data, *examples)
    if _hides_constants(closed.jaxpr):
        # Opening the jitted calls brings the arrays that they captured to the surface.
        replay = functools.partial(_replay, closed.jaxpr, apply=_bind)
        consts = list(closed.consts)
        closed = jax.make_jaxpr(lambda inputs: replay(consts + inputs))(jax.tree.leaves((data, examples)))
    inner = closed.jaxpr
    inputs = [*inner.constvars, *inner.invars]
    jaxpr = core.Jaxpr([], inputs, inner.outvars, inner.eqns, inner.effects, inner.debug_info.with_unknown_names())
    # A caller's transformation may take two more derivatives, which run deeper custom rules.
    program = Program(jaxpr, jax.tree.structure(shapes), order + 2 * is_tracing())
    constants = [*closed.consts, *data.values()]
    return Lifted([jnp.asarray(c) if isinstance(c, np.ndarray) else c for c in constants], program)


def _as_data(leaf: Any) -> Any:
    """A float or a numeric array, or None for anything else."""
    if isinstance(leaf, float | complex | jax.Array):
        return leaf
    if not hasattr(leaf, "__array__") or isinstance(leaf, type):
        return None
    array = frames.as_array("args", leaf)
    return None if array.dtype.kind in "OSUMm" else array


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    return (inner for eqn in jaxpr.eqns for inner in _with_nested(eqn))


def _with_nested(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """The equation and all within it, but for the insides of functions with their own derivative."""
    yield eqn
    if eqn.primitive.name not in _CUSTOM_RULES:
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _names(equations: Iterator[core.JaxprEqn]) -> frozenset[str]:
    return frozenset(eqn.primitive.name for eqn in equations if any(_is_float(v.aval) for v in eqn.invars))


def _bind(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return outputs if eqn.primitive.multiple_results else [outputs]


def _hides_constants(jaxpr: core.Jaxpr) -> bool:
    calls = (eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "jit")
    return any(call.consts or _hides_constants(call.jaxpr) for call in calls)


def _replay(jaxpr: core.Jaxpr, inputs: list[Any], apply: Callable[[core.JaxprEqn, list[Any]], list[Any]]) -> list[Any]:
    """Run a jaxpr on its constants and arguments with its jitted calls opened, and `apply` for each other equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Any) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        given, call = read(eqn.invars), eqn.params["jaxpr"] if eqn.primitive.name == "jit" else None
        outputs = apply(eqn, given) if call is None else _replay(call.jaxpr, [*call.consts, *given], apply)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


class _Trail(NamedTuple):
    """Stands for an array that depends on x."""

    operations: frozenset[str] = frozenset()
    positive: bool = False


@functools.lru_cache(64)
def _traits(program: Program, constants: int) -> Traits:
    def follow(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, trails = eqn.primitive.name, [item for item in inputs if isinstance(item, _Trail)]
        if not trails:
            return [None] * len(eqn.outvars)
        # A softmax subtracts a constant maximum, and takes the absolute value of a sum of exponentials: no kinks.
        if name == "stop_gradient":
            return [_Trail(trails[0].operations - {"max", "reduce_max"})]
        positive = trails[0].positive and len(trails) == 1
        last = inputs[-1] if isinstance(inputs[-1], float | np.ndarray) and np.ndim(inputs[-1]) == 0 else np.nan
        harmless = positive and (name == "abs" or (name == "ge" and last == 0))
        harmless |= name == "div" and not isinstance(inputs[1], _Trail)  # as in a mean
        own = frozenset() if harmless else _names(_with_nested(eqn))
        own |= {"sqrt"} if name == "pow" and 0 < last < 1 else set()
        positive = name == "exp" or (positive and name in ("reduce_sum", "broadcast_in_dim"))
        return [_Trail(own.union(*(trail.operations for trail in trails)), positive)] * len(eqn.outvars)

    def multiplications(eqn: Any) -> int:
        summed = (eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
        return eqn.outvars[0].aval.size * math.prod(summed)

    inputs = [None if i < constants else _Trail() for i in range(len(program.jaxpr.invars))]
    outputs = [item for item in _replay(program.jaxpr, inputs, follow) if isinstance(item, _Trail)]
    equations = list(_equations(program.jaxpr))
    return Traits(
        frozenset().union(*(trail.operations for trail in outputs)),
        max((getattr(v.aval, "size", 1) for eqn in equations for v in eqn.outvars), default=1),
        sum(multiplications(eqn) for eqn in equations if eqn.primitive.name == "dot_general"),
    )


# Library functions reuse their inner jaxprs from call to call, so each is described once.
_described: weakref.WeakKeyDictionary[core.Jaxpr, dict[int, Hashable]] = weakref.WeakKeyDictionary()


def _structure(jaxpr: core.Jaxpr, order: int) -> Hashable:
    """Operations, types, wiring and literals, with custom derivative rules followed `order` deep."""
    known = _described.setdefault(jaxpr, {})
    if order in known:
        return known[order]
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    number = {var: i for i, var in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        return (atom.aval, _describe(np.asarray(atom.val), 0)) if isinstance(atom, core.Literal) else number[atom]

    parts: list[Hashable] = [tuple(var.aval for var in inputs)]
    for eqn in jaxpr.eqns:
        params = {key: value for key, value in eqn.params.items() if key not in _LABELS + _RULE_THUNKS}
        parts.append((eqn.primitive, tuple(map(name, eqn.invars)), _describe(params, order)))
        if order and eqn.primitive.name in _CUSTOM_RULES:
            parts.append(_rule(eqn, order))
        number.update((var, len(parts) * 2**20 + i) for i, var in enumerate(eqn.outvars))
    known[order] = (*parts, tuple(map(name, jaxpr.outvars)))
    return known[order]


def _source(eqn: core.JaxprEqn) -> str | None:
    """Where the derivative rule of a function is written."""
    return eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info if "jvp_jaxpr_fun" in eqn.params else None


@functools.cache
def _stock_rules() -> frozenset[str | None]:
    """JAX's own, in the functions that losses are mostly made of. They depend on nothing but their arguments."""
    losses = jax.make_jaxpr(lambda x: [jnp.logaddexp(x, x), jax.nn.logsumexp(x), jax.nn.log_softmax(x)])
    return frozenset(map(_source, _equations(losses(np.zeros(2, "float32")).jaxpr))) - {None}


def _is_stock(eqn: core.JaxprEqn) -> bool:
    return _source(eqn) in _stock_rules()


def _rule(eqn: core.JaxprEqn, order: int) -> Hashable:
    """A custom derivative is a Python function, known only by tracing it."""
    if _is_stock(eqn):
        return _source(eqn)
    fixed = eqn.params["num_consts"]

    def pull_back(*inputs: Any) -> Any:
        def floats(*free: Any) -> list[Any]:
            return [y for y in _bind(eqn, [*inputs[:fixed], *free]) if _is_float(jax.typeof(y))]

        outputs, vjp = jax.vjp(floats, *inputs[fixed:])
        return outputs, [y for y in vjp(outputs) if _is_float(y)]

    try:
        return _describe(jax.make_jaxpr(pull_back)(*(atom.aval for atom in eqn.invars)), order - 1)
    except Exception as error:  # There is no derivative of this order: whoever asks for it gets the error.
        return type(error).__name__


def _describe(value: Any, order: int) -> Hashable:
    """A key that is equal for two parameters only if they mean the same. In doubt, it equals nothing."""
    if isinstance(value, core.ClosedJaxpr):
        return _structure(value.jaxpr, order), _describe(value.consts, order)
    if isinstance(value, core.Jaxpr):
        return _structure(value, order)
    if isinstance(value, dict):
        return tuple((key, _describe(item, order)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_describe(item, order) for item in value)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, np.ndarray | jax.Array):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return value.dtype, value.shape, hashlib.sha256(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return object()
    return value

"""One step of any optimizer under a set or a penalty h, which comes to rest only at a stationary point of f + h.

Adam followed by a projection does not: it rescales the entries of the gradient, and the projection then cancels
the wrong part. So the optimizer is given g + n, where n ∈ ∂h(x) is the force that h exerts at x. With its update u,

    z = x + u + ηn,    x ← prox(z, η),    n ← (z − x)/η.

For any η > 0, x and n rest only if u = 0, where the optimizer is content with the gradient g + n of f + h. For
u = −η(g + n), this is the projected gradient step. z is the variable of Robinson's normal map (1992).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import sharding, tracing, tree
from gdjax._core.node import Node
from gdjax._core.problem import Point, Problem
from gdjax._core.prox import Prox
from gdjax._core.tree import PyTree
from gdjax.sets import scaling
from gdjax.sets.base import Set
from gdjax.sets.compose import Parts, Span
from gdjax.step_sizes import Backtracking

_MARGIN = 10
"""η over the optimizer's own step size. Then n averages ten gradients, and noise does not shake x off a face."""
_MIXING = frozenset({"dot_general", "while", "scan", "sort", "eigh", "svd", "qr", "cholesky", "lu"})
"""Operations with which an optimizer may move one entry of x by the gradient of another."""


class Merit(Node):
    """What a line search sees: y ↦ (f + h)(prox(y + shift)), with the gradient mapping there as its gradient."""

    problem: Problem
    shift: PyTree
    size: Array

    @classmethod
    def plain(cls, problem: Problem, x: PyTree) -> "Merit":
        return cls(problem, None if problem.free else tree.zeros_like(x), jnp.ones((), tree.real_dtype(x)))

    def point(self, y: PyTree) -> Point:
        shifted = y if self.shift is None else tree.add(y, self.shift)
        return self.problem.evaluate(self.problem.term.prox(shifted, self.size))

    def slope(self, point: Point) -> PyTree:
        if self.problem.free:
            return point.grad
        return tree.scale(1 / self.size, tree.sub(point.x, self.problem.descend(point, self.size)))


@jax.custom_jvp
def merit_value(merit: Merit, y: PyTree) -> Array:
    return merit.problem.total(merit.point(y))


def _merit_tangent(primals: tuple[Merit, PyTree], tangents: tuple[Merit, PyTree]) -> tuple[Array, Array]:
    def moves(leaf: Any) -> bool:
        return not isinstance(leaf, jax.custom_derivatives.SymbolicZero)

    merit, y = primals
    point = merit.point(y)
    value = merit.problem.total(point)
    along = jax.tree.map(lambda d, leaf: d if moves(d) else jnp.zeros_like(leaf), tangents[1], y)
    # Only a caller's derivative moves the data, and none can be had through the search.
    spoiled = jnp.nan if any(map(moves, jax.tree.leaves(tangents[0]))) else 1
    return value, (spoiled * tree.dot(merit.slope(point), along)).astype(value.dtype)


merit_value.defjvp(_merit_tangent, symbolic_zeros=True)

Update = Callable[[PyTree, PyTree, PyTree, Any, Any], tuple[PyTree, PyTree]]
"""An optimizer, as (gradient, state, x, value, merit) ↦ (update, state)."""


class Habits(NamedTuple):
    """What tracing shows of an optimizer."""

    searches: bool
    """It evaluates f."""
    mixes: bool
    """It does more than scale each entry of the gradient."""
    shares: bool
    """It scales the entries by a norm of them all, as a global clip does. Those at a bound would use that up."""

    def given(self, state: PyTree) -> "Habits":
        def holds(*kinds: str) -> bool:
            found = lambda node: type(node).__name__.startswith(kinds)  # noqa: E731
            return any(map(found, jax.tree.leaves(state, is_leaf=found)))

        return self._replace(
            # Centred RMSProp divides by a variance, which cancels to nothing, or less, where a bound holds g steady.
            mixes=self.mixes or holds("ScaleByRStdDev"),
            # These divide each entry by its own size, which undoes a common factor, unless they see only a part of x.
            shares=self.shares and (holds("Partition") or not holds("ScaleByAdam", "ScaleByRms", "ScaleByRss")),
        )


def survey(update: Callable[..., Any], *examples: PyTree) -> tuple[tracing.Lifted, Habits]:
    """Trace `update(gradient, state, x, value, value_fn)` into an `Update`, on the arguments of one."""
    calls = []

    def with_merit(grad: PyTree, state: PyTree, x: PyTree, value: Array, merit: Merit) -> tuple[PyTree, PyTree]:
        def value_fn(y: PyTree) -> Array:
            calls.append(True)
            return merit_value(merit, tree.cast_like(y, x))  # With x64 on, a search widens its trial points.

        return update(grad, state, x, value, value_fn)

    lifted = tracing.lift(with_merit, *examples)
    primitives = lifted.program.primitives
    return lifted, Habits(bool(calls), not _MIXING.isdisjoint(primitives), {"reduce_sum", "sqrt"} <= primitives)


def init(term: Prox, x: PyTree, habits: Habits) -> dict[str, Any]:
    """What `step` remembers. Scaling entries does no harm in a box, which needs nothing."""
    if habits.searches:
        return {"search": Backtracking().init(x)}
    plain = lambda part: isinstance(part, Set) and part.separable and not (habits.mixes or habits.shares)  # noqa: E731
    start = lambda part, y: sharding.automatic(_start, part, y, like=y)  # noqa: E731
    return {"forces": [None if plain(part) else start(part, at.of(x)) for part, at in parts(term, x)]}


def parts(term: Prox, x: PyTree) -> list[tuple[Prox, Span]]:
    if isinstance(term, Parts):
        return list(zip(term.terms, term.spans, strict=True))
    return [(term, Span(0, jax.tree.structure(x)))]


def step(
    update: Update, state: PyTree, memory: dict[str, Any], problem: Problem, point: Point
) -> tuple[PyTree, PyTree, PyTree, dict[str, Any]]:
    """The next x, the optimizer's own update, and the new state and memory."""
    if "search" in memory:
        return _searched(update, state, memory, problem, point)
    terms = list(zip(parts(problem.term, point.x), memory["forces"], strict=True))
    grad = point.grad
    for (_, at), force in terms:
        if force is not None:
            grad = at.put(grad, tree.add(at.of(grad), tree.cast_like(force["normal"], at.of(grad))))
    u, state = update(grad, state, point.x, problem.total(point), Merit.plain(problem, point.x))
    x, forces = tree.add(point.x, u), []
    for (term, at), force in terms:
        if force is None:
            moved = term.project(at.of(x))
        else:
            inputs = term, force, at.of(point.x), at.of(grad), at.of(u)
            moved, force = sharding.automatic(_yield_to, *inputs, like=at.of(x))
        x = at.put(x, moved)
        forces.append(force)
    return tree.cast_like(x, point.x), u, state, {"forces": forces}


def _start(term: Prox, x: PyTree) -> dict[str, Any]:
    x, dtype = tree.widen(x), tree.real_dtype(x)
    normal = jax.tree.map(jnp.conj, term.slope(x))
    # The rows of `peaks` are the norms of u and of g + n; its columns are their largest of late, and ever.
    force = {"normal": normal, "size": jnp.zeros((), dtype), "peaks": jnp.zeros((2, 2), dtype)}
    return force if term.convex else {**force, "reach": jnp.full((), jnp.finfo(dtype).max, dtype)}


@jax.jit
def _yield_to(term: Prox, force: dict[str, Any], x: PyTree, grad: PyTree, u: PyTree) -> tuple[PyTree, dict[str, Any]]:
    """The step in this module's formula, and the choice of η."""
    eps, dtype, normal = tree.eps(u), force["size"].dtype, force["normal"]
    x, grad, u = (tree.cast_like(v, normal) for v in (x, grad, u))
    length, steepness, strength = (scaling.norm(v) for v in (u, grad, normal))
    norms = jnp.stack([length, steepness])[:, None]
    peaks = jnp.where(length > 0, jnp.maximum(force["peaks"] * jnp.array([[0.9, 1]], dtype), norms), force["peaks"])

    # An update straight down the gradient has a step size, and gives the projected gradient step exactly.
    size = tree.ratio(length, steepness)
    # Schedules give float32 even under x64, and the compiler may round one differently for each entry.
    straight = scaling.norm(tree.add_scaled(u, size, grad)) <= 16 * max(eps, 2**-23) * length
    size = jnp.where(straight, size, _MARGIN * jnp.max(tree.ratio(peaks[0], peaks[1])))
    # Adding a much longer ηn would round x away.
    reach = jnp.minimum(4 * scaling.norm(x) + 16 * peaks[0, 1], force.get("reach", jnp.inf))
    size = jnp.where(size * strength > reach, reach / jnp.where(size * strength > reach, strength, 1), size)
    size = jnp.where(steepness > eps**0.5 * strength, size, jax.lax.stop_gradient(size))  # else a ratio of noise
    size = jnp.where(length > 0, size, force["size"])

    z = tree.add(x, tree.add_scaled(u, size, normal))
    moved = term.prox(z, size)
    change = tree.sub(tree.scale(tree.ratio(1, size), tree.sub(z, moved)), normal)
    # A prox is nonexpansive, so n changes by at most ‖u‖/η. More is rounding, or a start outside the set.
    allowed = jnp.where(size > 0, 2 * tree.ratio(length, size) + eps**0.5 * peaks[1, 1], 0)
    wanted = scaling.norm(change)
    share = jnp.where(wanted > allowed, allowed / jnp.where(wanted > allowed, wanted, 1), 1)
    after = {"normal": tree.add_scaled(normal, share, change), "size": size, "peaks": peaks}
    if term.convex:
        return moved, after
    # A long ηn can carry z over to another part of a set that is not convex. Stay, and try a shorter one.
    shift, jump = size * strength, scaling.norm(tree.sub(moved, x))
    jumped = ~straight & (shift > 2 * length) & (jump > 4 * length + eps**0.5 * shift) & (length > 0)
    stay = {**force, "peaks": peaks, "reach": shift / 2, "size": size / 2}
    return tree.where(jumped, (x, stay), (moved, {**after, "reach": force["reach"]}))


def _searched(
    update: Update, state: PyTree, memory: dict[str, Any], problem: Problem, point: Point
) -> tuple[PyTree, PyTree, PyTree, dict[str, Any]]:
    """With f at hand, n comes from a backtracked gradient step, and the optimizer's move must beat that step."""
    search = Backtracking().size(memory["search"], problem, point, jnp.int32(0))[1]
    size = jnp.where(search["size"] > 0, search["size"], 1)
    safe = problem.descend(point, size)
    shift = tree.sub(tree.add_scaled(point.x, -size, point.grad), safe)
    merit = Merit(problem, shift, size)
    u, state = update(merit.slope(point), state, point.x, problem.total(point), merit)
    bold, safe = merit.point(tree.cast_like(tree.add(point.x, u), point.x)), problem.evaluate(safe)
    x = tree.where(problem.total(bold) < problem.total(safe), bold.x, safe.x)
    return x, u, state, {"search": {**search, "trials": search["trials"] + 2}}

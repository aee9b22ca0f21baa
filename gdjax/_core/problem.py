"""What a method is asked to minimise: f(x) + h(x), with f differentiable and h a set or a penalty."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.node import Node, static
from gdjax._core.prox import Free, Prox
from gdjax._core.result import RUNNING, Status
from gdjax._core.tracing import Lifted
from gdjax._core.traits import Traits
from gdjax._core.tree import PyTree

DENSE = 64
"""The largest n for which the Hessian is always formed, and so the largest for which saddles are ruled out."""
_AFFORDABLE = 32
"""Gradients. A larger Hessian is formed if it costs no more."""


class Point(NamedTuple):
    """f, its gradient and its auxiliary output at x."""

    x: PyTree
    value: Array
    grad: PyTree
    aux: PyTree = None


class Objective(Node):
    """An f that supplies its own gradient."""

    def evaluate(self, x: PyTree) -> Point:
        raise TypeError(f"{type(self).__name__} must define evaluate(self, x).")

    def check(self, x: PyTree) -> None:
        """Raise ValueError if f cannot be evaluated at points like x."""

    def prepare(self, steps: int) -> "Objective":
        """The same function, in the form that is cheapest if it is evaluated about `steps` times."""
        return self

    def draw(self, step: Any) -> Any:
        """The rows that step number `step` sees, or None for all."""
        return None

    def on(self, rows: Any) -> "Objective":
        """f on rows that were drawn."""
        return self

    def sample(self) -> "Objective":
        """f, or an estimate of it that costs a few steps at most."""
        return self

    @property
    def period(self) -> int:
        """The steps that together see all of f, or 0 if each does."""
        return 0

    @property
    def convex(self) -> bool:
        """Whether it is convex whatever its data."""
        return False

    @property
    def quadratic(self) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits()


class Function(Objective):
    """A user's f, traced together with its gradient."""

    value_and_grad: Lifted
    inputs: tuple[Any, ...] = ()
    """What f takes after x, if anything: a batch."""

    def evaluate(self, x: PyTree) -> Point:
        (value, aux), grad = self.value_and_grad(x, *self.inputs)
        # For complex x, JAX's gradient is the conjugate of the direction of steepest ascent.
        return Point(x, tree.widen(value), jax.tree.map(jnp.conj, grad), aux)

    @property
    def traits(self) -> Traits:
        return self.value_and_grad.program.traits(len(self.value_and_grad.constants))


class Problem(Node):
    objective: Objective
    term: Prox
    distance: Any
    """The caller's bound on ‖x0 − x*‖, or None."""
    convex: bool = static()
    dtypes: tuple[Any, ...] = static()
    """Those of the caller's x0, leaf by leaf. Methods may work in wider ones."""
    eps: float = static()
    """The relative rounding error of f and its gradient."""
    lanes: int = static(default=1)
    """How many such problems run side by side under `vmap`, as far as that is known."""
    hurried: Any = None
    """Whether the others would rather not wait while this one probes."""

    @property
    def free(self) -> bool:
        return isinstance(self.term, Free)

    @property
    def traits(self) -> Traits:
        return self.objective.traits

    def hessian_cost(self, n: int) -> float:
        """A Newton step from the whole Hessian, in gradients."""
        return self.traits.hessian_cost(n, self.free, self.lanes)

    def affords_hessian(self, n: int) -> bool:
        return n <= DENSE or (self.traits.is_tall(n) and self.hessian_cost(n) <= _AFFORDABLE)

    @property
    def provable(self) -> bool:
        """Whether there can be a finite gap."""
        return self.convex and (self.term.bounded or self.distance is not None)

    def evaluate(self, x: PyTree) -> Point:
        return self.objective.evaluate(x)

    def on(self, rows: Any) -> "Problem":
        return self.replace(objective=self.objective.on(rows))

    def at(self, step: Any) -> "Problem":
        """What step number `step` sees of the problem."""
        return self.on(self.objective.draw(step))

    def total(self, point: Point) -> Array:
        """f + h."""
        return point.value if self.free else point.value + self.term.value(point.x)

    def descend(self, point: Point, step_size: Any) -> PyTree:
        """The gradient step x ← P(x − α∇f(x))."""
        return self.term.prox(tree.add_scaled(point.x, -step_size, point.grad), step_size)

    def residual(self, point: Point) -> Array:
        """‖x − P(x − ∇f(x))‖, which is 0 exactly at a stationary point."""
        point = jax.lax.stop_gradient(point)
        move = point.grad if self.free else tree.sub(point.x, self.descend(point, 1.0))
        return jax.lax.stop_gradient(tree.norm(move))

    def start(self, x0: PyTree) -> tuple[Point, Array]:
        """The projected start, and a status that says whether a run can begin there."""
        x = self.term.project(x0)
        feasible = tree.all_finite(x)
        point = self.evaluate(tree.where(feasible, x, x0))
        status = jnp.where(tree.all_finite((x, point.value, point.grad)), RUNNING, int(Status.BAD_START))
        status = jnp.where(feasible | ~tree.all_finite(x0), status, int(Status.INFEASIBLE))
        return point, status.astype("int32")

    def narrow(self, x: PyTree) -> PyTree:
        """x in the caller's dtypes."""
        leaves, treedef = jax.tree.flatten(x)
        return jax.tree.unflatten(treedef, [v.astype(dtype) for v, dtype in zip(leaves, self.dtypes, strict=True)])

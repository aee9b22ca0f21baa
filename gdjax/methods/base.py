"""What `minimize` asks of a method."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax._core import tree
from gdjax._core.line_search import Line
from gdjax._core.newton import Newton
from gdjax._core.node import Node
from gdjax._core.problem import Point, Problem


class Move(NamedTuple):
    """The trial just made. A method must learn nothing from one that was not accepted."""

    accepted: Array
    s: Array
    """The change in x."""
    y: Array
    """The change in the gradient."""
    change: Array
    """The change in value."""
    t: Array
    """The share of the line that was taken."""


class Method(Node):
    """A method proposes lines through the current point. The search along them and the stopping test are shared.

    x is one real vector here, and values include any penalty.
    """

    proximal: ClassVar[bool] = False
    """Whether it honours sets and penalties."""
    monotone: ClassVar[bool] = True
    """Whether every step descends, to a point that meets the Wolfe conditions."""
    stride: ClassVar[float] = 0.003
    """Its typical step, as a share of the distance that is left."""
    buys_curvature: ClassVar[bool] = True
    """Whether it takes Newton steps as often as they pay, and not just once in a long while."""

    def init(self, point: Point, step_size: Array) -> Any:
        """Its memory at the start, where the first line is a gradient step of this size."""
        raise TypeError(f"{type(self).__name__} must define init(self, point, step_size).")

    def propose(self, memory: Any, problem: Problem, point: Point, move: Move) -> tuple[Any, Line]:
        """Learn from the move that led to the point, and choose the next line."""
        raise TypeError(f"{type(self).__name__} must define propose(self, memory, problem, point, move).")

    def absorb(self, memory: Any, newton: Newton, use: Array) -> Any:
        """Its memory, with the measured curvature taken in if `use` holds."""
        return memory


def first_step_size(point: Point) -> Array:
    """One that moves x by half its own size, or by a half from 0."""
    length, steepness = tree.max_abs(point.x), tree.max_abs(point.grad)
    return jnp.where(length > 0, length, 1) / jnp.where(steepness > 0, 2 * steepness, 1)

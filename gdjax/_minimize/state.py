"""What the iteration of `minimize` carries from one evaluation of f to the next."""

from typing import Any, NamedTuple

from jax import Array

from gdjax._core import stopping
from gdjax._core.line_search import Line, Search
from gdjax._core.problem import Point


class Review(NamedTuple):
    """What is remembered from one measurement of the curvature to the next."""

    value: Array
    decrement: Array
    idle: Array
    """Grows while measurements show no progress."""
    period: Array
    due: Array
    """The step of the next measurement."""
    rest: Array
    """A step this small, relative to x, calls for a measurement."""
    bend: Array
    """The change of slope that the model predicts along the Newton line."""
    claim: Array
    """The run has converged if the change is within this of the prediction."""
    products: Array
    drift: stopping.Drift


class State(NamedTuple):
    step: Array
    status: Array
    evals: Array
    point: Point
    start: Point
    best: Point | None
    """Kept where a step may lead uphill: by design of the method, or across a kink."""
    noise: Array
    """Rounding error in values that a line search revealed."""
    on_edge: Array
    """Whether a line search found the domain of f to end within rounding of x."""
    line: Line
    search: Search
    on_newton: Array
    """Whether the line is a Newton step."""
    trusted: Array
    """Whether the last Newton step was about right, which it is not among kinks."""
    poor_steps: Array
    """Since the last measurement."""
    memory: Any
    review: Review

    @property
    def x(self) -> Array:
        return self.point.x

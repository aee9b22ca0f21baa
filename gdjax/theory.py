"""The step size and the number of steps that the convergence theorem prescribes."""

import math
from typing import NamedTuple

from gdjax._core import checks


class Plan(NamedTuple):
    """Run `steps` steps of size `step_size`, and the mean of the iterates is within `error` of the minimum."""

    step_size: float
    steps: int
    error: float


def plan(*, distance: float, lipschitz: float, steps: int | None = None, error: float | None = None) -> Plan:
    """Plan a run of `gradient_descent` on a convex f.

    If ‖x0 − x*‖ ≤ R and ‖∇f‖ ≤ L at every iterate, then T steps of size α = R/(L√T) give
    f(mean of x(0) .. x(T−1)) − f(x*) ≤ ε = RL/√T, with or without a projection. So T = ⌈(RL/ε)²⌉ is enough.
    See Cormen, Leiserson, Rivest and Stein, Introduction to Algorithms, 4th edition, theorems 33.8 and 33.11.

    Args:
        distance: R.
        lipschitz: L. It must hold wherever the run may go: on the set, within √2·R of x*.
        steps: T, or
        error: the ε to reach.

    >>> plan(distance=2.0, lipschitz=5.0, error=0.1)
    Plan(step_size=0.004, steps=10000, error=0.1)
    """
    distance = checks.number("distance", distance, strict=True)
    lipschitz = checks.number("lipschitz", lipschitz, strict=True)
    if (steps is None) == (error is None):
        raise ValueError("Give exactly one of `steps` and `error`: each determines the other.")
    if error is not None:
        ratio = distance * lipschitz / checks.number("error", error, strict=True)
        if checks.is_traced(ratio):
            raise TypeError("With `error`, the plan sets the length of a loop and cannot be traced. Give `steps`.")
        if ratio * ratio >= 2**31:
            raise ValueError(f"`error` needs {ratio * ratio:.2g} steps, over 2**31. Allow more, or use `minimize`.")
        # Rounding must not turn an exact 10,000 into 10,001.
        steps = max(1, math.ceil(ratio * ratio * (1 - 1e-14)))
    steps = checks.count("steps", steps, least=1)
    root = math.sqrt(steps)
    return Plan(distance / (lipschitz * root), steps, distance * lipschitz / root)

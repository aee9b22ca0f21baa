"""Pictures of runs. They need matplotlib, and a run made with `history=`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from gdjax._core import checks, flat
from gdjax._core.result import History, Result
from gdjax.sets.compose import compose
from gdjax.theory import Plan

_GRID = 200


def convergence(
    results: Result | Sequence[Result] | Mapping[str, Result],
    *,
    optimum: float | None = None,
    plan: Plan | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how one run or several approached the minimum, with the proved gap where there is one.

    Args:
        results: a result, a list of them, or a dict of them by label.
        optimum: the least value, if known. The error f − f* is then drawn, and otherwise the residual.
        plan: from `theory.plan`. Its bound is drawn, as it stands after each number of its steps.
        ax: the axes to draw on. By default new ones.
    """
    if isinstance(results, Result):
        results = {"": results}
    elif not isinstance(results, Mapping):
        results = {f"run {i + 1}": result for i, result in enumerate(results)}
    histories = {label: _history(result) for label, result in results.items()}
    ax = ax or plt.subplots(layout="constrained")[1]
    measure = "residual" if optimum is None else "true error"
    for label, history in histories.items():
        values = history.value if history.output_value is None else history.output_value
        errors = history.residual if optimum is None else np.asarray(values, float) - float(optimum)
        prefix = f"{label}: " if label else ""
        (line,) = ax.plot(history.step, np.where(errors > 0, errors, np.nan), label=prefix + measure)
        if history.gap is not None and np.isfinite(history.gap).any():
            ax.plot(history.step, history.gap, "--", color=line.get_color(), label=prefix + "proved gap")
    if plan is not None:
        # After t of its T steps, the theorem's R²/2αt + αL²/2 is ε(T/t + 1)/2.
        steps = np.geomspace(1, plan.steps)
        ax.plot(steps, plan.error * (plan.steps / steps + 1) / 2, ":", color="black", label="theorem's bound")
    ax.set(xlabel="steps", ylabel="residual" if optimum is None else "f − f*", yscale="log")
    if max(history.step[-1] for history in histories.values()) > 300:
        ax.set_xscale("log", nonpositive="mask")
    ax.legend()
    return ax


def trajectory(
    f: Callable[..., Any],
    result: Result,
    *,
    args: tuple[Any, ...] = (),
    constraint: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the iterates of a run on two numbers, their running mean and the set, over the contours of f.

    Args:
        f: the objective, which is called as `f(x, *args)`.
        result: of the run.
        args: further arguments of f.
        constraint: the run's constraint. What lies outside it is shaded.
        ax: the axes to draw on. By default new ones. If their limits are set, those are kept.
    """
    history, layout = _history(result), flat.Layout.of(result.x)
    if layout.size != 2 or history.x is None:
        raise ValueError(f"A trajectory needs the iterates of an x with two numbers, but x has {layout.size}.")
    path, answer = np.asarray(jax.vmap(layout.ravel)(history.x), float), np.asarray(layout.ravel(result.x), float)
    ax = ax or plt.subplots(layout="constrained")[1]
    margin = 0.3 * np.ptp(path, axis=0) + 0.15 * np.ptp(path, axis=0).max() + (np.ptp(path, axis=0).max() == 0)
    if ax.get_autoscale_on():
        ax.set(xlim=(path.min(0)[0] - margin[0], path.max(0)[0] + margin[0]))
        ax.set(ylim=(path.min(0)[1] - margin[1], path.max(0)[1] + margin[1]))
    first, second = np.meshgrid(np.linspace(*ax.get_xlim(), _GRID), np.linspace(*ax.get_ylim(), _GRID))
    grid = jnp.asarray(np.column_stack([first.ravel(), second.ravel()]), layout.ravel(result.x).dtype)

    values = np.ma.masked_invalid(jax.vmap(lambda v: jax.tree.leaves(f(layout.unravel(v), *args))[0])(grid))
    levels = np.unique(np.quantile(values.compressed(), np.linspace(0.04, 0.97, 14) ** 2))
    ax.contour(first, second, values.reshape(first.shape), levels, colors="0.7", linewidths=0.8, linestyles="solid")
    if (term := compose(constraint, None, checks.point("x", result.x))) is not None:
        moves = jax.vmap(lambda v: layout.ravel(term.project(layout.unravel(v))) - v)(grid)
        # In cells of the grid, so that a set as thin as a line still shows.
        cells = np.linalg.norm(moves / np.ptp(grid, axis=0), axis=1).reshape(first.shape) * _GRID
        ax.contourf(first, second, cells, [0.6, np.inf], colors="0.5", alpha=0.25)
        ax.fill([], [], color="0.5", alpha=0.25, label="outside the set")

    ax.plot(*path.T, ".-", linewidth=1, label="iterates")
    if history.output_value is not None:
        ax.plot(*(np.cumsum(path, axis=0) / np.arange(1, len(path) + 1)[:, None]).T, label="their mean")
    ax.plot(*answer, "*", color="black", markersize=11, label="result")
    ax.set(xlabel="x₁", ylabel="x₂")
    ax.legend()
    return ax


def _history(result: Result) -> History:
    """The records that were filled, on the host."""
    if getattr(result, "history", None) is None:
        raise ValueError("There is no history to draw. Make the run with `history=True`.")
    history = jax.device_get(result.history)
    if history.step.ndim != 1:
        raise ValueError("This result has lanes. Draw lane i as `jax.tree.map(lambda a: a[i], result)`.")
    return jax.tree.map(lambda column: column[history.step >= 0], history)

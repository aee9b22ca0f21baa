"""How every family is timed and reported."""

import dataclasses
import math
import os
import statistics
import time
from pathlib import Path

import jax

TOLERANCES = tuple(10.0**-k for k in range(1, 15))
TURN = 0.15
PATIENCE = 10.0
"""Seconds. A solver that misses the accuracy in a run this long is not tried at tighter tolerances."""


def reference_data():
    """The folder of public data, or None (with a notice) if GDJAX_REFERENCE_DATA is unset."""
    if "GDJAX_REFERENCE_DATA" in os.environ:
        return Path(os.environ["GDJAX_REFERENCE_DATA"])
    print("(problems on public reference data are skipped: GDJAX_REFERENCE_DATA is unset)")
    return None


def timed(call):
    """The result of one call, and its seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def best_times(calls, rounds=3):
    """The least seconds of each warm call. They take turns, so that a slow spell hits all alike.

    BLAS threads spin for a tenth of a second after a call and slow whatever runs next, so a turn lasts longer.
    """
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            start, waited = time.perf_counter(), False
            while not waited:
                waited = time.perf_counter() - start > TURN
                best[name] = min(best[name], timed(call)[1])
                waited |= best[name] > 1
    return best


def peak_bytes(jitted, *args):
    """The working memory and outputs of a compiled call, as XLA plans them."""
    memory = jitted.lower(*args).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


@dataclasses.dataclass
class Entry:
    """One solver on one problem. `seconds` is inf if no tolerance reached the accuracy."""

    first_call: float
    seconds: float = math.inf
    tol: float | None = None
    result: object = None


def race(solvers, accurate, tolerances=TOLERANCES):
    """Time each `solver(tol)` at the loosest tolerance whose result passes `accurate(result)`."""
    entries = {}
    for name, solver in solvers.items():
        for tol in tolerances:
            result, seconds = timed(lambda: solver(tol))  # noqa: B023
            entry = entries.setdefault(name, Entry(first_call=seconds))
            if accurate(result):
                entry.tol, entry.result = tol, result
                break
            if seconds > PATIENCE and tol != tolerances[0]:
                break
    finishers = {name: e for name, e in entries.items() if e.tol is not None}
    calls = {name: lambda name=name, e=e: solvers[name](e.tol) for name, e in finishers.items()}
    for name, seconds in best_times(calls).items():
        entries[name].seconds = seconds
    return entries


class Table:
    """A Markdown table, printed row by row. `ratio` is the peer's time over ours: above 1, gdjax is faster."""

    def __init__(self, title, *columns, ratios=True):
        self.ratios, self.columns = [], (*columns, "ratio") if ratios else columns
        print(f"\n### {title}\n\n| " + " | ".join(self.columns) + " |")
        print("|" + "---|" * len(self.columns), flush=True)

    def row(self, *cells, ratio=None):
        """Print a row. Its ratio is inf if no peer finished, 0 if gdjax did not, and NaN if nobody did."""
        if ratio is not None:
            self.ratios.append(ratio)
        print("| " + " | ".join(map(_format, (*cells, ratio)[: len(self.columns)])) + " |", flush=True)

    def summary(self, target):
        finite = [ratio for ratio in self.ratios if 0 < ratio < math.inf]
        parts = [f"Geometric mean {statistics.geometric_mean(finite):.3g}, least {min(finite):.3g}."] if finite else []
        if unsolved := sum(ratio == math.inf for ratio in self.ratios):
            parts.append(f"Apart from the mean: {unsolved} that only gdjax solved.")
        if missed := sum(not ratio > 0 for ratio in self.ratios):
            parts.append(f"gdjax missed the accuracy on {missed}.")
        print("\n" + " ".join([*parts, f"Target: {target}."]), flush=True)


def _format(cell):
    if cell is None or (isinstance(cell, float) and not math.isfinite(cell)):
        return "–"
    if isinstance(cell, float):
        return f"{cell:.3g}" if abs(cell) < 1000 else f"{cell:,.0f}"
    return str(cell)

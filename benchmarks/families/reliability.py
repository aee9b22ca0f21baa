"""How often default settings find the minimum of problems that others wrote, in float64. Nothing is timed.

The CUTEst part needs `pip install sif2jax`, and takes a quarter of an hour.
"""

import collections
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import gdjax
from benchmarks import datasets, harness, peers

PEER_TOL = 1e-12
SLOW = "DMN"
"""These fits take many minutes for each solver, and run only when `--only` names them."""


def outcomes(f, x0, bounds=None):
    """The value that each solver reaches, gdjax's result, and the value after polishing that result."""
    box = bounds and gdjax.sets.Box(*bounds)
    result = gdjax.minimize(f, x0, constraint=box)
    solvers = peers.bounded(f, x0, *bounds) if bounds else peers.unconstrained(f, x0.size)
    value = jax.jit(lambda x: f(jnp.clip(x, *bounds) if bounds else x))
    values = {"gdjax": float(result.value)}
    values |= {name: float(value(solver(x0, (), PEER_TOL)[0])) for name, solver in solvers.items()}
    polished = float(value(solvers["SciPy"](result.x, (), 0.0)[0]))
    jax.clear_caches()
    return values, result, polished


def tally(title, cases):
    """`cases` gives a name, `outcomes`, and a test of whether a value is as good as another."""
    table = harness.Table(
        f"{title}: where gdjax misses, or claims nothing", "problem", "status", "value", "best", ratios=False
    )
    reached, tried, false = collections.Counter(), collections.Counter(), []
    for name, (values, result, polished), matches in cases:
        best = np.nanmin(list(values.values()))
        for solver, value in values.items():
            tried[solver] += 1
            reached[solver] += matches(value, best)
        if result.converged and not matches(values["gdjax"], best) and not as_low(values["gdjax"], polished):
            false.append(name)
        if not (result.converged and matches(values["gdjax"], best)):
            table.row(name, gdjax.Status(int(result.status)).name, f"{values['gdjax']:.8g}", f"{best:.8g}")
    print("\nReached: " + ", ".join(f"{solver} {reached[solver]}/{tried[solver]}" for solver in tried) + ".")
    print(f"False successes of gdjax: {false or 'none'}.")


def as_low(value, other):
    return bool(np.isfinite(value) and not value > other + 1e-6 * abs(other) + 1e-10)


def nist(folder, only):
    for name in datasets.NIST_MODELS:
        fit = datasets.nist_fit(folder, name)
        for i, start in enumerate(fit.starts if only in name else ()):
            yield f"{name}, start {i + 1}", outcomes(fit.loss, jnp.array(start)), lambda v, _, fit=fit: fit.reaches(v)


def cutest_problems(only=""):
    """Those with n ≤ 100 and names from A to K, as (name, f, x0, bounds)."""
    import sif2jax

    for problem in (*sif2jax.unconstrained_minimisation_problems, *sif2jax.bounded_minimisation_problems):
        if problem.name[0] > "K" or only not in problem.name or problem.num_variables() > 100:
            continue
        if problem.name.startswith(SLOW) and not only:
            print(f"| {problem.name} | not run | – | – |")
            continue
        x0, unravel = ravel_pytree(problem.y0)
        bounds = getattr(problem, "bounds", None)
        bounds = bounds and tuple(np.asarray(ravel_pytree(bound)[0], float) for bound in bounds)
        x0 = jnp.clip(x0.astype(float), *bounds) if bounds else x0.astype(float)
        yield problem.name, lambda x, p=problem, unravel=unravel: p.objective(unravel(x), p.args), x0, bounds


def run(options):
    with jax.enable_x64(True):
        if folder := harness.reference_data():
            tally("NIST nonlinear regression", nist(folder, options.only))
        if importlib.util.find_spec("sif2jax") is None:
            print("(CUTEst is skipped: sif2jax is not installed)")
            return
        cases = ((name, outcomes(*problem), as_low) for name, *problem in cutest_problems(options.only))
        tally("CUTEst", cases)

"""Time and memory of plain calls at ten times the size. Memory is the growth of the process, which needs Linux."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gdjax
from benchmarks import harness
from benchmarks.families.linear_systems import diffusion
from gdjax import sets


def chain(x, c):
    return jnp.sum(jnp.cosh(x - c)) + jnp.sum(jnp.diff(x) ** 2)


def vector(n):
    return jnp.asarray(np.random.default_rng(0).normal(size=n), "float32")


def gradients(n):
    """No part of gdjax: how much slower this machine is once arrays leave its cache."""
    c, gradient = vector(n), jax.jit(jax.grad(chain))
    return lambda: gradient(gradient(c, c), c), c.nbytes


def minimize(n, **options):
    c = vector(n)
    return lambda: gdjax.minimize(chain, 0 * c, args=(c,), **options), c.nbytes


def descent(n):
    c = vector(n)
    options = {"steps": 20, "step_size": 0.05, "constraint": sets.L1Ball(n / 10)}
    return lambda: gdjax.gradient_descent(chain, 0 * c, args=(c,), **options), c.nbytes


def capped_simplex(n):
    x = vector(n)
    return lambda: (sets.Simplex() & sets.Box(upper=10 / n)).project(x), x.nbytes


def poisson(n):
    A = diffusion((round(n**0.5),) * 2)
    return lambda: gdjax.solve(A, np.ones(A.shape[0])), A.data.nbytes + A.indices.nbytes


def regression(rows, offset=0.0, **options):
    X = np.random.default_rng(0).normal(offset, size=(rows, 50))
    y = X.sum(1) + np.sin(np.arange(rows))
    return lambda: gdjax.linear_regression(X, y, **options), X.nbytes


JOBS = {
    "two bare gradients": (gradients, 10**6),
    "minimize": (minimize, 10**6),
    "minimize in a box": (lambda n: minimize(n, constraint=sets.Box(0, 1)), 10**6),
    "descent in an l1 ball": (descent, 10**6),
    "capped simplex": (capped_simplex, 10**6),
    "solve, Poisson": (poisson, 400_000),
    "regression, 50 columns": (regression, 400_000),
    "regression, far from 0": (lambda rows: regression(rows, 1e6), 400_000),
    "regression in a ball": (lambda rows: regression(rows, constraint=sets.L2Ball(3)), 400_000),
}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(call, size):
    """The seconds of a warm call, and its peak memory in copies of its data."""
    seconds = harness.best_times({"call": call})["call"]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    harness.timed(call)
    return seconds, (resident("VmHWM") - before) / size


def run(options):
    columns = ("job", "size", "ms", "ms at ten times the size", "growth", "copies of x, A or X at that size")
    table = harness.Table("Ten times the size", *columns, ratios=False)
    for name, (build, size) in JOBS.items():
        if options.only in name:
            (small, _), (large, copies) = (measure(*build(n)) for n in (size, 10 * size))
            table.row(name, f"{size:,}", 1e3 * small, 1e3 * large, large / small, copies)
    print("\nTarget: regression grows by at most 12 and takes one copy of X; minimize takes at most 40 copies of x.")

"""Projections, beside optax's and jaxopt's."""

import itertools

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
from optax import projections as optax

from benchmarks.harness import Table, best_times
from gdjax import sets

# Each projects x, given a vector a and a number r, which are arguments so that neither side can fold them.
PAIRS = {
    "simplex": (lambda x, a, r: sets.Simplex(r), lambda x, a, r: optax.projection_simplex(x, r)),
    "l1 ball": (lambda x, a, r: sets.L1Ball(r), lambda x, a, r: optax.projection_l1_ball(x, r)),
    "l2 ball": (lambda x, a, r: sets.L2Ball(r), lambda x, a, r: optax.projection_l2_ball(x, r)),
    "box": (lambda x, a, r: sets.Box(-r, r), lambda x, a, r: optax.projection_box(x, -r, r)),
    "non-negative": (lambda x, a, r: sets.NonNegative(), lambda x, a, r: optax.projection_non_negative(x)),
    "halfspace": (lambda x, a, r: sets.Halfspace(a, -r), lambda x, a, r: optax.projection_halfspace(x, a, -r)),
    "hyperplane": (lambda x, a, r: sets.Affine(a, r), lambda x, a, r: optax.projection_hyperplane(x, a, r)),
}


def run(options):
    rng = np.random.default_rng(int(options.confirm))
    _against_optax(options, rng, (30, 200, 3_000, 300_000) if options.confirm else (10, 150, 300, 10_000, 1_000_000))
    _transformed(options, rng, (30, 3_000) if options.confirm else (100, 10_000))
    _against_jaxopt(options, rng, (100, 300) if options.confirm else (50, 200))


def _against_optax(options, rng, sizes):
    table = Table("Projections, float32", "set", "n", "gdjax, µs", "optax, µs", "largest difference")
    for name, (build, peer) in PAIRS.items():
        for n in sizes:
            if options.only not in f"{name} {n}":
                continue
            ours = jax.jit(lambda x, a, r, build=build: build(x, a, r).project(x))
            _row(table, name, n, ours, jax.jit(peer), _arguments(rng, n))
    table.summary("at least 10 on the simplex and the l1 ball from n = 10,000, and nowhere below 0.83")


def _transformed(options, rng, sizes):
    table = Table(
        "Projections under vmap and grad, float32", "set", "n", "gdjax, µs", "optax, µs", "largest difference"
    )
    transforms = {
        "vmap": lambda f: jax.vmap(f, (0, None, None)),
        "grad": lambda f: jax.grad(lambda x, a, r: jnp.sin(a) @ f(x, a, r)),
    }
    for name, (how, transform), n in itertools.product(("l2 ball", "box", "halfspace"), transforms.items(), sizes):
        if options.only in f"{name}, {how} {n}":
            (build, peer), (x, a, r) = PAIRS[name], _arguments(rng, n)
            x = jnp.asarray(rng.normal(size=(300_000 // n, n)), "float32") if how == "vmap" else x
            ours = transform(lambda x, a, r, build=build: build(x, a, r).project(x))
            _row(table, f"{name}, {how}", n, jax.jit(ours), jax.jit(transform(peer)), (x, a, r))
    table.summary("none")


def _arguments(rng, n):
    x, noise = jnp.asarray(rng.normal(size=(2, n)), "float32")
    return x, x + noise, jnp.float32(1)


def _against_jaxopt(options, rng, sizes):
    table = Table("The capped simplex, float32", "set", "n", "gdjax, µs", "jaxopt, µs", "largest difference")

    def ours(x, cap):
        return (sets.Simplex() & sets.Box(upper=cap)).project(x)

    def peer(x, cap):
        eye, zeros = jnp.eye(len(x)), jnp.zeros_like(x)
        rows = jnp.ones((1, len(x))), jnp.ones(1), jnp.vstack([-eye, eye]), jnp.append(zeros, zeros + cap)
        return jaxopt.projection.projection_polyhedron(x, rows, check_feasible=False)

    for n in sizes:
        if options.only in f"capped simplex {n}":
            args = jnp.asarray(rng.normal(size=n), "float32"), jnp.float32(10 / n)
            _row(table, "capped simplex", n, jax.jit(ours), jax.jit(peer), args)
    table.summary("at least 20 at n = 200")


def _row(table, name, n, ours, peer, args):
    difference = float(jnp.abs(ours(*args) - peer(*args)).max())
    seconds = best_times({"ours": lambda: ours(*args), "peer": lambda: peer(*args)})
    table.row(
        name, n, 1e6 * seconds["ours"], 1e6 * seconds["peer"], difference, ratio=seconds["peer"] / seconds["ours"]
    )

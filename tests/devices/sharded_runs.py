"""Run entry points on four virtual devices, and print what became of each as JSON. JAX must not be running yet."""

import contextlib
import json
import re
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gdjax
from gdjax import sets

ROWS, COLUMNS = 188, 8


def loss(x, X, y):
    # Where w is split on an Explicit axis, JAX wants to be told the layout of a product, but not of a sum.
    product = (X * x["w"]).sum(axis=1) if any(jax.typeof(x["w"]).sharding.spec) else X @ x["w"]
    return jnp.mean((product + x["b"] - y) ** 2)


def descent(x0, X, y):
    options = {"constraint": sets.L1Ball(1.0), "convex": True, "history": 10}
    return gdjax.gradient_descent(lambda x: loss(x, X, y), x0, steps=30, step_size=0.1, **options).x


def training(x0, X, y):
    options = {
        "data": gdjax.Minibatches((X, y), size=12, key=jax.random.key(0)),
        "optimizer": optax.adam(0.05),
        "constraint": {"w": sets.L2Ball(0.5)},
    }
    first = gdjax.gradient_descent(lambda x, batch: loss(x, *batch), x0, steps=20, **options)
    return gdjax.gradient_descent(lambda x, batch: loss(x, *batch), x0, steps=20, resume=first.state, **options).x


def least_squares(x0, X, y):
    f = gdjax.objectives.LeastSquares(X, y)
    return gdjax.gradient_descent(f, x0["w"], steps=30, step_size=1e-3, constraint=lambda w: jnp.clip(w, -1, 1)).x


def minimize(x0, X, y):
    return gdjax.minimize(loss, x0, args=(X, y)).x


def constrained_minimize(x0, X, y):
    return gdjax.minimize(lambda x: loss(x, X, y), x0, constraint=sets.L1Ball(1.0), history=True).x


def solve(x0, X, y):
    A = jnp.asarray(np.eye(ROWS, dtype="f") * 3 + np.eye(ROWS, k=1, dtype="f") + np.eye(ROWS, k=-1, dtype="f"))
    return gdjax.solve(A + 0 * y[:, None], y).x


def solve_function(x0, X, y):
    return gdjax.solve(lambda v: (3 + y**2) * v + 0.01 * v.sum(), y).x


def linear_regression(x0, X, y):
    return gdjax.linear_regression(X, y).weights


def lasso(x0, X, y):
    return gdjax.linear_regression(X, y, penalty=gdjax.penalties.L1(50.0)).weights


def by_hand(x0, X, y):
    """The parts that a loop of one's own calls: objectives, projections and the optax transformation."""
    f, within = gdjax.objectives.LeastSquares(X, y), sets.L1Ball(1.0, axis=1)
    g = gdjax.objectives.Quadratic(y[:, None] * np.tri(ROWS, dtype="f"), y)
    optimizer = gdjax.transforms.constrain(optax.adam(0.1), within)
    updates = optimizer.update(X, optimizer.init(X), X)[0]
    numbers = f(x0["w"]), f.lipschitz(1.0), abs(g(y)), g.lipschitz(1.0)
    return within.project(X), updates, [jnp.log(number) for number in numbers]


ENTRIES = {f.__name__: f for f in (descent, training, least_squares, minimize, constrained_minimize)}
ENTRIES |= {f.__name__: f for f in (solve, solve_function, linear_regression, lasso, by_hand)}


def arrays():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, COLUMNS)).astype("f")
    return {"w": np.zeros(COLUMNS, "f"), "b": np.float32(0)}, X, X @ rng.normal(size=COLUMNS).astype("f") + 1


def attempt(entry, expected, axes, split, call):
    """The error against one device, and the size of the largest array that a compiled call gathers."""
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(AxisType[axes],) * 2)
    columns = "columns" if split == "both" else None
    x0, X, y = arrays()
    X, y = jax.device_put((X, y), (NamedSharding(mesh, P("rows", columns)), NamedSharding(mesh, P("rows"))))
    if columns:
        x0 = jax.device_put(x0, {"w": NamedSharding(mesh, P(columns)), "b": NamedSharding(mesh, P())})
    gathered = []
    with jax.set_mesh(mesh) if "context" in call else contextlib.nullcontext():
        if "jit" in call:
            entry = jax.jit(entry).lower(x0, X, y).compile()
            shapes = re.findall(r"= \(?\w+\[([\d,]+)\].* all-gather(?:-start)?\(", entry.as_text())
            gathered = [int(np.prod([int(n) for n in shape.split(",")])) for shape in shapes]
        x = jax.vmap(lambda scale: entry(x0, X, scale * y))(jnp.ones(1)) if "vmap" in call else entry(x0, X, y)
    errors = jax.tree.map(lambda a, b: float(np.abs(np.asarray(a) - b).max()), x, expected)
    spec = jax.typeof(x["w"]).sharding.spec if isinstance(x, dict) else None
    return {"error": max(jax.tree.leaves(errors)), "gathered": max(gathered, default=0), "layout": spec and list(spec)}


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_platforms", "cpu")
    expected = {}
    for case in sys.argv[1:]:
        name, *options = case.split("-")
        try:
            if name not in expected:
                expected[name] = jax.device_get(ENTRIES[name](*jax.device_put(arrays())))
            outcome = attempt(ENTRIES[name], expected[name], *options)
        except Exception:
            outcome = {"failure": traceback.format_exc()}
        print(json.dumps({case: outcome}), flush=True)


if __name__ == "__main__":
    main()

"""Minibatch training of a small network, against a hand-written scan and a Python loop over a jitted step."""

import contextlib
import functools
import io
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax
from benchmarks import harness

# rows, layer widths, batch size, epochs, optimizer
PROBLEMS = [
    (1024, (8, 1), 16, 160, "sgd"),
    (1024, (4, 16, 1), 16, 160, "adam"),
    (4096, (10, 32, 1), 32, 60, "adam"),
    (4096, (10, 32, 32, 1), 64, 60, "momentum"),
    (65536, (20, 16, 1), 32, 4, "adam"),
    (16384, (100, 128, 1), 128, 8, "adam"),
]
CONFIRMATION = [
    (2000, (5, 1), 10, 50, "momentum"),
    (500, (2, 8, 8, 1), 20, 400, "adam"),
    (10000, (30, 24, 1), 50, 30, "sgd"),
    (50000, (64, 64, 1), 100, 4, "adam"),
]
OPTIMIZERS = {"sgd": optax.sgd(0.03), "momentum": optax.sgd(0.01, momentum=0.9), "adam": optax.adam(3e-3)}


def loss(layers, batch):
    h, y = batch
    for weight, bias in layers[:-1]:
        h = jnp.tanh(h @ weight + bias)
    return jnp.mean(((h @ layers[-1][0] + layers[-1][1])[:, 0] - y) ** 2)


def pose(rows, widths):
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, widths[0]))
    y = np.tanh(X @ rng.normal(size=widths[0]) / widths[0] ** 0.5) + 0.1 * rng.normal(size=rows)
    layers = [(rng.normal(size=(a, b)) / a**0.5, np.zeros(b)) for a, b in itertools.pairwise(widths)]
    return jax.tree.map(lambda a: jnp.asarray(a, "float32"), (layers, (X, y)))


def solvers(optimizer, rows, size, epochs):
    """Functions of (layers, data, key) that all reshuffle each epoch and return the last iterate."""

    def step(carry, index, data):
        layers, state = carry
        updates, state = optimizer.update(jax.grad(loss)(layers, [a[index] for a in data]), state, layers)
        return optax.apply_updates(layers, updates), state

    def order(key):
        return jax.random.permutation(key, rows).reshape(-1, size)

    def scan(layers, data, key):
        def epoch(carry, key):
            return jax.lax.scan(lambda carry, index: (step(carry, index, data), None), carry, order(key))

        return jax.lax.scan(epoch, (layers, optimizer.init(layers)), jax.random.split(key, epochs))[0][0]

    def python_loop(layers, data, key, step=jax.jit(step)):  # noqa: B008
        carry, rng = (layers, optimizer.init(layers)), np.random.default_rng(0)
        for _ in range(epochs):
            for index in rng.permutation(rows).astype("int32").reshape(-1, size):
                carry = step(carry, index, data)
        return carry[0]

    def ours(layers, data, key, progress=False):
        options = {"optimizer": optimizer, "output": "last", "progress": progress}
        batches = gdjax.Minibatches(data, size=size, key=key)
        with contextlib.redirect_stderr(io.StringIO()):
            return gdjax.gradient_descent(loss, layers, steps=epochs * rows // size, data=batches, **options).x

    return {
        "jit": jax.jit(ours),
        "plain": ours,
        "bar": functools.partial(ours, progress=True),
        "scan": jax.jit(scan),
        "loop": python_loop,
    }


def run(options):
    rows_of_table = []
    for rows, widths, size, epochs, optimizer in CONFIRMATION if options.confirm else PROBLEMS:
        name = f"{'-'.join(map(str, widths))}, {optimizer}, {size} of {rows} rows"
        if options.only not in name:
            continue
        layers, data = pose(rows, widths)
        calls = solvers(OPTIMIZERS[optimizer], rows, size, epochs)
        calls = {key: functools.partial(call, layers, data, jax.random.key(0)) for key, call in calls.items()}
        first = {key: harness.timed(call) for key, call in calls.items()}
        losses = {key: float(loss(result, data)) for key, (result, _) in first.items()}
        micros = {key: 1e6 * seconds * size / (epochs * rows) for key, seconds in harness.best_times(calls).items()}
        rows_of_table.append((name, micros, losses, first["plain"][1], first["scan"][1]))

    columns = "gdjax µs/step", "scan µs/step", "gdjax loss", "scan loss"
    table = harness.Table("Minibatch training under jit, against a hand-written scan", "problem", *columns)
    for name, micros, losses, *_ in rows_of_table:
        cells = micros["jit"], micros["scan"], losses["jit"], losses["scan"]
        table.row(name, *cells, ratio=micros["scan"] / micros["jit"])
    table.summary("at least 0.91")

    columns = "gdjax µs/step", "with a bar", "loop µs/step", "first call s", "scan's first call s"
    table = harness.Table("Minibatch training in a plain call, against a Python loop", "problem", *columns)
    for name, micros, _, *firsts in rows_of_table:
        table.row(name, micros["plain"], micros["bar"], micros["loop"], *firsts, ratio=micros["loop"] / micros["plain"])
    table.summary("at least 5 on the small models, and a bar that costs under 5%")

"""Fit one model on two processes, each of which holds half of the rows.

`python notebooks/distributed.py` starts both on this machine, joined over loopback. On a cluster, run `work` once on
each host, with the first host's address.
"""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gdjax

PROCESSES, ROWS = 2, 1000


def rows_of(process):
    """The rows that one process reads. No other process ever sees them."""
    rng = np.random.default_rng(process)
    X = rng.normal(size=(ROWS, 3)).astype("float32")
    return X, X @ np.float32([1, -2, 0.5]) + process * X[:, 0] + 0.1 * rng.normal(size=ROWS).astype("float32")


def loss(w, batch):
    X, y = batch
    return jnp.mean((X @ w - y) ** 2)


def work(address, process):
    jax.distributed.initialize(address, PROCESSES, process, coordinator_bind_address=address, initialization_timeout=60)
    by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), P("rows"))
    data = tuple(jax.make_array_from_process_local_data(by_rows, array) for array in rows_of(process))

    # From here on it is the code for one device. Every process makes the same calls and gets the same answers.
    full = gdjax.gradient_descent(loss, np.zeros(3), args=(data,), steps=60, step_size=0.2, output="last", history=20)
    batches = gdjax.Minibatches(data, size=100, key=0)
    noisy = gdjax.gradient_descent(
        loss, np.zeros(3), data=batches, steps=600, optimizer=optax.adam(0.02), output="weighted"
    )
    print(f"process {process}: all rows {full.x.tolist()}, minibatches {noisy.x.tolist()}", flush=True)
    jax.distributed.shutdown()


def launch():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, str(process)]) for process in range(PROCESSES)]
    try:
        return any(worker.wait(timeout=200) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(launch())
    jax.config.update("jax_platforms", "cpu")  # two processes cannot share one accelerator
    work(sys.argv[1], int(sys.argv[2]))

"""The first call of `minimize`, with tracing and compilation, beside the first call of a peer."""

import jax
import jax.numpy as jnp

import gdjax
from benchmarks import harness, peers, problems


def first(solver, x0, data):
    jax.clear_caches()
    return harness.timed(lambda: solver(x0, data, 1e-3))[1]


def run(options):
    cases = {
        "Rosenbrock, 10": problems.Problem(problems.rosenbrock, jnp.zeros(10)),
        "logistic, breast cancer": problems.classifier(None, "breast_cancer"),
        "softmax, digits": problems.classifier(None, "digits"),
    }
    first(peers.ours(problems.rosenbrock), jnp.zeros(3), ())  # loads the compiler and LAPACK
    for box, target in (
        (None, "at least 1, against an optax.lbfgs loop"),
        ((-1, 1), "at least 2, against jaxopt's LBFGSB"),
    ):
        table = harness.Table("First call" + ", in a box" * bool(box), "problem", "jit s", "plain call s", "peer s")
        for name, problem in cases.items():
            x0, data = jax.tree.map(jnp.asarray, (problem.x0, problem.data))
            ours = peers.ours(problem.f, constraint=box and gdjax.sets.Box(*box))
            peer = peers.bounded(problem.f, x0, *box)["jaxopt LBFGSB"] if box else peers.optax_lbfgs(problem.f)
            seconds = [first(solver, x0, data) for solver in (jax.jit(ours), ours, peer)]
            table.row(name, *seconds, ratio=seconds[2] / seconds[0])
        table.summary(target)

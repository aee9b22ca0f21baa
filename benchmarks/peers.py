"""gdjax and the other minimisers behind one signature: `solver(x0, data, tol)` gives x and the gradients used.

f is called as `f(x, *data)`. Every JAX solver gets the same outer `jit`. A count of −1 is not known.
"""

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
import optimistix
import scipy.optimize

import gdjax

MAX_STEPS = 20_000


def ours(f, **options):
    def solve(x0, data, tol):
        r = gdjax.minimize(f, x0, args=data, tol=tol, **options)
        return r.x, r.grad_evals + r.hessian_products

    return solve


def from_optimistix(kind, f):
    def solve(x0, data, tol):
        run = optimistix.least_squares if kind is optimistix.LevenbergMarquardt else optimistix.minimise
        solution = run(
            lambda x, data: f(x, *data), kind(rtol=tol, atol=tol), x0, data, max_steps=MAX_STEPS, throw=False
        )
        return solution.value, solution.stats["num_steps"]

    return jax.jit(solve)


def from_jaxopt(kind, f, *parameters, **options):
    def solve(x0, data, tol):
        x, state = kind(f, tol=tol, maxiter=MAX_STEPS, **options).run(x0, *parameters, *data)
        return x, getattr(state, "num_grad_eval", state.iter_num)

    return jax.jit(solve)


def optax_lbfgs(f):
    def solve(x0, data, tol):
        optimizer, value_fn = optax.lbfgs(), lambda x: f(x, *data)

        def step(carry):
            x, state, evals = carry
            value, grad = optax.value_and_grad_from_state(value_fn)(x, state=state)
            updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=value_fn)
            return optax.apply_updates(x, updates), state, evals + optax.tree.get(state, "num_linesearch_steps")

        def unfinished(carry):
            count, grad = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
            return (count == 0) | ((count < MAX_STEPS) & (optax.tree.norm(grad) > tol))

        return jax.lax.while_loop(unfinished, step, (x0, optimizer.init(x0), 1))[::2]

    return jax.jit(solve)


def from_scipy(f, method="L-BFGS-B", bounds=None):
    value_and_grad, hessian = jax.jit(jax.value_and_grad(f)), jax.jit(jax.hessian(f))

    def solve(x0, data, tol):
        def evaluate(x):
            value, grad = value_and_grad(x.astype(x0.dtype), *data)
            return float(value), np.asarray(grad, float)

        options, extra = {"maxiter": MAX_STEPS}, {}
        if method == "L-BFGS-B":
            options["maxfun"] = 5 * MAX_STEPS
            extra["bounds"] = bounds and scipy.optimize.Bounds(*(np.broadcast_to(b, x0.shape) for b in bounds))
        elif method == "trust-exact":
            extra["hess"] = lambda x: np.asarray(hessian(x.astype(x0.dtype), *data), float)
        r = scipy.optimize.minimize(
            evaluate, np.asarray(x0), jac=True, method=method, tol=tol, options=options, **extra
        )
        return r.x, r.nfev

    return solve


def unconstrained(f, n):
    solvers = {
        "optax": optax_lbfgs(f),
        "jaxopt": from_jaxopt(jaxopt.LBFGS, f),
        "optimistix LBFGS": from_optimistix(optimistix.LBFGS, f),
        "SciPy": from_scipy(f),
    }
    return solvers | ({"optimistix BFGS": from_optimistix(optimistix.BFGS, f)} if n <= 1000 else {})


def bounded(f, x0, lower, upper):
    bounds = tuple(jnp.broadcast_to(jnp.asarray(bound, x0.dtype), x0.shape) for bound in (lower, upper))
    return {"jaxopt LBFGSB": from_jaxopt(jaxopt.LBFGSB, f, bounds), "SciPy": from_scipy(f, bounds=(lower, upper))}

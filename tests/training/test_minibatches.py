import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from gdjax import Minibatches, Status, sets


@jax.jit
def visits(data, steps):
    return jax.vmap(data.batch)(steps).ravel()


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (64, 16), (127, 10)])
def test_each_epoch_uses_every_row_once(rows, size):
    epochs = np.reshape(visits(Minibatches(np.arange(rows), size=size, key=0), np.arange(rows)), (size, rows))
    assert (np.sort(epochs) == np.arange(rows)).all()
    assert len(np.unique(epochs, axis=0)) == size


def test_late_steps_do_not_overflow():
    """With 100,003 rows, epoch 21,000 × 70,000 begins at step 21,000 × 100,003."""
    data = Minibatches(np.arange(100_003), size=70_000, key=0)
    seen = np.asarray(visits(data, 21_000 * 100_003 + 99_990 + np.arange(3)))
    start = -99_990 * 70_000 % 100_003
    assert (np.sort(seen[start : start + 100_003]) == np.arange(100_003)).all()


@pytest.mark.parametrize("rows", [5, 31, 32])
def test_neighbours_are_as_random_as_in_a_true_shuffle(rows):
    epochs = np.reshape(visits(Minibatches(np.arange(rows), size=rows, key=3), np.arange(20_000)), (-1, rows))
    counts = np.zeros((rows, rows))
    np.add.at(counts, (epochs[:, 0], epochs[:, 1]), 1)
    counts = counts[~np.eye(rows, dtype=bool)]
    chi_square = np.sum((counts - counts.mean()) ** 2 / counts.mean())
    assert chi_square < counts.size + 5 * np.sqrt(2 * counts.size)


def test_keys_of_every_kind():
    def order(key):
        return visits(Minibatches(np.arange(64), size=16, key=key), np.arange(64)).tolist()

    assert order(7) == order(jax.random.key(7)) == order(jax.random.PRNGKey(7)) != order(8)


def test_the_result_is_measured_on_all_rows_and_proves_nothing(dtype):
    y = np.random.default_rng(0).normal(3, 5, size=337).astype(dtype)

    def f(x, batch, scale):
        assert batch["y"].shape == (12,)
        return scale * jnp.mean((x - batch["y"]) ** 2), {"mean": batch["y"].mean()}

    options = {"args": (0.5,), "has_aux": True, "convex": True, "constraint": sets.Box(-9, 9), "output": "best"}
    data = Minibatches({"y": y[:331]}, size=12, key=0)
    r = gdjax.gradient_descent(f, 0.0, steps=290, step_size=0.3, data=data, history=True, **options)
    y, tolerance = y[:331].astype(float), 100 * np.finfo(dtype).eps
    assert (r.status, r.gap) == (Status.COMPLETED, np.inf) and np.isinf(r.history.gap).all()
    expected = [np.mean((float(r.x) - y) ** 2) / 2, abs(r.x - y.mean()), y.mean()]
    np.testing.assert_allclose([r.value, r.residual, r.aux["mean"]], expected, rtol=tolerance, atol=tolerance)
    rivals = np.array([*r.history.x[::28], r.x_last])
    assert r.x == rivals[np.argmin(abs(rivals - y.mean()))]


def test_memory_does_not_grow_with_the_steps_and_lanes_have_their_own_order():
    def compiled(steps):
        def run(key):
            data = Minibatches(jnp.arange(50.0), size=8, key=key)
            f = lambda x, batch: jnp.mean((x - batch) ** 2)  # noqa: E731
            return gdjax.gradient_descent(f, 0.0, steps=steps, data=data, output="weighted").x

        return jax.jit(jax.vmap(run)).lower(keys).compile()

    keys = jax.random.split(jax.random.key(0))
    run = compiled(256 * 400)
    assert run.memory_analysis().temp_size_in_bytes < 20_000
    x = run(keys)
    assert x[0] != x[1] and np.allclose(x, 24.5, atol=0.5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"arrays": (np.ones(4), np.ones(5))}, ValueError, r"one number of rows.*\[4, 5\]"),
        ({"arrays": {"scale": 2.0}}, TypeError, r"arrays\['scale'\].*`args`"),
        ({"size": 5}, ValueError, "only 4 rows"),
        ({"size": 0}, ValueError, "`size`"),
        ({"key": None}, TypeError, "`key`"),
        ({"key": 0.5}, TypeError, "`key`"),
    ],
)
def test_bad_batches_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        Minibatches(**{"arrays": np.ones(4), "size": 2, "key": 0, **options})


def test_bare_arrays_are_not_batches():
    with pytest.raises(TypeError, match="Minibatches"):
        gdjax.gradient_descent(lambda x, batch: x, 0.0, steps=1, data=np.ones(4))

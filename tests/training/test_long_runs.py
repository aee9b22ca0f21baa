"""Stored states, Ctrl-C and the progress bar."""

import pickle
import signal
import subprocess
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import ConvergenceWarning, Status, sets

Y = np.random.default_rng(0).normal(size=(23, 2)) + 2


def noisy(steps, **options):
    noise = optax.add_noise(0.01, 0.5, key=0)
    return gdjax.gradient_descent(
        lambda x, batch: jnp.mean((x["w"] - batch) ** 2),
        {"w": jnp.zeros(2)},
        steps=steps,
        optimizer=optax.chain(noise, optax.adam(0.01, mu_dtype=jnp.bfloat16)),
        data=gdjax.Minibatches(Y, size=5, key=0),
        constraint=sets.L2Ball(1),
        **options,
    )


def proved(steps, centre=3.0, **options):
    options = {"constraint": sets.Box(-1, 1), "convex": True, "output": "best", **options}
    f = lambda x, c: jnp.sum(jnp.abs(x - c * jnp.array([1.0, 0.1])))  # noqa: E731
    return gdjax.gradient_descent(f, jnp.zeros(2), steps=steps, args=(centre,), **options)


def plain(steps, x0=0.0, **options):
    return gdjax.gradient_descent(lambda x: (x - 3) ** 2, x0, steps=steps, **{"step_size": 0.25, **options})


@pytest.mark.parametrize("run", [noisy, proved])
def test_a_run_split_anywhere_equals_the_whole_bit_for_bit(run, tmp_path):
    whole = run(700)
    for cut in (0, 1, 256, 333, 700):
        state = run(cut).state
        chex.assert_trees_all_equal(run(700 - cut, resume=state), whole)
        assert b"optax" not in pickle.dumps(state) and b"gdjax" not in pickle.dumps(state)
        np.savez(tmp_path / "state.npz", **state)
        with np.load(tmp_path / "state.npz") as loaded:
            chex.assert_trees_all_equal(run(700 - cut, resume=loaded), whole)


def test_a_state_resumes_in_a_new_process(tmp_path):
    """Nothing but the file carries over: not the optimizer's noise, the order of the batches or a cached program."""
    path = tmp_path / "state.npz"
    np.savez(path, **noisy(333).state)
    code = """
import runpy, sys, numpy as np
noisy = runpy.run_path(sys.argv[1])["noisy"]
np.savez(sys.argv[2], **noisy(367, resume=dict(np.load(sys.argv[2]))).state)
"""
    subprocess.run([sys.executable, "-c", code, __file__, path], check=True, timeout=100)
    with np.load(path) as loaded:
        chex.assert_trees_all_equal(dict(loaded), noisy(700).state)


def test_version_1_stays_readable():
    """Two steps of momentum on (x − 3)² from 0, worked out by hand. Never edit these entries."""
    numbers = {"x": 3, "start": 0, "start_value": 9, "mean.average.high": 0, "mean.average.low": 0.75}
    state = {name: np.float32(number) for name, number in {**numbers, "rule.optimizer[0].trace": -6}.items()}
    state |= {"version": np.int32(1), "precision": np.int32([23]), "step": np.int32(2), "refuted": np.False_}
    options = {"step_size": None, "optimizer": optax.sgd(0.25, momentum=0.5)}
    r = plain(1, resume=state, **options)
    assert (r.steps, r.x_last, r.x) == (3, 3.75, 1.5)
    chex.assert_trees_all_equal(plain(2, **options).state, state | {"version": np.int32(2)})


def test_version_1_gains_the_force_of_a_box_under_a_global_clip():
    """One step from 0 on (x − 3)², clipped to a gradient of 1. Never edit these entries."""
    numbers = {"x": 0.25, "start": 0, "start_value": 9, "mean.average.high": 0, "mean.average.low": 0}
    state = {name: np.float32(number) for name, number in numbers.items()}
    state |= {"version": np.int32(1), "precision": np.int32([23]), "step": np.int32(1), "refuted": np.False_}
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.25))
    r = plain(3, resume=state, step_size=None, optimizer=optimizer, constraint=sets.Box(0, 0.625))
    assert (r.steps, r.x_last, r.x) == (4, 0.625, (0 + 0.25 + 0.5 + 0.625) / 4)


def test_the_names_of_version_2():
    cut = [f"cut.weighted.{half}.{part}" for half in ("high", "low") for part in ("height", "scale", "slope")]
    common = ["precision", "refuted", "start_value", "step", "version"]
    dog = ["rule.distance", "rule.gradients", "rule.origin"]
    assert set(proved(1).state) == {*common, *cut, *dog, "best", "best_value", "start", "x"}
    force = [f"rule.constraint.forces[0]{key}" for key in ("['normal']['w']", "['peaks']", "['size']")]
    own = {name for name in noisy(1).state if not name.startswith("rule.optimizer")}
    assert own == {
        *common,
        *force,
        *(f"{name}['w']" for name in ("x", "start", "mean.average.high", "mean.average.low")),
    }


def test_resuming_under_jit_and_vmap():
    @jax.jit
    @jax.vmap
    def split(x0, version):
        return plain(2, x0, resume={**plain(1, x0).state, "version": version})

    r = split(jnp.array([-5.0, 11.0, 11.0]), jnp.array([1, 2, 3]))
    assert r.x_last[:2].tolist() == [2, 4] and r.status.tolist() == [1, 1, Status.BAD_START]


def test_a_diverged_run_goes_on_from_its_last_sound_step():
    with pytest.warns(ConvergenceWarning, match="DIVERGED"):
        failed = plain(500, step_size=1.5)
    with pytest.warns(ConvergenceWarning, match=f"DIVERGED after {failed.steps} steps"):
        plain(500, step_size=1.5, resume=failed.state)
    with pytest.warns(ConvergenceWarning, match="DIVERGED"):
        early = plain(20, step_size=1.5)
    mended = plain(500, resume=early.state)
    assert (mended.status, mended.steps, mended.x_last) == (Status.COMPLETED, 520, pytest.approx(3))


def test_what_was_learnt_of_another_f_proves_nothing():
    state = proved(700, centre=-0.5).state
    assert proved(700, centre=-0.5, resume=state).gap < 0.1
    r = proved(700, resume=state)
    assert r.gap == np.inf and r.value == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"x0": jnp.bfloat16(0)}, "x0 has another structure or dtype"),
        ({"step_size": None}, "rule.distance.*`optimizer` or `step_size`"),
        ({"output": "last"}, "`output`"),
        ({"change": {"version": 3}}, "version 3"),
        ({"change": {"x": np.zeros(3, "f")}}, r"float32\[3\].*x0 has another"),
        ({"change": {"x": np.float64(0)}}, r"float64\[\].*x0 has another"),
        ({"change": {"step": np.int32(2**31 - 1)}}, r"2\*\*31"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, words):
    state = {**plain(1).state, **options.get("change", {})}
    with pytest.raises(ValueError, match=words):
        plain(1, resume=state, **{name: value for name, value in options.items() if name != "change"})


def test_a_result_is_not_a_state():
    with pytest.raises(TypeError, match="result.state"):
        plain(1, resume=plain(1))


@pytest.fixture
def keyboard():
    """Python's own handling of Ctrl-C, which a process in the background starts without."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_gives_a_result_that_can_be_resumed(keyboard):
    x0, handler = jnp.float32(0), signal.getsignal(signal.SIGINT)
    start = plain(1, x0, step_size=1e-7).state
    plain(1, x0, step_size=1e-7, resume=start)
    press = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    press.start()
    with pytest.raises(gdjax.Interrupted) as caught:
        plain(2**31 - 10, x0, step_size=1e-7, resume=start)
    press.join()
    r = pickle.loads(pickle.dumps(caught.value)).result
    assert 1 < r.steps < 2**31 - 9 and signal.getsignal(signal.SIGINT) is handler
    assert not x0.is_deleted() and not start["x"].is_deleted()
    chex.assert_trees_all_equal(plain(5, step_size=1e-7, resume=r.state), plain(int(r.steps) + 5, step_size=1e-7))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda x: jax.jit(jax.vmap(f))(x[None])[0]], ids=["plain", "jit"]
)
def test_the_bar_reaches_the_end_and_changes_nothing(wrap, capsys):
    x = wrap(lambda x0: plain(1000, x0, progress=True).x)(jnp.float32(0))
    jax.effects_barrier()
    assert x == pytest.approx(float(plain(1000).x), rel=1e-6)
    assert "1000/1000" in capsys.readouterr().err

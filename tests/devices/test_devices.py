"""Sharded arrays, several processes, and accelerators that this machine need not have."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from devices import sharded_runs

import gdjax

ROOT = Path(__file__).parents[2]

# entry point - axis type - what is sharded - how it is called
CASES = [
    "descent-Explicit-both-jit+context",
    "training-Explicit-both-plain",
    "training-Auto-rows-jit",
    "least_squares-Explicit-rows-vmap",
    "minimize-Auto-rows-jit",
    "minimize-Explicit-both-context",
    "solve-Explicit-rows-jit",
    "solve_function-Explicit-rows-plain",
    "linear_regression-Auto-rows-jit",
    "linear_regression-Explicit-both-context",
    "by_hand-Explicit-both-plain",
]


@pytest.mark.parametrize("entry", sorted({case.split("-")[0] for case in CASES}))
def test_sharded_arrays_give_the_answer_of_one_device_and_are_not_gathered(entry):
    cases = [case for case in CASES if case.startswith(entry + "-")]
    command = [sys.executable, sharded_runs.__file__, *cases]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True).stdout.splitlines()
    for case, line in zip(cases, lines, strict=True):
        outcome = json.loads(line)[case]
        assert "failure" not in outcome, outcome["failure"]
        assert outcome["error"] < 1e-4, case
        # A vector or a batch may be gathered. One device's share of the data is more than either.
        assert outcome["gathered"] < sharded_runs.ROWS * sharded_runs.COLUMNS / 4, case
        if "Explicit-both" in case and outcome["layout"]:
            assert outcome["layout"] == ["columns"]


def isolated(command):
    """The command with no network but loopback, where the system allows that."""
    prefix = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    allowed = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return [*prefix, *command] if allowed else command


@pytest.mark.slow
def test_two_processes_that_each_hold_half_of_the_rows():
    example = ROOT / "notebooks" / "distributed.py"
    done = subprocess.run(isolated([sys.executable, str(example)]), capture_output=True, text=True, timeout=450)
    assert done.returncode == 0, done.stderr
    answers = re.findall(r"all rows (\[.*?\]), minibatches (\[.*?\])", done.stdout)
    assert len(answers) == 2 and answers[0] == answers[1]
    X, y = map(np.concatenate, zip(*map(runpy.run_path(str(example))["rows_of"], range(2)), strict=True))
    best = np.linalg.lstsq(X, y)[0]
    np.testing.assert_allclose(json.loads(answers[0][0]), best, atol=1e-5)
    np.testing.assert_allclose(json.loads(answers[0][1]), best, atol=0.02)


@pytest.mark.parametrize("name", ["descent", "training", "minimize", "solve", "linear_regression"])
def test_lowering_for_accelerators_needs_no_host(name):
    run = jax.jit(sharded_runs.ENTRIES[name])
    program = jax.export.export(run, platforms=["cuda", "tpu"])(*sharded_runs.arrays()).mlir_module()
    assert "stablehlo.while" in program and not re.search("callback|stablehlo.send|outfeed", program)
    if name in ("solve", "linear_regression"):  # whose products are all the package's own
        products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
        assert products and all("HIGHEST" in line for line in products)


def test_only_progress_calls_the_host():
    def program(progress):
        run = jax.jit(lambda x0: gdjax.gradient_descent(lambda x: x**2, x0, steps=100, progress=progress).x)
        return run.lower(1.0).as_text()

    assert "callback" in program(True) and "callback" not in program(False)

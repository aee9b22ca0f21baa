import contextlib
import gc
import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

gc.set_threshold(100_000)  # tracing makes so many objects that the default costs a twentieth of the run
hypothesis.settings.register_profile("quick", max_examples=20, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run a test in the dtype that users have by default, and again with x64 on."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference_data():
    if "GDJAX_REFERENCE_DATA" not in os.environ:
        pytest.skip("set GDJAX_REFERENCE_DATA to the folder of public reference data")
    return Path(os.environ["GDJAX_REFERENCE_DATA"])


@pytest.fixture
def compilations():
    """`with compilations() as seen:` lists what XLA compiles in the block."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch

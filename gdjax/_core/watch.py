"""What a person at the keyboard needs of a long run: a progress bar, and a Ctrl-C that loses nothing."""

import contextlib
import functools
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array

from gdjax._core.result import Result


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. `result` is the outcome of the steps that it had finished."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"stopped after {self.result.steps} steps. The exception's `result` holds them."


@contextlib.contextmanager
def held_interrupts() -> Iterator[Callable[[], bool]]:
    """Hold back Ctrl-C, and give a function that says whether it was pressed. A second press is not held.

    A piece of a run uses up its old state, so an exception in the middle of one would leave no state at all.
    """
    previous = signal.getsignal(signal.SIGINT)
    presses = []

    def hold(number: int, frame: Any) -> None:
        try:
            previous(number, frame)  # type: ignore[misc, operator]
        except KeyboardInterrupt:
            presses.append(number)
            if len(presses) > 1:
                raise

    with contextlib.ExitStack() as stack:
        # Python delivers signals to the main thread alone.
        if callable(previous) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, hold)
            stack.callback(signal.signal, signal.SIGINT, previous)
        yield lambda: bool(presses)


class Bar:
    """A tqdm bar, in a terminal or a notebook, that opens when it is first shown."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._bar: Any = None

    def show(self, done: int) -> None:
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets a bar of text.
                from tqdm.auto import tqdm

            self._bar = tqdm(total=self.total, unit="step")
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


_compiled_bars: dict[int, Bar] = {}
"""The open bars of compiled runs, by their totals. A program that held its bar could not be reused."""


def show_from_device(done: Array, total: int, last: bool = False) -> None:
    """Move a bar from inside a compiled program."""
    jax.debug.callback(functools.partial(_show, total, last), _furthest(done))


def _show(total: int, last: bool, done: Array) -> None:
    _compiled_bars.setdefault(total, Bar(total)).show(int(done))
    if last:
        _compiled_bars.pop(total).close()


@jax.custom_batching.custom_vmap
def _furthest(done: Array) -> Array:
    """Under vmap, the count of the lane that is furthest on: one call to the host, not one for each lane."""
    return done


_furthest.def_vmap(lambda size, batched, done: (_furthest(done.max(initial=0)), False))

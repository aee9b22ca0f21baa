"""What a person at the keyboard needs of a long run: a progress bar, and a Ctrl-C that loses nothing."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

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
            from tqdm.auto import tqdm  # noqa: PLC0415  (in a notebook, this import looks for widgets)

            self._bar = tqdm(total=self.total, unit="step")
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

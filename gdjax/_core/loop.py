"""The loop. It knows no method: a solver says how to advance and what to record.

Under a transformation the whole run is one compiled program. A plain call runs the same steps in pieces of a
fraction of a second, whose length is data, so that Python can interrupt it.
"""

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._core import checks, programs, sharding, tracing, tree, watch
from gdjax._core.result import RUNNING, History, Result

State = Any
"""A named tuple of arrays with at least the fields `step` and `status`."""

_BLOCK = 256
"""Steps between the chores that are too dear for every step."""
_PIECE_SECONDS = 0.2
_LONG_RUN = 25
"""Pieces."""
_PIECE_RECORDS = 1024
_MOST_RECORDED = 2**24
"""A history leaves out the iterates if they have more entries than this."""
_MOST_UNTIMED = 128
_first_pieces: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""For each program, the length of a piece when it last ran. A short run then needs only one."""


class Solver(Protocol):
    """A pytree that holds a problem and a method."""

    def advance(self, state: State, count: int | Array) -> State:
        """Take `count` more steps, or fewer if the status changes from RUNNING."""

    def observe(self, state: State) -> History:
        """One record."""


def repeat(
    step: Callable[[State, Array, Any], State],
    draw: Callable[[Array], Any],
    settle: Callable[[State, State, Array | bool], State],
    state: State,
    count: int | Array,
) -> State:
    """Apply `step(state, t, draw(t))` a fixed number of times, in blocks, with nothing else in the inner loop.

    `settle(before, after, whole)` ends a block, and may reject it by changing the status. `whole` is false
    where a block was cut short, so that the result need not depend on where a run was split.
    """

    def block(state: State, first: Array, length: int | Array, whole: Array | bool) -> State:
        # Drawing a step ahead keeps the compiler from repeating the draw inside every kernel that uses it.
        def body(i: Array, carry: tuple[State, Any]) -> tuple[State, Any]:
            t = first + jnp.int32(i)
            return step(carry[0], t, carry[1]), draw(t + 1)

        after = jax.lax.fori_loop(0, length, body, (state, draw(first)))[0]
        return settle(state, after._replace(step=first + length), whole)

    first = state.step
    if isinstance(count, int):
        # Loops of static length are scans, which reverse mode can differentiate. With about √T blocks, each
        # recomputed on the way back, it stores about √T states.
        blocks = math.ceil(count / max(_BLOCK, math.isqrt(count)))
        length, rest = divmod(count, max(blocks, 1))
        body = lambda b, s: block(s, first + jnp.int32(b) * length, length, True)  # noqa: E731
        state = jax.lax.fori_loop(0, blocks, jax.checkpoint(body, prevent_cse=False) if blocks > 1 else body, state)
        return block(state, first + blocks * length, rest, True) if rest else state

    def attempt(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, most = carry
        length = jnp.minimum(jnp.minimum(most, first + count - state.step), _BLOCK - state.step % _BLOCK)
        after = block(state, state.step, length, (state.step + length) % _BLOCK == 0)
        # A rejected block is replayed one step at a time, to stop at the last sound step.
        replay = (after.status != RUNNING) & (length > 1)
        return after._replace(status=jnp.where(replay, state.status, after.status)), jnp.where(replay, 1, most)

    def unfinished(carry: tuple[State, Array]) -> Array:
        return (carry[0].status == RUNNING) & (carry[0].step < first + count)

    return jax.lax.while_loop(unfinished, attempt, (state, jnp.int32(_BLOCK)))[0]


def until(step: Callable[[State], State], state: State, count: int | Array) -> State:
    """Apply `step` until it changes the status or has counted `count` more steps."""
    first = state.step
    return jax.lax.while_loop(lambda s: (s.status == RUNNING) & (s.step - first < count), step, state)


def once_if(needed: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` where it is needed. A plain call compiles it only then, and `vmap` runs it only if some lane does."""
    if not checks.is_traced(needed):
        return compute() if needed else otherwise

    # Under `vmap` a `cond` would run both branches, on a copy of shared data for each lane. Tied to the flag, no
    # work can be hoisted out of this loop.
    closed, inputs = jax.closure_convert(compute)

    def once(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        return jnp.zeros_like(carry[0]), closed(*jax.lax.optimization_barrier((inputs, carry[0]))[0])

    return jax.lax.while_loop(lambda carry: carry[0], once, (needed, otherwise))[1]


def run(
    solver: Solver,
    state: State,
    steps: int,
    report: Callable[[State], Result],
    *,
    every: int = 0,
    progress: bool = False,
) -> Result:
    """Advance by up to `steps` steps, and return `report` of the last state.

    Its history has a record every `every` steps if that is not 0. A plain call uses up the arrays of `state`. On
    Ctrl-C it raises `Interrupted` with the report of a state that is still RUNNING.
    """
    keep_x = bool(every) and (steps // every + 2) * tree.size(state.x) <= _MOST_RECORDED
    if tracing.is_tracing():
        state, history = _run_whole(solver, state, steps, every, keep_x, bool(progress))
        return report(state).replace(history=history)

    advance = _advance.program(solver, state, np.int32(0))
    with watch.held_interrupts() as pressed, contextlib.closing(watch.Bar(steps)) as bar:
        records = [_observe(solver, state, keep_x)] if every else []
        agree, first = sharding.agreement(state), int(state.step) if progress else 0
        (piece,), done, pieces, running, stop = agree(_first_pieces.get(advance, 1)), 0, 0, True, False
        if progress:
            bar.show(0)
        while done < steps and running and not stop:
            began, count = time.perf_counter(), min(piece, steps - done)
            if not every:
                state = advance(solver, state, np.int32(count))
            else:
                length = min(count, every - done % every)
                blocks = min(count // every, _PIECE_RECORDS) if length == every else 1
                slots = min(steps // every + 1, _PIECE_RECORDS)
                state, new = _advance_recorded(solver, state, np.int32(blocks), np.int32(length), slots, keep_x)
                count = blocks * length
                if (done + count) % every == 0 or done + count == steps or int(state.status) != RUNNING:
                    records.append(new)
            running, done, pieces = int(state.status) == RUNNING, done + count, pieces + 1
            piece = max(1, int(count * min(_PIECE_SECONDS / (time.perf_counter() - began), 4096)))
            if running:
                _first_pieces[advance] = min(piece, _MOST_UNTIMED)
            # Processes that share arrays must make the same calls, though their clocks and keyboards differ.
            piece, go_on = agree(min(piece, steps), not pressed())
            stop = not go_on
            if pieces == _LONG_RUN:
                report(state)  # so that Ctrl-C need not wait for it to compile
            if progress:
                bar.show(int(state.step) - first)
        result = report(state).replace(history=_joined(records) if every else None)
        stop = stop or not agree(not pressed())[0]
    if stop:
        raise watch.Interrupted(result)
    return result


def _joined(records: list[History]) -> History:
    history = jax.tree.map(lambda *parts: np.concatenate([sharding.to_host(part) for part in parts]), *records)
    taken = history.step >= 0
    return jax.tree.map(lambda column: jax.device_put(column[taken]), history)


@functools.partial(programs.jit, static_argnums=(2, 3, 4, 5))
def _run_whole(
    solver: Solver, state: State, steps: int, every: int, keep_x: bool, progress: bool
) -> tuple[State, History | None]:
    if not (every or progress):
        return solver.advance(state, steps), None
    # Each call to the host stalls the device, so a short run makes few.
    first, stride = state.step, max(steps // 100, 4 * math.isqrt(steps), 1)
    interval = every or stride

    def tell(i: Array, state: State) -> None:
        due = (i + 1) % math.ceil(stride / interval) == 0
        jax.lax.cond(due, lambda: watch.show_from_device(state.step - first, steps), lambda: None)

    records = [_observe(solver, state, keep_x)]
    for blocks, length in ((steps // interval, interval), (1, steps % interval)):
        if blocks and length:
            state, new = _record(solver, state, blocks, length, blocks, keep_x, tell if progress else None)
            records.append(new)
    if progress:
        watch.show_from_device(state.step - first, steps, last=True)
    return state, jax.tree.map(lambda *parts: jnp.concatenate(parts), *records) if every else None


@functools.partial(programs.jit, donate_argnums=(1,))
def _advance(solver: Solver, state: State, count: Array) -> State:
    return solver.advance(state, count)


@functools.partial(programs.jit, static_argnums=(2,))
def _observe(solver: Solver, state: State, keep_x: bool) -> History:
    """A history of one record."""
    record = solver.observe(state)
    return jax.tree.map(lambda leaf: leaf[None], record if keep_x else record.replace(x=None))


def _record(
    solver: Solver,
    state: State,
    blocks: int | Array,
    length: int | Array,
    slots: int,
    keep_x: bool,
    tell: Callable[[Array, State], None] | None = None,
) -> tuple[State, History]:
    """Advance `blocks` times by `length` steps. Slots that get no record hold NaN, and the step −1."""

    def blank(leaf: Any) -> Array:
        return jnp.full((slots, *leaf.shape[1:]), -1 if leaf.dtype.kind == "i" else jnp.nan, leaf.dtype)

    def block(i: Array, carry: tuple[State, History]) -> tuple[State, History]:
        before, history = carry
        after = solver.advance(before, length)
        if tell:
            tell(i, after)

        def write(column: Array, entry: Array) -> Array:
            return column.at[i].set(jnp.where(after.step > before.step, entry[0], blank(entry)[0]))

        return after, jax.tree.map(write, history, _observe(solver, after, keep_x))

    history = jax.tree.map(blank, _observe.eval_shape(solver, state, keep_x))
    return jax.lax.fori_loop(0, blocks, block, (state, history))


_advance_recorded = programs.jit(_record, static_argnums=(4, 5), donate_argnums=(1,))

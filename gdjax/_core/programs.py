"""`jax.jit` for the package's large programs, keeping only those that were used lately.

Programs are looked up by structure, so they do not die with the caller's function as JAX's own do. Each holds
hundreds of memory mappings on a CPU, and a process that kept a few hundred would run out of those and crash.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

KEPT = 112
"""A problem takes three to six."""


class jit:
    def __init__(
        self, fn: Callable[..., Any], static_argnums: tuple[int, ...] = (), donate_argnums: tuple[int, ...] = ()
    ) -> None:
        self.fn, self.static_argnums, self.donate_argnums = fn, static_argnums, donate_argnums

    def program(self, *args: Any) -> Any:
        """The jitted function for arguments of this structure."""
        leaves, treedef = jax.tree.flatten(args)
        types = tuple([(getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)) for leaf in leaves])
        return _jitted(self, (treedef, types, tuple(args[i] for i in self.static_argnums)))

    def __call__(self, *args: Any) -> Any:
        return self.program(*args)(*args)

    def eval_shape(self, *args: Any) -> Any:
        return self.program(*args).eval_shape(*args)


@functools.lru_cache(KEPT)
def _jitted(owner: jit, signature: Hashable) -> Any:
    # JAX frees what it compiled for a function when that function dies, so each signature gets its own.
    @functools.wraps(owner.fn)
    def own(*args: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):  # A caller's stricter setting is for f, which is traced already.
            return owner.fn(*args)

    return jax.jit(own, static_argnums=owner.static_argnums, donate_argnums=owner.donate_argnums)

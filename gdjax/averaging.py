"""The running mean of a sequence of pytrees, accurate over any number of terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gdjax._core import tree
from gdjax._core.tree import PyTree

DECAY = 8
"""The power of the polynomial-decay mean, which forgets early terms (Shamir and Zhang, 2013)."""
POWERS = {"average": 0, "weighted": DECAY}


class Mean(NamedTuple):
    """A mean held as the unevaluated sum `high + low`.

    In float32 the millionth term changes a mean by less than its last bit. Such changes collect in `low`, which
    is small enough to hold them, and `settle` moves what it can into `high`.

    >>> mean = Mean.start(jnp.zeros(()))
    >>> for t, x in enumerate([1.0, 2.0, 6.0]):
    ...     mean = mean.include(jnp.array(x), t).settle()
    >>> float(mean.value)
    3.0
    """

    high: PyTree
    low: PyTree

    @classmethod
    def start(cls, x: PyTree) -> "Mean":
        """The mean of no terms, which reads as x."""
        return cls(tree.widen(x), tree.zeros_like(tree.widen(x)))

    @property
    def value(self) -> PyTree:
        return tree.add(self.high, self.low)

    def include(self, x: PyTree, t: ArrayLike, power: ArrayLike = 0) -> "Mean":
        """Take in term number t = 0, 1, ... Its weight is about proportional to t^power."""
        rate = (power + 1) / (jnp.asarray(t, tree.real_dtype(self.high)) + (power + 1))
        error = tree.sub(tree.sub(tree.cast_like(x, self.high), self.high), self.low)
        return Mean(self.high, tree.add_scaled(self.low, rate, error))

    def settle(self) -> "Mean":
        """The same mean, with `low` as small as it can be. Needed once in a few hundred terms."""
        # The barrier keeps a compiler from simplifying (high + low) − high to low.
        high = jax.lax.optimization_barrier(self.value)
        return Mean(high, tree.sub(self.low, tree.sub(high, self.high)))

"""What can be told about f from its program, before it is run."""

from typing import NamedTuple

_KINKS = frozenset(
    {"abs", "argmax", "argmin", "clamp", "cummax", "cummin", "ge", "gt", "le", "lt", "max", "min", "reduce_max"}
    | {"reduce_min", "sign", "sort", "sqrt", "top_k", "pure_callback", "bitcast_convert_type"}
)
_UNDERFLOWS = frozenset({"erf", "erfc", "exp", "expm1", "logistic", "tanh"})
_OPAQUE = frozenset({"conv_general_dilated", "pure_callback", "ragged_dot_general", "scan", "while"})
"""Operations whose cost is not counted."""


class Traits(NamedTuple):
    operations: frozenset[str] = frozenset()
    """Those through which x reaches the value or the gradient."""
    width: int = 1
    """The number of entries in the largest array that an evaluation makes, where that is more than x."""
    products: int = 0
    """The multiplications in its matrix products."""

    @property
    def may_have_kinks(self) -> bool:
        return bool(self.operations & _KINKS)

    @property
    def may_underflow(self) -> bool:
        """Whether a flat stretch of f may be a slope too slight for the dtype. That of a hinge is truly flat."""
        return bool(self.operations & _UNDERFLOWS) or ("div" in self.operations and not self.may_have_kinks)

    def is_tall(self, n: int) -> bool:
        """Whether its work is mostly products with data that has several times n rows."""
        return self.products >= 8 * n**2 and not self.operations & _OPAQUE

    def hessian_cost(self, n: int, free: bool, lanes: int) -> float:
        """A Newton step from the whole Hessian, in gradients.

        The unit of work is one entry of a matrix read from memory. A product with many columns, or lanes, does about
        ten multiplications in that time, which is what makes the Hessian of a fit to tall data cheap.
        """
        gradient = 30_000 + self.products / min(lanes, 10) + 60 * max(self.width, n)
        columns = n * (self.products / 10 + 6 * max(self.width, n))
        return (columns + (1 if free else 6) * (50_000 + 100 * n**2 + n**3 / 2)) / gradient

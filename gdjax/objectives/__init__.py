"""Built-in objectives. Pass one as f: it runs faster than the same formula through autodiff."""

from gdjax.objectives.least_squares import LeastSquares
from gdjax.objectives.quadratic import Quadratic

__all__ = ["LeastSquares", "Quadratic"]

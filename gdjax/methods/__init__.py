"""Methods for `minimize`. Pass one as `method=`, or leave the choice to `minimize`."""

from gdjax.methods.accelerated import Accelerated
from gdjax.methods.bfgs import BFGS
from gdjax.methods.lbfgs import LBFGS
from gdjax.methods.spectral import Spectral
from gdjax.methods.subgradient import Subgradient

__all__ = ["BFGS", "LBFGS", "Accelerated", "Spectral", "Subgradient"]

"""Sets to pass as `constraint`. `K.project(x)` is the nearest point of K, and `K1 & K2` their intersection."""

from gdjax.sets.base import Set
from gdjax.sets.box import Box, NonNegative
from gdjax.sets.l2_ball import L2Ball
from gdjax.sets.linear import Affine, Halfspace, Polyhedron
from gdjax.sets.simplex import L1Ball, Simplex
from gdjax.sets.spectral import NuclearBall, PSDCone

__all__ = [
    "Affine",
    "Box",
    "Halfspace",
    "L1Ball",
    "L2Ball",
    "NonNegative",
    "NuclearBall",
    "PSDCone",
    "Polyhedron",
    "Set",
    "Simplex",
]

"""Sets to pass as `constraint`. `K.project(x)` is the nearest point of K, and `K1 & K2` their intersection."""

from gdjax.sets.base import Set
from gdjax.sets.box import Box, NonNegative
from gdjax.sets.l2_ball import L2Ball

__all__ = ["Box", "L2Ball", "NonNegative", "Set"]

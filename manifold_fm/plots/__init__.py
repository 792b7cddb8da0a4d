"""Pictures of flows, points and trajectories on every space. They need the `plot` extra."""

from .flows import coverage, density, training_curve
from .points import samples, trajectories

__all__ = ["coverage", "density", "samples", "training_curve", "trajectories"]

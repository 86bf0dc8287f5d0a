"""Figures from results. Each function takes optional Matplotlib axes, and returns its axes."""

from ._chains import autocorrelation, density, trace
from ._convergence import convergence
from ._cost import cost
from ._field import field

__all__ = ["autocorrelation", "convergence", "cost", "density", "field", "trace"]

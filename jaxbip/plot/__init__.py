"""Figures from results. Each function takes optional Matplotlib axes, and returns its axes."""

from ._convergence import convergence
from ._field import field

__all__ = ["convergence", "field"]

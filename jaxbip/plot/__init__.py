"""Figures from results. Each function takes optional Matplotlib axes, and returns its axes."""

from ._convergence import convergence

__all__ = ["convergence"]

"""Convergence studies and their rates."""

"""Sketched misfits: random matrices, the laws that use them, and their predicted error."""

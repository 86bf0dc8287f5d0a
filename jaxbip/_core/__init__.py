"""Helpers that know nothing of inverse problems: input, callables, derivatives, tables."""

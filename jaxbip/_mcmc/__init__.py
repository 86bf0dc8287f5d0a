"""Markov chain transitions, their driver and diagnostics."""

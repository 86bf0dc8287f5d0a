"""Sampling where the likelihood is only estimated, and has no gradient and no modes.

`estimates.py` evaluates batches, with the only compiled program. `moves.py` is the Metropolis step
of a batch of lanes. `pilot.py` tempers from the prior to find a proposal and the effort that an
estimate needs, and `chains.py` then draws.
"""

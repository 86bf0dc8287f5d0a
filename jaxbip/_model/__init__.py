"""Priors, noise, likelihoods, and the problems made from them."""

"""Hierarchical problems: their models, Gaussian conditionals, Gibbs samplers and theory."""

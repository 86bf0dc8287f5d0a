"""Ready-made problems. Each has seeded synthetic data, which `data=...` replaces."""

from ._fitzhugh_nagumo import fitzhugh_nagumo
from ._linear_gaussian import linear_gaussian, linear_gaussian_posterior
from ._lorenz63 import lorenz63
from ._lotka_volterra import lotka_volterra
from ._sir import sir

__all__ = [
    "fitzhugh_nagumo",
    "linear_gaussian",
    "linear_gaussian_posterior",
    "lorenz63",
    "lotka_volterra",
    "sir",
]

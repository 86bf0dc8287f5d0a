"""Samplers as objects, for `sample(method=...)` and for NumPyro."""

from ._mcmc.function_space import HMC, MALA, PCN, EllipticalSlice
from ._mcmc.kernel import Info, Kernel, State
from ._mcmc.numpyro_kernel import NumPyroKernel
from ._mcmc.nuts import NUTS
from ._mcmc.smc import SMC

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "PCN",
    "SMC",
    "EllipticalSlice",
    "Info",
    "Kernel",
    "NumPyroKernel",
    "State",
]

"""Saved results."""

from typing import Any

from ._emulate.emulator import Emulator
from ._emulate.saved import emulator_parts
from ._mcmc.samples import Samples
from ._mcmc.saved import sample_fields
from ._storage import netcdf
from ._study.results import Study
from ._study.saved import study_fields


def load(path: Any, *, problem: Any = None) -> Any:
    """The study, samples or emulator that `.save(path)` wrote. Files hold no code.

    An emulator needs its `problem` again to run the exact model, or if its prior is not made of
    plain NumPyro distributions, or its noise is not a fixed Gaussian.
    """
    tree = netcdf.read(path)
    kind = tree.attrs["jaxbip_kind"]
    if kind == "emulator":
        return Emulator(*emulator_parts(tree, problem))
    if problem is not None:
        raise ValueError(f"problem=... is for emulators, but {path} holds {kind}")
    return Study(**study_fields(tree)) if kind == "study" else Samples(**sample_fields(tree))

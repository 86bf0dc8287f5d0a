"""`load`, which opens any saved result."""

from typing import Any

from ._approximate.emulator.emulator import Emulator
from ._approximate.emulator.saved import emulator_parts
from ._ensemble.results import ENSEMBLE, ensemble_from
from ._problem.problem import InverseProblem
from ._runtime import files
from ._runtime.results import KIND, result_from
from ._sample.samples import Samples, sample_fields
from ._study.results import study_from


def load(path: files.PathLike, *, problem: InverseProblem | None = None) -> Any:
    """Return the result that its method `save` wrote to `path`.

    Files hold no code, so a method that needs some, such as `sample` of a Laplace approximation,
    raises `ValueError` on a loaded result. An emulator needs its `problem` again to run the exact
    model, or if its prior is not made of plain NumPyro distributions, or its noise is not a fixed
    Gaussian.
    """
    tree = files.read(path)
    kind = tree.attrs["jaxbip_kind"]
    if kind == "emulator":
        return Emulator(*emulator_parts(tree, problem))
    if problem is not None:
        raise ValueError(f"problem=... is for emulators, but {path} holds none")
    if kind == "samples":
        return Samples(**sample_fields(tree))
    if kind == ENSEMBLE:
        return ensemble_from(tree)
    if kind == "study":
        return study_from(tree)
    if kind == KIND:
        return result_from(tree)
    raise ValueError(f"{path} holds a {kind}, which this jaxbip lacks; upgrade jaxbip")

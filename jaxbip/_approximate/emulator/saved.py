"""The file format of an emulator, as groups of named arrays.

Code is never stored. A prior of plain NumPyro distributions and fixed Gaussian noise are stored by
their parameters; any other problem must be given again.
"""

import inspect
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np
import numpyro.distributions as dist

from ..._combine.residuals import as_one_experiment
from ..._core.inputs import PyTree, Shape, on_device
from ..._forward.black_box.model import BlackBox
from ..._priors.blocks import Block
from ..._priors.distributions import unwrapped
from ..._priors.format_1 import in_format_1
from ..._problem.gaussian_noise import GaussianNoise
from ..._problem.identity import prior_identity
from ..._problem.problem import InverseProblem, check_problem
from ..._runtime import files as netcdf
from .law import Emulation
from .process import GaussianProcess
from .reduced import ReducedProcess
from .runs import Runs

if TYPE_CHECKING:
    from xarray import DataTree

    from .emulator import Emulator

_DATA_RTOL = 1e-6  # the same data may have been held in single precision
_PRIOR_RTOL = 1e-4  # the prior's map to u may have been computed in it
_PRIOR_ATOL = 1e-6  # likewise, for values near zero


def emulator_groups(emulator: "Emulator") -> dict[str, Any]:
    """Return the groups of an emulator's file."""
    exact, law = emulator.exact, emulator.law
    runs = {name: getattr(emulator, name) for name in ("white_points", "outputs", "used")}
    facts: dict[str, Any] = {
        "of_potential": law.of_potential,
        "named": isinstance(exact.prior.blocks, dict),
    }
    facts |= {"prior": prior_identity(exact)} | ({} if exact.data is None else {"data": exact.data})
    groups = {
        "runs": netcdf.variables(runs, "run"),
        "points": netcdf.variables(exact.prior.named(emulator.points), "run"),
        "process": netcdf.variables(vars(law.process)),
        "problem": netcdf.variables(facts),
    }
    blocks = [_block_parameters(*item) for item in exact.prior.named(exact.prior.blocks).items()]
    if exact.likelihood.is_least_squares and all(blocks):
        groups["noise"] = netcdf.variables({exact.noise.kind: exact.noise.value})
        groups |= {f"prior_{i}": netcdf.variables(block) for i, block in enumerate(blocks)}
    return groups


def _block_parameters(name: str, block: Block) -> dict[str, object]:
    """Describe a block of the prior by its NumPyro class and arguments, if those say everything."""
    law = unwrapped(getattr(block, "distribution", None))
    if getattr(dist, type(law).__name__, None) is not type(law):
        return {}
    names = set(inspect.signature(type(law).__init__).parameters) - {"self", "validate_args"}
    names -= {"covariance_matrix", "precision_matrix"}
    if not names <= set(law.arg_constraints):
        return {}
    shape = np.array(block.shape[: len(block.shape) - law.event_dim], np.int64)
    return {"block": name, "class": type(law).__name__, "batch": shape} | {
        n: getattr(law, n) for n in names
    }


def emulator_parts(
    tree: "DataTree", problem: InverseProblem | None
) -> tuple[InverseProblem, Emulation, Runs, np.ndarray, dict[str, str]]:
    """Return the arguments of `Emulator` from a file's groups, and check `problem` against them."""
    runs, process, facts = (netcdf.named_arrays(tree[n]) for n in ("runs", "process", "problem"))
    if problem is None:
        problem = _problem_without_its_model(tree, facts, runs["outputs"].shape[1:])
    check_problem(problem)
    problem = as_one_experiment(problem)
    problem = problem if _has_prior(problem, facts["prior"]) else in_format_1(problem)
    if not _has_prior(problem, facts["prior"]):
        raise ValueError("problem must have the prior that the emulator was saved with")
    if "data" in facts and not np.allclose(
        np.asarray(problem.data), facts["data"], _DATA_RTOL, 0, equal_nan=True
    ):
        raise ValueError("problem must have the data that the emulator was saved with")
    kind = ReducedProcess if "directions" in process else GaussianProcess
    fitted = kind(**jax.tree.map(on_device, process))
    law, outputs = Emulation(fitted, problem.prior, bool(facts["of_potential"])), runs["outputs"]
    made = Runs(runs["white_points"], outputs.reshape(len(outputs), -1))
    return problem, law, made, runs["used"], netcdf.provenance_of(tree)


def _has_prior(problem: InverseProblem, stored: np.ndarray) -> bool:
    own = prior_identity(problem)
    return own.shape == stored.shape and np.allclose(
        own, stored, _PRIOR_RTOL, _PRIOR_ATOL, equal_nan=True
    )


def _problem_without_its_model(
    tree: "DataTree", facts: dict[str, np.ndarray], shape: Shape
) -> InverseProblem:
    if "noise" not in tree.children:
        raise ValueError(
            "this emulator's prior or noise is code, which files do not hold; use "
            "jb.load(path, problem=problem)"
        )
    blocks = {}
    for group in (child for name, child in tree.children.items() if name.startswith("prior_")):
        parameters = netcdf.named_arrays(group)
        name, kind = (parameters.pop(each).item() for each in ("block", "class"))
        family, batch = getattr(dist, kind), tuple(parameters.pop("batch").tolist())
        if not (inspect.isclass(family) and issubclass(family, dist.Distribution)):
            raise ValueError(f"{kind!r} is not a NumPyro distribution")
        blocks[name] = getattr(dist, kind)(**parameters).expand(batch)
    noise = GaussianNoise(**netcdf.named_arrays(tree["noise"]))
    prior = blocks if facts["named"] else blocks["u"]
    return InverseProblem(prior, BlackBox(_absent, shape), facts["data"], noise)


def _absent(u: PyTree) -> NoReturn:
    raise RuntimeError("a saved emulator lacks its simulator; use jb.load(path, problem=problem)")

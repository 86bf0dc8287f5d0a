"""The results of ensemble Kalman sampling and inversion, with the runs that they made."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from .._approximate.emulator.runs import EnsembleRuns
from .._core.inputs import PyTree, Shape
from .._core.tables import Table
from .._runtime import files as netcdf
from .._runtime.results import Result
from .._sample.diagnostics import SEGMENT, bulk_ess
from .._sample.samples import Samples, sample_fields
from .._sample.summaries import entry_table

if TYPE_CHECKING:
    from xarray import DataTree

ENSEMBLE = "ensemble"  # the attribute "jaxbip_kind" of its file

_LARGEST_ERROR = 1.0  # beyond it, the density is typically wrong by a factor of more than e
_DRAWS_PER_LANE = 2  # effective ones; a lane that stays in one of two modes gives 4 / 3


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class EnsembleKalman(EnsembleRuns, Samples):
    """Draws from `ensemble_kalman`, as from `sample`, with the runs that they rest on.

    They are exact for a linear model, and otherwise approximate. `inputs` and `outputs` hold the
    `runs`, which took so many `rounds`. `failures` counts those that failed.

    Attributes:
        error: the standard deviation of the true Phi less the emulated one, from runs at some of
            the draws. To first order, no mean is off by more than this many posterior sds.
    """

    error: float

    @property
    def converged(self) -> bool:  # type: ignore[override]
        """Whether the `error` is under one, and the chains on the emulator have mixed.

        Lanes that stay in separate modes give those modes arbitrary weights, which R-hat misses as
        each chain has lanes in all. Such a lane is worth hardly more than one draw.
        """
        chains, draws = self.monitors.shape[:2]
        wanted = chains * min(_DRAWS_PER_LANE * self.lanes, draws / SEGMENT)
        mixed = bool(np.all(bulk_ess(self._by_lane(self.monitors)) >= wanted))
        return self.error < _LARGEST_ERROR and mixed and super().converged

    def parts(self) -> list[str | Table]:
        return [
            *super().parts(),
            _summary(self, self.failures),
            f"approximate for a nonlinear model; the error in Phi has an sd of {self.error:.2g}",
        ]

    def to_xarray(self) -> "DataTree":
        """The groups of `Samples.to_xarray`, and "inputs" and "runs"."""
        import xarray

        tree, named = super().to_xarray(), isinstance(self.inputs, dict)
        own = {"outputs": self.outputs, "rounds": self.rounds, "error": self.error, "named": named}
        groups = {
            "inputs": netcdf.variables(self.inputs if named else {"u": self.inputs}, "run"),
            "runs": netcdf.variables(own),
        }
        for name, variables in groups.items():
            tree[name] = xarray.Dataset(variables)
        tree.attrs["jaxbip_kind"] = ENSEMBLE
        return tree


def ensemble_from(tree: "DataTree") -> EnsembleKalman:
    """Rebuild the result whose `to_xarray` gave `tree`."""
    inputs, own = (netcdf.named_arrays(tree[name]) for name in ("inputs", "runs"))
    return EnsembleKalman(
        **sample_fields(tree),
        inputs=inputs if own["named"] else inputs["u"],
        outputs=own["outputs"],
        rounds=int(own["rounds"]),
        error=float(own["error"]),
    )


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class KalmanInversion(EnsembleRuns, Result):
    """The point estimate from `ensemble_kalman(..., method="inversion")`, with the runs it made.

    Attributes:
        u: the estimate, which tends to a local maximiser of the density that `map_estimate` takes.
        converged: whether the last step was under a hundredth of a posterior standard deviation.
        failures: the runs with an output that is not finite.
    """

    u: PyTree
    converged: bool
    failures: int

    def parts(self) -> list[str | Table]:
        named = self.u if isinstance(self.u, dict) else {"u": self.u}

        def row(name: str, at: Shape) -> list[str]:
            return [f"{np.asarray(named[name])[at]:.4g}"]

        return [
            *entry_table(["estimate"], {name: np.shape(x) for name, x in named.items()}, row),
            _summary(self, self.failures) + "; NOT CONVERGED" * (not self.converged),
            "approximate for a nonlinear model, where it finds a local mode",
        ]


def _summary(result: EnsembleRuns, failures: int) -> str:
    name = type(result).__name__
    return f"{name}: {result.runs} runs in {result.rounds} rounds ({failures} failed)"

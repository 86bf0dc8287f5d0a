"""`Study`, the result of a convergence study, and its file format."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._core.tables import Table
from .._distance.result import describe_search
from .._problem.law import Law
from .._runtime import files
from .._runtime.results import Result
from .curve import CURVES, Curve
from .level import Level
from .map_errors import MapErrors

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset, DataTree

# The variables of a file. A field of one of the `_GROUPS` is named like "sample_distance".
_PER_SIZE = "failures", "evaluations", "methods", "cost", "set_up"
_COUNTS = "realisations", "modes", "starts", "finer"
_GROUPS = dict.fromkeys(CURVES, Curve) | {"minimiser": MapErrors, "minimum": MapErrors}


@dataclasses.dataclass(frozen=True, repr=False)
class Study(Result):
    """How far a family of random approximations lies from the exact posterior. Prints as a table.

    Attributes:
        sample: sqrt(E d^2) between the exact posterior and a sample posterior.
        marginal: d between the exact and the marginal posterior.
        average: d between the exact posterior and the plain average of the sample posteriors.
        realisations: zero for a deterministic family, whose curves are the same.
        failures: at each size, the evaluations of Phi_N that failed.
        evaluations: at each size, all evaluations of Phi_N behind the result.
        methods: at each size, where the integration points came from.
        cost: of each size; by default the seconds that one evaluation of Phi_N takes.
        set_up: the seconds that `approximate(N)` took. Later sizes may reuse earlier work.
        minimiser, minimum: with `map_errors`, the errors in the MAP estimate and in the least
            value of Phi - log prior.
        provenance: the key, precision, device and library versions of the run.
        modes, starts: how many modes the exact posterior has, and from how many starts; for a
            deterministic family, the most of any posterior. Zero in a file that lacks them.
        finer: the size that stood in for the exact problem, or zero if none did.
    """

    sizes: np.ndarray
    sample: Curve
    marginal: Curve
    average: Curve
    realisations: int
    failures: np.ndarray
    evaluations: np.ndarray
    methods: tuple[str, ...]
    cost: np.ndarray
    set_up: np.ndarray
    minimiser: MapErrors | None = None
    minimum: MapErrors | None = None
    provenance: dict[str, str] = dataclasses.field(default_factory=dict)
    modes: int = 0
    starts: int = 0
    finer: int = 0

    @classmethod
    def of(
        cls,
        sizes: np.ndarray,
        levels: Sequence[Level],
        laws: Sequence[Law],
        count: int,
        cost: Sequence[float],
        set_up: Sequence[float],
    ) -> Self:
        """Collect the levels of these sizes, each from `count` realisations of its law."""
        predictions, floor = {law.predicted_rates for law in laws}, max(x.floor for x in levels)
        predicted = (predictions.pop() if len(predictions) == 1 else None) or (None, None)
        heavy = np.array([level.heavy_tailed for level in levels])
        sample, marginal, average = (
            Curve.through(sizes, [getattr(level, name) for level in levels], floor, rate, heavy)
            for name, rate in zip(CURVES, (*predicted, None))
        )
        return cls(
            sizes,
            sample,
            marginal,
            average,
            count if laws else 0,
            np.array([level.sample.failures for level in levels]),
            np.array([level.evaluations for level in levels]),
            tuple(level.sample.method for level in levels),
            np.array(cost),
            np.array(set_up),
            modes=max(level.sample.modes for level in levels),
            starts=max(level.sample.starts for level in levels),
        )

    def to_xarray(self) -> "Dataset":  # type: ignore[override]
        """Return a `Dataset` over "size", with variables such as "sample_distance"."""
        return self._tree()["study"].to_dataset().assign_attrs(self.provenance)

    def to_pandas(self) -> "DataFrame":
        """Return a table with a row for each size."""
        dataset = self.to_xarray()
        return dataset[[n for n, x in dataset.items() if x.dims == ("size",)]].to_dataframe()

    def save(self, path: files.PathLike) -> None:
        """Write a netCDF file, which `jb.load` opens. Its group "study" is `to_xarray()`."""
        files.write(self._tree(), path)

    def _tree(self) -> "DataTree":
        return files.as_tree("study", self.provenance, {"study": _variables(self)})

    def parts(self) -> list[str | Table]:
        title, curves = "Hellinger distance from the exact posterior", {"distance": self.sample}
        rates, failed = [f"rate  {self.sample.describe_rate()}"], list(map(str, self.failures))
        if self.realisations:
            title += f" ({self.realisations} realisations)"
            curves = {"sample (RMS)": self.sample, "marginal": self.marginal}
            rates = [f"{n + ' rate':15}{getattr(self, n).describe_rate()}" for n in CURVES[:2]]
            failed = [f"{bad} of {all}" for bad, all in zip(self.failures, self.evaluations)]
        columns = [("N", list(map(str, self.sizes)))]
        for name, curve in curves.items():
            columns += zip((name, "bounds"), curve.printed_columns())
        columns.append(("failed solves", failed))
        if self.minimiser is not None and self.minimum is not None:
            for name, each in (("MAP error", self.minimiser), ("error in minimum", self.minimum)):
                pairs = zip(each.error, 100 * each.relative)
                columns.append((name, [f"{error:.2g} ({share:.3g}%)" for error, share in pairs]))
            columns.append(("unconverged", list(map(str, self.minimiser.unconverged))))
        header, cells = zip(*columns)
        notes = describe_search(self)
        if self.finer:
            notes.append(f"N = {self.finer} stands in for the exact problem; its error is included")
        if (heavy := self.sizes[self.sample.heavy_tailed]).size:
            notes.append(f"the errors have a heavy tail at N = {', '.join(map(str, heavy))}")
        return [title, Table(header, list(zip(*cells))), *rates, *notes]


def _variables(study: Study) -> files.Variables:
    arrays = {"size": study.sizes} | {name: getattr(study, name) for name in _PER_SIZE + _COUNTS}
    for group in _GROUPS:
        for name, value in getattr(getattr(study, group), "__dict__", {}).items():
            if name != "sizes":
                arrays[f"{group}_{name}"] = math.nan if value is None else value

    def dims(name: str, value: Any) -> tuple[str, ...]:
        return ("end",) if name.endswith("rate_interval") else ("size", "end")[: np.ndim(value)]

    return {name: (dims(name, value), np.asarray(value)) for name, value in arrays.items()}


def study_from(tree: "DataTree") -> Study:
    """Rebuild the study that `save` wrote."""
    arrays = {name: array.values for name, array in tree["study"].variables.items()}
    # Format 1 did not record the search or heavy tails.
    light = np.zeros(len(arrays["size"]), bool)
    arrays = dict.fromkeys(_COUNTS, 0) | {f"{name}_heavy_tailed": light for name in CURVES} | arrays

    def group(prefix: str, kind: type) -> Curve | MapErrors | None:
        names = [field.name for field in dataclasses.fields(kind) if field.name != "sizes"]
        if f"{prefix}_{names[0]}" not in arrays:
            return None
        fields: dict[str, Any] = {name: arrays[f"{prefix}_{name}"][()] for name in names}
        if kind is Curve:
            predicted = fields["predicted_rate"]
            fields |= {"sizes": arrays["size"], "rate_interval": tuple(fields["rate_interval"])}
            fields["predicted_rate"] = None if math.isnan(predicted) else predicted
        return kind(**fields)

    fields: dict[str, Any] = {name: arrays[name] for name in _PER_SIZE}
    fields |= {name: int(arrays[name]) for name in _COUNTS}
    fields |= {prefix: group(prefix, kind) for prefix, kind in _GROUPS.items()}
    fields["methods"] = tuple(map(str, arrays["methods"]))
    return Study(arrays["size"], provenance=files.provenance_of(tree), **fields)

"""The result of sampling, and its file format: groups of named arrays, as ArviZ reads them."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from .._core.inputs import Shape
from .._core.tables import Table
from .._priors.format_1 import in_format_1
from .._priors.product import ProductPrior, same_prior
from .._problem.modes import searched
from .._runtime import files as netcdf
from .diagnostics import bulk_ess, by_lane, r_hat
from .summaries import Moments, Named, entries, entry_table

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataTree

AnyProblem = TypeVar("AnyProblem", bound=Any)

_LARGEST_R_HAT = 1.02  # looser than the usual 1.01, as every one of many monitors must pass
_FEWEST_EFFECTIVE = 100  # draws of each monitor; with fewer, R-hat itself is unreliable
_SAME_VALUE = 1e-5  # relative; it allows for a file that was written in single precision
_COLUMNS = {"mean": ".4g", "sd": ".4g", "5%": ".4g", "95%": ".4g", "ESS": ".0f", "R-hat": ".3f"}

# These fields go into the group "jaxbip" of a file, so their names are part of its format.
_ARRAYS = {
    "white_draws": ("chain", "draw", "white"),
    "spot_checks": ("spot", "white"),
    "monitors": ("chain", "draw", "monitor"),
    "acceptance": ("chain",),
    "step_size": ("chain",),
}
_NUMBERS = (
    *("method", "divergences", "failures", "evaluations", "realisations"),
    *("log_likelihood_variance", "log_evidence", "log_evidence_stderr", "modes", "starts"),
    *("lanes", "particles"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Samples(Moments):
    """Posterior draws with their diagnostics. Prints as a table.

    Attributes:
        method: the name of the sampler that ran.
        prior: that of the problem; None in a result that was loaded from a file.
        white_draws: the draws in white coordinates, (chain, draw, dimension); None with `keep`.
        spot_checks: up to 256 white draws from all over the run, whatever was kept.
        monitors: the white coordinates, or beyond 256 unknowns, up to 48 projections of them.
        acceptance, step_size: of each chain after warm-up.
        divergences: trajectories after warm-up that ended on a large energy error or a failure.
        failures: transitions after warm-up in which the model failed.
        evaluations: of the model after warm-up, with its gradient if the kernel uses one.
        realisations, log_likelihood_variance: of a pseudo-marginal likelihood estimate.
        particles: in each of those realisations, if they are particle filters.
        log_evidence, log_evidence_stderr: log p(y), from sequential Monte Carlo.
        modes, starts: how many modes the search found, and from how many starts; None for a
            method that rests on no such search.
        lanes: how many short chains each reported chain consists of. They take turns to give it 16
            draws. R-hat then compares groups of them, which is the nested R-hat.
        provenance: the key, precision, device and library versions of the run.
    """

    method: str
    prior: Any
    white_draws: Any
    spot_checks: np.ndarray
    monitors: np.ndarray
    _kept: Named | None
    _moments: dict[str, tuple[np.ndarray, np.ndarray]] | None
    acceptance: np.ndarray | None = None
    step_size: np.ndarray | None = None
    divergences: int = 0
    failures: int = 0
    evaluations: int = 0
    realisations: int | None = None
    log_likelihood_variance: float | None = None
    log_evidence: float | None = None
    log_evidence_stderr: float | None = None
    modes: int | None = None
    starts: int | None = None
    lanes: int = 1
    particles: int | None = None
    provenance: dict[str, str] = dataclasses.field(default_factory=dict)
    _of_prior: Any = None  # `points` and `_witness`, where a loaded result lacks its prior

    @functools.cached_property
    def draws(self) -> Named:
        """Arrays of shape (chain, draw, ...), under the names of the prior or of `keep`, or "u"."""
        if self._kept is not None:
            return self._kept
        chains, draws, size = self.white_draws.shape
        u = self.prior.named(self.prior.to_u_rows(self.white_draws.reshape(-1, size)))
        return jax.tree.map(lambda rows: rows.reshape(chains, draws, *rows.shape[1:]), u)

    @functools.cached_property
    def mean(self) -> Named:
        """The mean of u over all chains, whatever was kept."""
        if self._moments is not None:
            return {name: mean for name, (mean, _) in self._moments.items()}
        return {name: x.mean(axis=(0, 1), dtype=float) for name, x in self.draws.items()}

    @functools.cached_property
    def variance(self) -> Named:
        """The variance of u over all chains, whatever was kept."""
        if self._moments is not None:
            return {name: variance for name, (_, variance) in self._moments.items()}
        return {name: x.var(axis=(0, 1), dtype=float, ddof=1) for name, x in self.draws.items()}

    @functools.cached_property
    def r_hat(self) -> Named:
        """The rank-normalised, folded, split R-hat of the draws; NaN where they never move."""
        return {name: r_hat(self._by_lane(values)) for name, values in self.draws.items()}

    @functools.cached_property
    def ess(self) -> Named:
        """The bulk effective sample size of the draws."""
        return {name: bulk_ess(self._by_lane(values)) for name, values in self.draws.items()}

    @functools.cached_property
    def converged(self) -> bool:
        """Whether every one of the `monitors` has an R-hat under 1.02 and 100 effective draws."""
        monitors = self._by_lane(self.monitors)
        agree = np.all(r_hat(monitors) < _LARGEST_R_HAT)
        return bool(agree and np.all(bulk_ess(monitors) >= _FEWEST_EFFECTIVE))

    def _by_lane(self, draws: np.ndarray) -> np.ndarray:
        return by_lane(draws, self.lanes)

    @property
    def names(self) -> list[str]:
        """The names of the draws, with hyperparameters first."""
        leading = getattr(getattr(self.prior, "hyperparameters", None), "blocks", ())
        return list(dict.fromkeys([*leading, *self.draws]))

    @property
    def points(self) -> Named:
        """The coordinates of each field."""
        if self.prior is None:
            return self._of_prior[0]
        blocks = self.prior.named(self.prior.blocks).items()
        return {name: np.asarray(b.points) for name, b in blocks if hasattr(b, "points")}

    def has_prior(self, prior: ProductPrior) -> bool:
        """Whether the white draws are in the coordinates of `prior`."""
        if self.prior is not None:
            return same_prior(self.prior, prior)
        if prior.dimension != self.spot_checks.shape[1]:
            return False
        own, stored = self._witness(prior), self._of_prior[1]
        return own.shape == stored.shape and np.allclose(own, stored, _SAME_VALUE)

    def in_own_coordinates(self, problem: AnyProblem) -> AnyProblem:
        """`problem`, with the white coordinates of format 1 if the draws have those."""
        return problem if self.has_prior(problem.prior) else in_format_1(problem)

    def _witness(self, prior: ProductPrior) -> np.ndarray:
        """The values of u at two white draws, by which a file knows the prior that it lacks."""
        u = jax.tree.leaves(prior.to_u_rows(self.spot_checks[:2]))
        return np.concatenate([np.ravel(leaf) for leaf in u])

    def to_xarray(self) -> "DataTree":
        """A `DataTree` as ArviZ reads it, whose group "posterior" holds the draws."""
        return netcdf.as_tree("samples", self.provenance, _sample_groups(self))

    def to_pandas(self) -> "DataFrame":
        """The printed table, for every entry."""
        import pandas

        rows = {label: self._summary(name, at) for label, name, at in entries(self._shapes)}
        return pandas.DataFrame(list(rows.values()), index=list(rows), columns=list(_COLUMNS))

    @property
    def _shapes(self) -> dict[str, Shape]:
        return {name: self.draws[name].shape[2:] for name in self.names}

    def _summary(self, name: str, at: Shape) -> list[float]:
        """The columns for one entry. One that is fixed has no diagnostics."""
        x = np.moveaxis(self.draws[name], (0, 1), (-2, -1))[at].astype(float)
        x = self._by_lane(x)
        if x.min() == x.max():
            return [x.min(), 0.0, x.min(), x.min(), math.nan, math.nan]
        numbers = x.mean(), x.std(), *np.quantile(x, [0.05, 0.95]), bulk_ess(x), r_hat(x)
        return list(map(float, numbers))

    def parts(self) -> list[str | Table]:
        def row(name: str, at: Shape) -> list[str]:
            cells = zip(self._summary(name, at), _COLUMNS.values())
            return ["-" if math.isnan(x) else format(x, style) for x, style in cells]

        chains, draws = self.monitors.shape[:2]
        lines = entry_table(list(_COLUMNS), self._shapes, row)
        if self.log_evidence is not None:
            error = (
                "" if self.log_evidence_stderr is None else f" +- {self.log_evidence_stderr:.3f}"
            )
            lines.append(f"log evidence {self.log_evidence:.3f}{error}")
        if self.realisations is not None:
            work = f"{self.realisations} realisation{'s' * (self.realisations > 1)}"
            if self.particles is not None:
                work = f"{work} of " * (self.realisations > 1) + f"{self.particles} particles"
            lines.append(
                f"with {work}, the log-likelihood estimate has a variance "
                f"of {self.log_likelihood_variance:.2g}"
            )
        if self.modes is not None:
            lines.append(searched(self.modes, self.starts or 0))
        verdict = "" if self.converged else "; NOT CONVERGED"
        lanes = f" from {self.lanes} lanes each" * (self.lanes > 1)
        lines.append(
            f"{self.method}: {chains} chains of {draws} draws{lanes}, "
            f"{self.divergences} divergences, {self.failures} failed solves{verdict}"
        )
        return lines


def _sample_groups(samples: Samples) -> dict[str, Any]:
    chains, draws = samples.monitors.shape[:2]
    axes = {"chain": ("chain", np.arange(chains)), "draw": ("draw", np.arange(draws))}
    own = {name: (dims, getattr(samples, name)) for name, dims in _ARRAYS.items()}
    own |= {name: ((), getattr(samples, name)) for name in _NUMBERS}
    witness = samples._of_prior[1] if samples.prior is None else samples._witness(samples.prior)
    own["witness"] = ("witness_entry",), witness
    if samples.monitors is samples.white_draws:
        del own["monitors"]
    ordered = {name: samples.draws[name] for name in samples.names}
    return {
        "posterior": netcdf.variables(ordered, "chain", "draw") | axes,
        "jaxbip": {name: pair for name, pair in own.items() if pair[1] is not None},
        "mean": netcdf.variables(samples.mean),
        "variance": netcdf.variables(samples.variance),
        "points": netcdf.variables(samples.points),
    }


def sample_fields(tree: "DataTree") -> dict[str, Any]:
    """The fields of the `Samples` that a file holds."""
    own = {name: array.values for name, array in tree["jaxbip"].data_vars.items()}
    fields = {name: own.get(name) for name in _ARRAYS}
    fields |= {name: own[name].item() for name in _NUMBERS if name in own}
    fields["monitors"] = own.get("monitors", own.get("white_draws"))
    mean, variance = (netcdf.named_arrays(tree[name]) for name in ("mean", "variance"))
    return fields | {
        "prior": None,
        "_kept": netcdf.named_arrays(tree["posterior"]),
        "_moments": {name: (mean[name], variance[name]) for name in mean},
        "provenance": netcdf.provenance_of(tree),
        "_of_prior": (netcdf.named_arrays(tree["points"]), own["witness"]),
    }

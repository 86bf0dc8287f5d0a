"""The result of sampling."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np

from .._core.tables import Printed, Table
from .._model.prior import Prior
from .diagnostics import bulk_ess, r_hat

_MOST_ROWS = 40


@dataclasses.dataclass(frozen=True, repr=False)
class Samples(Printed):
    """Posterior draws with their diagnostics. Prints as a table.

    Attributes:
        white_draws: the draws in white coordinates, (chain, draw, dimension); None with `keep`.
        spot_checks: up to 256 white draws from all over the run, whatever was kept.
        monitors: the white coordinates, or beyond 256 unknowns, up to 48 projections of them.
        acceptance, step_size: of each chain after warm-up.
        divergences: trajectories after warm-up that ended on a large energy error or a failure.
        failures: transitions after warm-up in which the model failed.
        evaluations: of the model after warm-up, with its gradient if the kernel uses one.
        realisations, log_likelihood_variance: of a pseudo-marginal likelihood estimate.
        log_evidence, log_evidence_stderr: log p(y), from sequential Monte Carlo.
    """

    method: str
    prior: Prior
    white_draws: Any
    spot_checks: np.ndarray
    monitors: np.ndarray
    _kept: dict[str, np.ndarray] | None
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

    @functools.cached_property
    def draws(self) -> dict[str, np.ndarray]:
        """Arrays of shape (chain, draw, ...), under the names of the prior or of `keep`, or "u"."""
        if self._kept is not None:
            return self._kept
        chains, draws, size = self.white_draws.shape
        u = self.prior.named(self.prior.to_u_rows(self.white_draws.reshape(-1, size)))
        return jax.tree.map(lambda rows: rows.reshape(chains, draws, *rows.shape[1:]), u)

    @functools.cached_property
    def mean(self) -> dict[str, np.ndarray]:
        """Of u over all chains, whatever was kept."""
        if self._moments is not None:
            return {name: mean for name, (mean, _) in self._moments.items()}
        return {name: x.mean(axis=(0, 1), dtype=float) for name, x in self.draws.items()}

    @functools.cached_property
    def variance(self) -> dict[str, np.ndarray]:
        if self._moments is not None:
            return {name: variance for name, (_, variance) in self._moments.items()}
        return {name: x.var(axis=(0, 1), dtype=float, ddof=1) for name, x in self.draws.items()}

    @functools.cached_property
    def r_hat(self) -> dict[str, np.ndarray]:
        """Rank-normalised, folded, split R-hat."""
        return {name: r_hat(values) for name, values in self.draws.items()}

    @functools.cached_property
    def ess(self) -> dict[str, np.ndarray]:
        """Bulk effective sample size."""
        return {name: bulk_ess(values) for name, values in self.draws.items()}

    @functools.cached_property
    def converged(self) -> bool:
        """Whether every one of the `monitors` has an R-hat under 1.02 and 100 effective draws."""
        return bool(np.all(r_hat(self.monitors) < 1.02) and np.all(bulk_ess(self.monitors) >= 100))

    def parts(self) -> list[str | Table]:
        names = dict.fromkeys([*getattr(self.prior.hyperparameters, "blocks", ()), *self.draws])
        entries = ((name, at) for name in names for at in np.ndindex(self.draws[name].shape[2:]))
        rows = []
        for name, at in itertools.islice(entries, _MOST_ROWS):
            values = self.draws[name][:, :, *at].astype(float)
            summary = (values.mean(), values.std(), *np.quantile(values, [0.05, 0.95]))
            label = f"{name}{list(at) if at else ''}"
            checks = f"{bulk_ess(values):.0f}", f"{r_hat(values):.3f}"
            rows.append([label, *(f"{number:.4g}" for number in summary), *checks])
        chains, draws = self.monitors.shape[:2]
        lines: list[str | Table] = [Table(["", "mean", "sd", "5%", "95%", "ESS", "R-hat"], rows)]
        if more := sum(x[0, 0].size for x in self.draws.values()) - len(rows):
            lines.append(f"and {more} more")
        if self.log_evidence is not None:
            lines.append(f"log evidence {self.log_evidence:.3f} +- {self.log_evidence_stderr:.3f}")
        if self.realisations is not None:
            lines.append(
                f"{self.realisations} realisations give the log-likelihood estimate a variance "
                f"of {self.log_likelihood_variance:.2g}"
            )
        verdict = "" if self.converged else "; NOT CONVERGED"
        lines.append(
            f"{self.method}: {chains} chains of {draws} draws, {self.divergences} divergences, "
            f"{self.failures} failed solves{verdict}"
        )
        return lines

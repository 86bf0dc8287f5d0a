"""The result of sampling."""

import dataclasses
import functools

import numpy as np

from .._core.tables import format_table
from .diagnostics import bulk_ess, r_hat

_MOST_ROWS = 40


@dataclasses.dataclass(frozen=True, repr=False)
class Samples:
    """Posterior draws with their diagnostics. Prints as a table.

    Attributes:
        draws: arrays of shape (chain, draw, ...), under the prior's names or "u".
        white_draws: the same draws in white coordinates, (chain, draw, dimension).
        divergences: trajectories after warm-up that ended on a large energy error or a failure.
        failures: those of them that ended because the model failed.
        gradients: gradient evaluations after warm-up.
    """

    draws: dict[str, np.ndarray]
    white_draws: np.ndarray
    divergences: int
    failures: int
    gradients: int

    @functools.cached_property
    def r_hat(self) -> dict[str, np.ndarray]:
        """Rank-normalised, folded, split R-hat."""
        return {name: r_hat(values) for name, values in self.draws.items()}

    @functools.cached_property
    def ess(self) -> dict[str, np.ndarray]:
        """Bulk effective sample size."""
        return {name: bulk_ess(values) for name, values in self.draws.items()}

    @property
    def converged(self) -> bool:
        """Whether every white coordinate has an R-hat under 1.02 and 100 effective draws."""
        draws = self.white_draws
        return bool(np.all(r_hat(draws) < 1.02) and np.all(bulk_ess(draws) >= 100))

    def __repr__(self) -> str:
        entries = [
            (name, at) for name, values in self.draws.items() for at in np.ndindex(values.shape[2:])
        ]
        rows = []
        for name, at in entries[:_MOST_ROWS]:
            values = self.draws[name][:, :, *at]
            summary = (values.mean(), values.std(), *np.quantile(values, [0.05, 0.95]))
            label = f"{name}{list(at) if at else ''}"
            checks = f"{self.ess[name][at]:.0f}", f"{self.r_hat[name][at]:.3f}"
            rows.append([label, *(f"{number:.4g}" for number in summary), *checks])
        chains, draws = self.white_draws.shape[:2]
        lines = [format_table(["", "mean", "sd", "5%", "95%", "ESS", "R-hat"], rows)]
        if len(entries) > _MOST_ROWS:
            lines.append(f"and {len(entries) - _MOST_ROWS} more")
        verdict = "" if self.converged else "; NOT CONVERGED"
        lines.append(
            f"{chains} chains of {draws} draws, {self.divergences} divergences, "
            f"{self.failures} failed solves{verdict}"
        )
        return "\n".join(lines)

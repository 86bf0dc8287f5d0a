"""The results of a convergence study."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.tables import format_table
from .._distance.result import Distance, format_distance
from .map_errors import Errors
from .rate import LARGEST_ASYMPTOTIC, fit_rate


@dataclasses.dataclass(frozen=True)
class Curve:
    """Distances from the exact posterior, as arrays over `sizes`.

    Attributes:
        distance: the estimates; where not `resolved`, upper limits.
        stderr: their standard errors.
        interval: their 95% intervals, as (sizes, 2).
        resolved: where the distance stands clear of rounding, solver and Monte Carlo error.
        rate: r in distance ~ N**-r, or NaN if no two sizes are resolved and asymptotic.
        rate_interval: a 95% interval for it.
        fitted: the sizes that the rate is fitted on.
        predicted_rate: the rate that theory gives, if any.
    """

    sizes: np.ndarray
    distance: np.ndarray
    stderr: np.ndarray
    interval: np.ndarray
    resolved: np.ndarray
    rate: float
    rate_interval: tuple[float, float]
    fitted: np.ndarray
    predicted_rate: float | None

    @classmethod
    def through(
        cls, sizes: np.ndarray, points: Sequence[Distance], predicted: float | None
    ) -> "Curve":
        distance, stderr, interval, resolved = (
            np.array([getattr(point, name) for point in points])
            for name in ("distance", "stderr", "interval", "resolved")
        )
        rate = fit_rate(sizes, distance, stderr, resolved)
        return cls(sizes, distance, stderr, interval, resolved, *rate, predicted)

    def describe_rate(self) -> str:
        predicted = "" if self.predicted_rate is None else f"; predicted {self.predicted_rate:g}"
        if math.isnan(self.rate):
            needs = f"two resolved distances under {LARGEST_ASYMPTOTIC} on a settled slope"
            return f"not fitted (it needs {needs}; try larger sizes){predicted}"
        (low, high), used = self.rate_interval, self.sizes[self.fitted]
        span = f"N = {used.min()} to {used.max()}"
        return f"{self.rate:.2f} (95%: {low:.2f} to {high:.2f}, on {span}){predicted}"


@dataclasses.dataclass(frozen=True, repr=False)
class Study:
    """How far a family of random approximations lies from the exact posterior. Prints as a table.

    Attributes:
        sample: sqrt(E d^2) between the exact posterior and a sample posterior.
        marginal: d between the exact and the marginal posterior.
        realisations: zero for a deterministic family, whose two curves are the same.
        failures: at each size, the evaluations of Phi_N that failed.
        evaluations: at each size, all evaluations of Phi_N behind the result.
        methods: at each size, where the integration points came from.
        minimiser, minimum: with `map_errors`, the errors in the MAP estimate and in the least
            value of Phi - log prior.
    """

    sizes: np.ndarray
    sample: Curve
    marginal: Curve
    realisations: int
    failures: np.ndarray
    evaluations: np.ndarray | None
    methods: tuple[str, ...]
    minimiser: Errors | None
    minimum: Errors | None

    def plot(self, ax: Any = None) -> Any:
        """Draw both curves on log-log axes, and return the axes."""
        from ..plot import convergence  # Matplotlib loads only on use

        return convergence(self, ax)

    def __repr__(self) -> str:
        def cell(curve: Curve, i: int) -> str:
            return format_distance(curve.distance[i], curve.stderr[i], curve.resolved[i])

        if self.evaluations is None:
            rows = [
                [str(n), cell(self.sample, i), str(self.failures[i])]
                for i, n in enumerate(self.sizes)
            ]
            table = format_table(["N", "distance", "failed solves"], rows)
            title = "Hellinger distance from the exact posterior"
            return f"{title}\n{table}\nrate  {self.sample.describe_rate()}"
        rows = [
            [
                str(size),
                cell(self.sample, i),
                cell(self.marginal, i),
                f"{self.failures[i]} of {self.evaluations[i]}",
            ]
            for i, size in enumerate(self.sizes)
        ]
        header = ["N", "sample (RMS)", "marginal", "failed solves"]
        if self.minimiser is not None and self.minimum is not None:
            header += ["MAP error", "error in minimum", "unconverged"]
            for i, row in enumerate(rows):
                row += [
                    f"{e.error[i]:.2g} ({100 * e.relative[i]:.3g}%)"
                    for e in (self.minimiser, self.minimum)
                ]
                row.append(str(self.minimiser.unconverged[i]))
        return "\n".join(
            [
                f"Hellinger distance from the exact posterior ({self.realisations} realisations)",
                format_table(header, rows),
                f"sample rate    {self.sample.describe_rate()}",
                f"marginal rate  {self.marginal.describe_rate()}",
            ]
        )
